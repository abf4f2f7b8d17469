// Packed sequences against their documents run as sequences of their own, with no reset.

#include "support/llamas.hpp"
#include "support/packed.hpp"

namespace test::documents_test {

using zp::ContextMode;

TEST_SUITE_BEGIN("ops");

namespace {

/// Of 72 tokens, so that cp of 2 and 3 cut them at multiples of 18 and 12.
Packed packed_rows() {
  return {72, {{}, {0, 71}, {4, 5, 6, 69, 70}, {11, 17, 31, 35, 47, 53}, {12, 18, 34, 36, 64}}};
}

/// Positions [begin, end) of one row of x[rows, length, ...], as a batch of one.
template <class T>
zp::HostTensor<T> part_of(const zp::HostTensor<T>& x, Index row, Index begin, Index end) {
  const Index width = x.shape().after(zp::seq);
  const T* first = x.data() + (((row * x.shape()[zp::seq]) + begin) * width);
  return {x.shape().with(0, 1).with(zp::seq, end - begin),
          std::vector<T>(first, first + ((end - begin) * width))};
}

/// Joins what `predict(row, begin, end)` gives for each document into [rows, length, width].
template <class Predict>
Floats document_by_document(const Packed& packed, Index width, const Predict& predict) {
  std::vector<float> all;
  packed.for_each_document([&](Index row, Index begin, Index end) {
    const Floats part = predict(row, begin, end);
    all.insert(all.end(), part.begin(), part.end());
  });
  return {{packed.rows(), packed.length(), width}, all};
}

/// A row for each document. The padding after it has no weight, and is hidden by causality.
Text unpacked(const Packed& packed, const Text& text) {
  Index rows = 0;
  packed.for_each_document([&](Index, Index, Index) { ++rows; });
  const zp::Shape shape{rows, packed.length()};
  Text apart{Tokens(shape), Tokens(shape), Floats(shape)};
  Index to = 0;
  packed.for_each_document([&](Index row, Index begin, Index end) {
    const Index from = (row * packed.length()) + begin;
    std::copy_n(text.x.data() + from, end - begin, apart.x.data() + to);
    std::copy_n(text.y.data() + from, end - begin, apart.y.data() + to);
    std::copy_n(text.mask.data() + from, end - begin, apart.mask.data() + to);
    to += packed.length();
  });
  return apart;
}

constexpr auto logits = [](auto& llama, auto& batch) { return llama(batch.x); };

using Features = zp::Batch<Floats, Tokens>;

/// Only the queries turn, or else attention would see differences of positions alone.
template <class P>
auto attention_on(bool causal, std::optional<zp::Token> end) {
  return [=](auto&, auto& batch) {
    const zp::Documents documents = zp::documents(batch.y, end);
    const auto x = zp::redistribute<P>(batch.x);
    const auto q = zp::rotary(x, {.head_size = 2}, documents);
    return zp::redistribute<zp::Replicate>(
        zp::attention(q, x, x, {.head_size = 2, .causal = causal}, documents));
  };
}

template <class Precision = zp::Fp32, class Body>
void with_no_model(const Layout& layout, const Body& body) {
  with_engine<Bag, Precision>(
      layout, {}, [&](auto&, auto& engine) { body(engine); }, Bag::Items{{"unused", {1}}});
}

}  // namespace

TEST_CASE("a packed Llama has the logits and gradients of its documents run apart") {
  const Packed packed = packed_rows();
  Text text = text_batches(packed.tokens.shape(), 23, 1)[0];
  text.x = packed.tokens;
  for (const bool learned : {false, true}) {
    CAPTURE(learned);
    LlamaJob job{.batches = {unpacked(packed, text)}};
    job.config.layers = 2;
    job.config.max_positions = packed.length();
    job.config.attention_dropout = job.config.residual_dropout = 0.0F;
    job.config.learned_positions = learned;
    const Run reference = run_llama({}, job);
    Floats wanted;
    const auto predict_apart = [&](auto&, auto& engine) {
      wanted = document_by_document(packed, 23, [&](Index row, Index begin, Index end) {
        const Tokens ids = part_of(text.x, row, begin, end);
        return engine.predict(Text{ids, ids, Floats(ids.shape())}, logits);
      });
    };
    with_engine<SplitLlama>({}, {}, predict_apart, job.config);

    job.batches = {text};
    job.config.end_of_document = Packed::end;
    for (const Layout& layout :
         {Layout{}, Layout{{.cp = 2}}, Layout{{.cp = 3}, 2, 7},
          Layout{{.tp = 2, .cp = 2}, 1, 2, {.context = ContextMode::all_to_all}},
          Layout{{.pp = 2, .cp = 2}, 3, 2, {.recompute = {zp::Region::full}}}}) {
      INFO(layout.name());
      job.sequence_parallel = layout.mesh.tp > 1;
      check_agrees(run_llama(layout, job), reference);
      const auto predict = [&](auto&, auto& engine) {
        CHECK(distance(engine.predict(text, logits), wanted) <= 1e-5 * norm(wanted));
      };
      with_engine<SplitLlama>(layout, {}, predict, job.config);
    }
  }
}

TEST_CASE("rotary and attention restart in each document, causal or not, however they are split") {
  const Packed packed = packed_rows();
  const Features batch{random_floats({packed.rows(), packed.length(), 12}, 1), packed.tokens};
  for (const bool causal : {true, false}) {
    CAPTURE(causal);
    Floats wanted;
    with_no_model({}, [&](auto& engine) {
      wanted = document_by_document(packed, 12, [&](Index row, Index begin, Index end) {
        return engine.predict(
            Features{part_of(batch.x, row, begin, end), part_of(batch.y, row, begin, end)},
            attention_on<zp::Replicate>(causal, std::nullopt));
      });
    });
    const auto agrees = [&](auto predictor, double tolerance) {
      return [&, predictor, tolerance](auto& engine) {
        CHECK(distance(engine.predict(batch, predictor), wanted) <= tolerance * norm(wanted));
      };
    };
    const auto whole = attention_on<zp::Replicate>(causal, Packed::end);
    with_no_model({}, agrees(whole, 1e-5));
    with_no_model({{.cp = 3}}, agrees(whole, 1e-5));
    with_no_model({{.cp = 3}, 0, 1, {.context = ContextMode::all_to_all}}, agrees(whole, 1e-5));
    with_no_model({{.tp = 2, .cp = 2}},
                  agrees(attention_on<zp::Shard<0>>(causal, Packed::end), 1e-5));
    with_no_model<zp::Autocast<zp::Bf16>>({{.cp = 2}}, agrees(whole, 0x1p-7));
  }
}

TEST_CASE("an end-of-document id that never occurs changes no bit") {
  LlamaJob job{.batches = text_batches({3, 8}, 22, 2)};
  const Run plain = run_llama({{.cp = 2}}, job);
  job.config.end_of_document = 22;
  CHECK(run_llama({{.cp = 2}}, job).same_bits_as(plain));
}

TEST_CASE("documents refuse what they cannot describe") {
  for (const zp::Token id : {-1, 23}) {
    LlamaJob job;
    job.config.end_of_document = id;
    check_mentions(error_of([&] { run_llama({}, job); }),
                   {concat("end-of-document id ", id), "vocabulary of 23"});
  }
  with_no_model({}, [](auto& engine) {
    const auto refusal = [&](const zp::Shape& tokens, const auto& predictor) {
      return error_of(
          [&] { engine.predict(Features{Floats({2, 6, 4}), Tokens(tokens)}, predictor); });
    };
    check_mentions(refusal({2, 5}, attention_on<zp::Replicate>(true, 1)),
                   {"rotary", "tokens [2, 5]", "input is [2, 6, 4]"});
    check_mentions(refusal({2}, attention_on<zp::Replicate>(true, 1)), {"[batch, seq]", "got [2]"});
    check_mentions(refusal({2, 6}, attention_on<zp::Replicate>(true, -2)), {"id -2"});
    check_mentions(refusal({2, 5},
                           [](auto&, auto& batch) {
                             return zp::attention(batch.x, batch.x, batch.x, {.head_size = 2},
                                                  zp::documents(batch.y, 1));
                           }),
                   {"attention", "tokens [2, 5]"});
    check_mentions(refusal({2, 6},
                           [](auto&, auto& batch) {
                             return zp::rotary(batch.x, {.head_size = 2},
                                               zp::documents(zp::positions(batch.y), 1));
                           }),
                   {"a field of the batch"});
  });
}

}  // namespace test::documents_test
