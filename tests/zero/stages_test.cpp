#include <set>

#include "support/tower.hpp"

namespace test::stages_test {

using Kind = zp::Collective::Kind;
using zp::Use;

TEST_SUITE_BEGIN("zero");

namespace {

// Eight layers of 32 x 32: every unit cuts evenly, so the formulas hold with no padding.
constexpr Index layers = 8, size = 32, unit = size * size, psi = layers * unit;

const Regression& tower_batch() {
  static const Regression batch = regression_batches({4, size}, {4, size})[0];
  return batch;
}

/// The launches of a step after warm-up, on rank 0.
template <class Check>
void check_step(const Layout& layout, const Check& check) {
  const auto body = [&](auto& rank, auto& engine) {
    engine.step(tower_batch(), regression_loss);
    const auto seen = launches_of(rank, [&] { engine.step(tower_batch(), regression_loss); });
    if (rank.index() == 0) check(seen);
  };
  with_engine<Tower>(layout, {}, body, layers, size);
}

Traffic of_units(const std::vector<Launch>& seen, Kind kind) {
  return traffic(seen, zp::Axis::dp, kind, "the unit of");
}

}  // namespace

TEST_CASE_TEMPLATE("model state per rank is what the ZeRO formulas give", Precision, zp::Fp32,
                   zp::Bf16) {
  constexpr Index weight_bytes = sizeof(typename Precision::Type);
  constexpr Index optimizer_bytes = weight_bytes == 4 ? 8 : 12;
  for (const zp::Mesh mesh : {zp::Mesh{.dp = 4}, zp::Mesh{.dp = 2, .tp = 2}}) {
    for (int stage = 0; stage <= 3; ++stage) {
      const auto held = [&](int from_stage) {
        return psi / mesh.tp / (stage >= from_stage ? mesh.dp : 1);
      };
      const auto body = [&](auto& rank, auto& engine) {
        for (int step = 0; step < 3; ++step) engine.step(tower_batch(), regression_loss);
        const zp::MemoryUsage peak = rank.memory().peak();
        CHECK(peak[Use::optimizer] == optimizer_bytes * held(1));
        CHECK(peak[Use::gradients] == 4 * held(2));
        CHECK(peak[Use::parameters] == weight_bytes * held(3));
        // Two units of gradients from stage 2 on, two of weights at stage 3, and a few scalars.
        const Index transient = (stage >= 2 ? 2 * 4 : 0) + (stage == 3 ? 2 * weight_bytes : 0);
        CHECK(peak[Use::buffers] <= (transient * unit / mesh.tp) + step_scalars);
        CHECK(rank.memory().live()[Use::activations] == 0);
      };
      with_engine<Tower, Precision>({mesh, stage, 2}, {}, body, layers, size);
    }
  }
}

TEST_CASE("even a model of two units is never whole, in weights or in gradients") {
  for (const int stage : {2, 3}) {
    const auto body = [&](auto& rank, auto& engine) {
      for (int step = 0; step < 3; ++step) engine.step(tower_batch(), regression_loss);
      CHECK(rank.memory().peak()[Use::buffers] <= ((stage == 3 ? 8 : 4) * unit) + step_scalars);
    };
    with_engine<Tower>({{.dp = 2}, stage, 2}, {}, body, 2, size);
  }
}

TEST_CASE("stage 3 initialises and loads its own slices, and nothing else") {
  struct Counted {
    mutable Index elements = 0;
    static zp::Shape shape(const std::string&) { return {size, size}; }
    void read(const std::string&, Index first, Index count, float* to) const {
      elements += count;
      for (Index i = 0; i < count; ++i) to[i] = static_cast<float>(first + i);
    }
  };
  const auto body = [](auto& rank, auto& engine) {
    const Counted source;
    engine.load(source);
    CHECK(source.elements == psi / 4);
    CHECK(rank.memory().peak().total <= (18 * psi / 4) + step_scalars);
    const Floats loaded = engine.weights("layers.5.linear.weight");
    CHECK(distance(loaded, [] {
            Floats counting({size, size});
            Counted().read("", 0, unit, counting.data());
            return counting;
          }()) == 0.0);
  };
  with_engine<Tower, zp::Bf16>({{.dp = 2, .tp = 2}, 3}, {}, body, layers, size);
}

TEST_CASE("each stage moves what the ZeRO paper says, once per step or per micro-batch") {
  for (int stage = 0; stage <= 3; ++stage) {
    check_step({{.dp = 2}, stage, 2}, [&](const auto& seen) {
      CAPTURE(stage);
      CHECK(of_units(seen, Kind::all_reduce).elements == (stage == 0 ? psi : 0));
      CHECK(of_units(seen, Kind::reduce_scatter).elements * 2 == std::min(stage, 2) * psi);
      // The last two units stay for the turn into backward, and the first unit's input needs no
      // gradient, so those three are gathered once per micro-batch and the others twice. The second
      // unit stays from one micro-batch's end to the next one's start.
      const Index gathered = stage == 3  ? (2 * ((2 * psi) - (3 * unit))) - unit
                             : stage > 0 ? psi
                                         : 0;
      CHECK(of_units(seen, Kind::all_gather).elements * 2 == gathered);
    });
  }
}

TEST_CASE("buckets group units, and reductions start while backward still runs") {
  for (int stage = 0; stage <= 3; ++stage) {
    const Kind reduction = stage == 0 ? Kind::all_reduce : Kind::reduce_scatter;
    for (const auto& [bucket, launches] :
         std::map<Index, Index>{{16, 8}, {3 * unit, 3}, {500'000'000, 1}}) {
      check_step({{.dp = 2}, stage, 1, {.zero = {.reduce_bucket = bucket}}},
                 [&, expected = launches](const auto& seen) {
                   CHECK(of_units(seen, reduction).launches == expected);
                 });
    }
    for (const bool overlap : {false, true}) {
      check_step(
          {{.dp = 2, .tp = 2}, stage, 1, {.zero = {.overlap = overlap}}}, [&](const auto& seen) {
            const auto first = std::find_if(seen.begin(), seen.end(), [&](const Launch& launch) {
              return of_units({launch}, reduction).calls > 0;
            });
            REQUIRE(first != seen.end());
            CHECK(first->on_side_stream == overlap);
            CHECK(traffic({first, seen.end()}, zp::Axis::tp, Kind::all_reduce, "an activation's")
                      .calls >= layers - 2);
          });
    }
  }
}

TEST_CASE("stage 3 gathers ahead on the side stream, as far as it is told to") {
  const auto ahead_of_first_layer = [](std::optional<Index> prefetch) {
    Index ahead = 0;
    check_step({{.dp = 2, .tp = 2}, 3, 1, {.zero = {.prefetch = prefetch}}}, [&](const auto& seen) {
      for (std::size_t i = 0; seen[i].axis == zp::Axis::dp; ++i) ahead += seen[i].on_side_stream;
    });
    return ahead;
  };
  CHECK(ahead_of_first_layer(0) == 0);
  CHECK(ahead_of_first_layer({}) == 1);
  CHECK(ahead_of_first_layer(3 * unit / 2) == 3);
}

TEST_CASE("any bucket size agrees and repeats its bits, with collectives delayed at random") {
  const auto batches = regression_batches({8, 10}, {8, 10});
  const auto run = [&](const Layout& layout, unsigned seed) {
    const auto body = [&](auto& rank, auto& engine) {
      std::mt19937 generator(seed + static_cast<unsigned>(rank.index()));
      rank.observe_collectives([&](const zp::Group&, auto, auto& stream) {
        stream.compose([delay = generator() % 300](auto&) {
          std::this_thread::sleep_for(std::chrono::microseconds(delay));
        });
      });
      Run result = train(rank, engine, batches, regression_loss);
      rank.observe_collectives(nullptr);
      return result;
    };
    return run_on<Tower>(layout, {.lr = 0.01F}, body, 12, 10, true);  // each matrix has 100
  };
  const Run reference = run({}, 0);
  for (const int stage : {2, 3}) {
    for (const Index bucket : {16, 1000, 1'000'000}) {
      for (const bool overlap : {false, true}) {
        const Layout layout{
            {.dp = 2}, stage, 2, {.zero = {.reduce_bucket = bucket, .overlap = overlap}}};
        const Run first = run(layout, 10);
        check_agrees(first, reference);
        CHECK(run(layout, 20).same_bits_as(first));
      }
    }
  }
}

TEST_CASE(
    "initial weights have the same bits in every layout, and differ between layers and seeds") {
  const auto initial = [](const Layout& layout) {
    const auto body = [](auto&, auto& engine) { return Run{{}, {}, {}, {}, all_weights(engine)}; };
    return run_on<Tower>(layout, {}, body, 4, 13).final;
  };
  const Named reference = initial({});
  CHECK(same_bits(initial({{.tp = 2}}), reference));
  CHECK(same_bits(initial({{.dp = 3}, 3}), reference));
  CHECK(same_bits(initial({{.dp = 2, .tp = 4}, 1}), reference));
  std::set<float> firsts;
  for (const Named& weights : {reference, initial({.options = {.seed = 1}})}) {
    for (const auto& [name, values] : weights) firsts.insert(values[0]);
  }
  CHECK(firsts.size() == 8);
}

TEST_CASE("random initialisers have the moments they name") {
  const auto body = [](auto&, auto& engine) {
    const auto moment = [&](const char* name, int power) {
      double sum = 0.0;
      for (const float value : engine.weights(name)) sum += std::pow(value, power);
      return sum / 100000;
    };
    CHECK(std::abs(moment("normal", 1)) < 0.03);
    CHECK(moment("normal", 2) == doctest::Approx(4.0).epsilon(0.02));
    CHECK(moment("normal", 4) == doctest::Approx(48.0).epsilon(0.05));
    CHECK(std::abs(moment("uniform", 1)) < 0.03);
    CHECK(moment("uniform", 2) == doctest::Approx(3.0).epsilon(0.02));
  };
  with_engine<Bag>({}, {}, body,
                   Bag::Items{{"normal", {100000}, zp::Init::normal(2.0F)},
                              {"uniform", {100000}, zp::Init::uniform(3.0F)}});
}

TEST_CASE("a scalar and tiny parameters train and reload when some shards are empty") {
  const Bag::Items items{{"scalar", {}}, {"one", {1}}, {"five", {5}}, {"matrix", {7, 3}}};
  const auto loss = [](auto& bag, auto& micro) {
    return zp::mse(zp::add_bias(zp::scale(zp::linear(micro.x, bag["matrix"]), bag["scalar"]),
                                bag["one"]),
                   micro.y) +
           zp::mean_loss(zp::gelu(zp::scale(micro.mask, bag["five"])));
  };
  const std::vector batches(5, zp::MaskedBatch{random_floats({9, 3}, 1), random_floats({9, 7}, 2),
                                               random_floats({9, 5}, 3)});
  const auto body = [&](auto& rank, auto& engine) { return train(rank, engine, batches, loss); };
  const Run reference = run_on<Bag>({}, {.lr = 0.05F}, body, items);
  for (const int dp : {3, 4}) {
    for (int stage = 1; stage <= 3; ++stage) {
      const Run run = run_on<Bag>({{.dp = dp}, stage}, {.lr = 0.05F}, body, items);
      check_agrees(run, reference);
      check_updates(run, reference);
      for (const Bag::Item& item : items) CHECK(run.final.at(item.name).shape() == item.shape);
      const auto reload = [&](auto&, auto& engine) {
        for (const auto& [name, values] : run.final) engine.assign(name, values);
        CHECK(same_bits(all_weights(engine), run.final));
      };
      with_engine<Bag>({{.dp = 7 - dp}, stage, 1, {.seed = 9}}, {}, reload, items);
    }
  }
}

TEST_CASE("in bf16, a gradient of 1 and 256 more of 2^-9 sum to exactly 1.5") {
  // Each sample is a micro-batch. 255 more of zero make 512, so that their weights total 1 exactly.
  Regression batch{Floats({512, 1}), Floats({512, 1})};
  std::fill_n(batch.x.begin(), 257, 0x1p-9F);
  batch.x[0] = 1.0F;
  for (const int dp : {1, 2}) {
    for (int stage = 0; stage <= 3; ++stage) {
      const auto body = [&](auto& rank, auto& engine) {
        const zp::StepReport report =
            engine.step(my_share(batch, rank), [](auto& bag, auto& micro) {
              return zp::sum_loss(zp::linear(micro.x, bag["w"]), 0x1p-9F);
            });
        CHECK(report.weight() == 1.0F);
        CHECK(engine.gradient("w")[0] == 1.5F);
      };
      with_engine<Bag, zp::Bf16>({{.dp = dp}, stage, 512 / dp}, {}, body,
                                 Bag::Items{{"w", {1, 1}}});
    }
  }
}

TEST_CASE("frozen weights keep their bits and have no gradient or optimizer state") {
  const zp::EngineOptions options{.frozen = {"layers.0.*", "layers.5.*"}};
  for (int stage = 0; stage <= 3; ++stage) {
    const auto body = [&](auto& rank, auto& engine) {
      const Index trainable = (psi - (2 * unit)) / (stage >= 1 ? 2 : 1);
      CHECK(rank.memory().live()[Use::optimizer] == 12 * trainable);
      CHECK(rank.memory().live()[Use::parameters] == 2 * psi / (stage == 3 ? 2 : 1));
      check_mentions(error_of([&] { engine.gradient("layers.0.linear.weight"); }), {"frozen"});
      return train(rank, engine, std::vector(3, tower_batch()), regression_loss);
    };
    const Run run = run_on<Tower, zp::Bf16>({{.dp = 2}, stage, 1, options}, {.weight_decay = 0.1F},
                                            body, layers, size);
    for (const auto& [name, values] : run.final) {
      CHECK(same_bits(values, run.initial.at(name)) != run.gradients.contains(name));
    }
  }
}

TEST_CASE("layers may run in any order, twice or not at all, and differently in each step") {
  const std::vector<std::vector<Index>> orders{
      {0, 1, 2, 3}, {0, 1, 2, 3}, {0, 1, 3}, {2, 0, 2}, {3}};
  const auto body = [&](auto& rank, auto& engine) {
    Run run;
    for (const std::vector<Index>& order : orders) {
      const auto report = engine.step(my_share(tower_batch(), rank), [&](auto& tower, auto& micro) {
        auto x = tower.layers[order[0]](micro.x);
        for (std::size_t i = 1; i < order.size(); ++i) x = tower.layers[order[i]](x);
        return zp::mse(x, micro.y);
      });
      run.losses.push_back(report.loss());
      run.norms.push_back(report.grad_norm());
    }
    run.gradients = all_gradients(engine);
    CHECK(norm(run.gradients.at("layers.2.linear.weight")) == 0.0);
    return run;
  };
  const Run reference = run_on<Tower>({}, {}, body, 4, size);
  for (int stage = 0; stage <= 3; ++stage) {
    check_agrees(run_on<Tower>({{.dp = 2}, stage, 2}, {}, body, 4, size), reference);
  }
}

TEST_CASE("a model that cannot fit is refused before anything is allocated") {
  check_mentions(
      error_of([] { with_engine<Tower>({{.dp = 2}, 1}, {}, [](auto&, auto&) {}, 64, 1 << 20); }),
      {"needs 805306368 MiB per rank", "stage 1", "dp=2"});
}

}  // namespace test::stages_test
