#include "support/gpts.hpp"
#include "support/temp_folder.hpp"

namespace test::gpt_test {

TEST_SUITE_BEGIN("variants");

namespace {

void check_fixture(const std::string& name, GptJob job) {
  const GptReference reference(name);
  Floats logits;
  job.logits = &logits;
  job.optimizer = zp::Sgd{.lr = 0.0F};
  for (const Layout& layout : fixture_layouts()) {
    INFO(layout.name());
    reference.check(run_gpt(layout, job));
    CHECK(distance(logits, reference.all.at("logits")) <= 1e-5 * norm(logits));
  }
}

zp::ModelConfig read_config(const std::string& text) {
  const TempFolder folder;
  folder.write("config.json", text);
  return zp::read_model_config(folder.path());
}

Named tensors_in(const std::string& folder) {
  const zp::Safetensors file(folder);
  Named all;
  for (const std::string& name : file.names()) {
    Floats& values = all[name] = Floats(file.shape(name));
    file.read(name, 0, values.size(), values.data());
  }
  return all;
}

}  // namespace

TEST_CASE("GPT-2 agrees with transformers, with its fused weight split segment by segment") {
  GptJob job = fixture_job("gpt2");
  check_fixture("gpt2", job);
  job.plan = GptPlan::sequence;
  check_fixture("gpt2", job);
}

TEST_CASE("PanGu agrees with PyTorch, with a split or a replicated embedding") {
  GptJob job = fixture_job("pangu");
  for (const GptPlan plan : {GptPlan::sequence, GptPlan::replicated_embedding}) {
    job.plan = plan;
    job.after = [&](Sharded& model) {
      CHECK(model.parameter("transformer.wte.weight").split_dim.has_value() ==
            (plan == GptPlan::sequence));
    };
    check_fixture("pangu", job);
  }
}

TEST_CASE("scores beyond fp16's range stay finite, so scale_qk_by_layer_num has nothing to guard") {
  Regression batch{Floats({1, 2, 4}), Floats({1, 2, 4})};
  std::fill(batch.x.begin(), batch.x.end(), 1000.0F);
  const auto body = [&](auto&, auto& engine) {
    CHECK(engine.predict(batch, [](auto&, auto& all) {
      return zp::attention(all.x, all.x, all.x, {4});
    }) == batch.x);
  };
  with_engine<Bag, zp::Fp16>({}, {}, body, Bag::Items{{"unused", {1}}});
}

TEST_CASE("a classifier agrees with transformers at each row's last token, on all four axes") {
  const GptReference reference("classifier");
  const std::vector<zp::TokenBatch> batches{{reference.ids("tokens"), reference.ids("classes")}};
  const auto body = [&](auto& rank, auto& engine) {
    zp::load_model(engine, gpt_fixture("classifier"));
    const Floats scores = engine.model().at_last_tokens(
        engine.predict(batches[0], [](auto& model, auto& all) { return model(all.x); }),
        batches[0].x);
    CHECK(distance(scores, reference.all.at("logits")) <= 1e-5 * norm(scores));
    return train(rank, engine, batches,
                 [](auto& model, auto& micro) { return model.loss(micro.x, micro.y); });
  };
  using Classifier = zp::GptClassifier<zp::GptSequenceParallel>;
  zp::GptConfig config = zp::read_gpt_config(gpt_fixture("classifier"));
  for (const Layout& layout : fixture_layouts())
    reference.check(run_on<Classifier>(layout, {}, body, config));

  const auto has_own_head = [](auto&, auto& engine) {
    CHECK(engine.parameter("score.weight").trainable);
  };
  with_engine<Classifier>({{}, 0, 1, {.lora = zp::LoraOptions{}}}, {}, has_own_head, config);

  config.classes = 2;
  const auto train_only = [&](auto& rank, auto& engine) {
    train(rank, engine, batches,
          [](auto& model, auto& micro) { return model.loss(micro.x, micro.y); });
  };
  check_mentions(error_of([&] { with_engine<Classifier>({}, {}, train_only, config); }),
                 {"label 2", "row 0"});
}

TEST_CASE("a GPT's folder comes back as it went in, fused or not, from any layout") {
  for (const char* name : {"gpt2", "pangu", "experts"}) {
    for (const bool fused : {true, false}) {
      const TempFolder folder;
      GptJob job = fixture_job(name);
      job.config.fused_qkv = fused;
      job.batches.clear();
      job.after = [&](Sharded& model) {
        zp::export_model(model, job.config, folder.path(), {.source_folder = gpt_fixture(name)});
      };
      run_gpt({{.dp = 2, .tp = 2, .pp = 2, .ep = job.config.experts.count > 0 ? 2 : 1}, 3}, job);
      CHECK(same_bits(tensors_in(folder.path()), tensors_in(gpt_fixture(name))));
      CHECK((zp::detail::gpt_json(zp::read_gpt_config(folder.path()), "") ==
             zp::detail::gpt_json(job.config, "")));
    }
  }
}

TEST_CASE("checkpoints of fused weights and of experts load under other meshes") {
  GptJob job = fixture_job("experts");
  const TempFolder folder;
  job.after = [&](Sharded& model) {
    zp::CheckpointSaver(model.rank(), folder.path()).save(model, {});
  };
  const Run saved = run_gpt({{.dp = 4, .tp = 2, .ep = 2}, 3}, job);
  job.after = nullptr;
  job.batches.push_back(job.batches[0]);
  job.batches.push_back(job.batches[0]);
  const Run unbroken = run_gpt({}, job);
  job.batches.pop_back();
  job.before = [&](Sharded& model) { zp::load_checkpoint(model, folder.path()); };
  for (const zp::Mesh mesh : {zp::Mesh{}, zp::Mesh{.dp = 4, .tp = 4, .ep = 4}}) {
    const Run resumed = run_gpt({mesh, 1}, job);
    CHECK(same_bits(resumed.initial, saved.final));
    CHECK(resumed.losses[1] == doctest::Approx(unbroken.losses[2]).epsilon(1e-5));
  }
}

TEST_CASE("a GPT's config.json has transformers' defaults, and is refused by key") {
  const auto plain = std::get<zp::GptConfig>(read_config(
      "\xEF\xBB\xBF{\r\n\"model_type\": \"gpt2\", // ours\r\n\"num_hidden_layers\": 3.0,}"));
  CHECK(plain.layers == 3);
  CHECK(plain.intermediate == 3072);
  CHECK(plain.attention_dropout == 0.1F);
  const auto error_with = [](const char* type, const char* extra) {
    return error_of([&] { read_config(concat(R"({"model_type": ")", type, "\", ", extra, "}")); });
  };
  check_mentions(error_with("bert", ""), {"model_type", "bert", "pangu", "mistral"});
  check_mentions(error_with("gpt2", R"("activation_function": "relu")"), {"activation_function"});
  check_mentions(error_with("gpt2", R"("add_cross_attention": true)"), {"add_cross_attention"});
  check_mentions(error_with("gpt2", R"("n_head": 7)"), {"768", "7 heads", "config.json"});
  check_mentions(error_with("pangu", R"("eod_token_id": 50257)"), {"eod_token_id", "50256"});
  check_mentions(error_with("gpt", R"("num_experts": 4, "moe_gate": "top")"),
                 {"moe_gate", "gshard"});
  check_mentions(error_with("gpt", R"("num_experts": 1)"), {"2 of 1 experts"});
}

TEST_CASE("NumPy arrays load in any float type and order, and damaged ones are named") {
  Floats expected({2, 3, 4});
  for (Index i = 0; i < 24; ++i) expected[i] = (static_cast<float>(i) / 8) - 1;
  for (const char* name : {"float32.npy", "float16_big_endian.npy", "float64_fortran.npy"})
    CHECK(zp::read_npy(gpt_fixture(name)) == expected);

  const TempFolder folder;
  const zp::detail::File file(gpt_fixture("float32.npy"));
  const std::string good = file.read_text(0, file.size());
  const auto error_with = [&](const std::string& from, const std::string& to) {
    std::string bytes = good;
    bytes.replace(bytes.find(from), from.size(), to);
    return error_of([&] { zp::read_npy(folder.write("a.npy", bytes)); });
  };
  check_mentions(error_with("<f4", "<i4"), {"a.npy", "<i4", "float32"});
  check_mentions(error_with("3, 4)", "3, 5)"), {"truncated", "[2, 3, 5]"});
  check_mentions(error_with("3, 4)", "3, x)"), {"the shape (2,3,x)"});
  check_mentions(
      error_with("(2, 3, 4), }" + std::string(20, ' '), "(99999999999, 99999999999, 4), }"),
      {"2^48"});
  check_mentions(error_with("\x93N", "PK"), {".npz"});
  for (std::size_t length = 0; length < good.size(); ++length)
    check_mentions(error_of([&] { zp::read_npy(folder.write("a.npy", good.substr(0, length))); }),
                   {"a.npy"});
}

}  // namespace test::gpt_test
