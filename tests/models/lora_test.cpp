#include "support/gpts.hpp"
#include "support/temp_folder.hpp"

namespace test::lora_test {

TEST_SUITE_BEGIN("variants");

namespace {

const zp::LoraOptions plain{.rank = 2, .alpha = 3.0F};

zp::LoraOptions with(bool zp::LoraOptions::* variant) {
  zp::LoraOptions options = plain;
  options.*variant = true;
  return options;
}

/// The fixture's GPT-2 with adapters, and then `prepare`.
GptJob adapted(const zp::LoraOptions& options, const std::function<void(Sharded&)>& prepare) {
  GptJob job = fixture_job("gpt2");
  job.lora = options;
  job.before = [load = job.before, prepare](Sharded& model) {
    load(model);
    prepare(model);
  };
  return job;
}

void check_variant(const char* name, const zp::LoraOptions& options) {
  const GptReference reference(name);
  GptJob job = adapted(options, [&](Sharded& model) { reference.assign_starts(model); });
  for (const Layout& layout : fixture_layouts()) {
    INFO(name, " on ", layout.name());
    job.plan = layout.mesh.pp > 1 ? GptPlan::sequence : GptPlan::tensor;
    reference.check(run_gpt(layout, job));
  }
}

Floats logits_of(GptJob job, const Layout& layout = {}) {
  Floats logits;
  job.logits = &logits;
  run_gpt(layout, job);
  return logits;
}

GptJob untrained(GptJob job) {
  job.optimizer = zp::Sgd{.lr = 0.0F};
  return job;
}

}  // namespace

TEST_CASE("LoRA and its quick form agree with PEFT, and the mixer and MoRA with PyTorch") {
  check_variant("lora_plain", plain);
  check_variant("lora_plain", with(&zp::LoraOptions::quick));
  check_variant("lora_mixer", with(&zp::LoraOptions::mixer));
  check_variant("lora_mora", with(&zp::LoraOptions::mora));
}

TEST_CASE(
    "rsLoRA with trained biases and a trained module agrees with PEFT, also from its folder") {
  zp::LoraOptions options = with(&zp::LoraOptions::rank_stabilized);
  options.biases = zp::TrainedBiases::adapted;
  options.trainable = {"*.ln_f.*"};
  check_variant("lora_stabilized", options);
  const std::string folder = gpt_fixture("adapter");
  const GptJob job = adapted(zp::read_adapter_config(folder),
                             [&](Sharded& model) { zp::load_adapter(model, folder); });
  GptReference("lora_stabilized").check(run_gpt({{.dp = 2, .tp = 2}, 3}, job));
}

TEST_CASE("PiSSA starts at PEFT's factors and leaves the model's function as it was") {
  const GptReference reference("lora_pissa");
  const GptJob job =
      adapted(with(&zp::LoraOptions::pissa), [](Sharded& model) { zp::start_pissa(model); });
  for (const Layout& layout : fixture_layouts()) {
    const Run run = run_gpt(layout, job);
    CHECK(run.losses[0] == doctest::Approx(GptReference("gpt2").all.at("loss")[0]).epsilon(1e-5));
    // PEFT's own SVD is in fp32, and close singular values magnify its rounding.
    for (const auto& entry : reference.under("start."))
      CHECK(distance(run.initial.at(entry.first), entry.second) <= 1e-4 * norm(entry.second));
    check_gradients(run.gradients, reference.under("gradient."), 1e-4);
  }
  check_mentions(error_of([&] { run_gpt({}, adapted(*job.lora, [](Sharded&) {})); }),
                 {"start_pissa"});
}

TEST_CASE("a truncated SVD finds the top of a matrix that is much larger than its subspace") {
  Floats matrix = random_floats({90, 70}, 1, 0.01F);
  const Floats up = random_floats({90, 3}, 2);
  const Floats down = random_floats({3, 70}, 3);
  const double noise = norm(matrix);
  zp::detail::add_product(matrix, 1.0F, up, down);
  zp::launch<zp::Cpu>({}, [&](auto& rank) {
    const zp::detail::Factors top = zp::detail::top_singular(rank, matrix, 3, 2.0F);
    CHECK(norm(top.up) == doctest::Approx(norm(top.down)));
    zp::detail::add_product(matrix, -2.0F, top.up, top.down);
  });
  CHECK(norm(matrix) < noise);  // the planted factors leave exactly that, and the best ones less
}

TEST_CASE("LoRA+ moves the second factor faster, as PyTorch's groups do") {
  const GptReference reference("lora_plain");
  GptJob job = adapted({.rank = 2, .alpha = 3.0F, .up_lr_multiplier = 4.0F},
                       [&](Sharded& model) { reference.assign_starts(model); });
  job.optimizer = zp::Sgd{.lr = 0.1F};
  check_updates(run_gpt({{.dp = 3}, 2}, job),
                {{}, {}, reference.under("gradient."), {}, reference.under("final.")});
}

TEST_CASE("an adapter that ZeRO-3 trained gives the same logits on one rank, exported or merged") {
  zp::LoraOptions everything = with(&zp::LoraOptions::rank_stabilized);
  everything.biases = zp::TrainedBiases::all;
  everything.targets = {"*.c_attn"};
  everything.trainable = {"*.ln_f.weight", "*.wte.*", "*.h.1.mlp.c_fc.weight",
                          "*.h.2.attn.c_attn.weight"};
  const zp::LoraOptions tied{.rank = 2, .targets = {"*.wte", "*.wpe"}, .tying = zp::Tying::adapter};
  for (const zp::LoraOptions& options :
       {plain, everything, tied, with(&zp::LoraOptions::up_bias), with(&zp::LoraOptions::mixer),
        with(&zp::LoraOptions::pissa), with(&zp::LoraOptions::mora)}) {
    const TempFolder adapter, merged;
    GptJob job = adapted(options, [](Sharded& model) { zp::start_pissa(model); });
    job.batches.assign(3, Text(job.batches[0]));
    job.optimizer = zp::AdamW{.lr = 0.02F};
    job.after = [&](Sharded& model) {
      if (!options.mora) zp::export_adapter(model, adapter.path());
      zp::export_model(model, job.config, merged.path());
    };
    const Floats trained = logits_of(job, {{.dp = 2, .tp = 2}, 3});
    const auto check_same = [&](const Floats& logits) {
      CHECK(distance(logits, trained) <= 1e-5 * norm(trained));
    };
    CHECK(distance(trained, GptReference("gpt2").all.at("logits")) > 0.01 * norm(trained));

    GptJob whole = untrained(fixture_job("gpt2"));
    whole.before = [&](Sharded& model) { zp::load_model(model, job.config, merged.path()); };
    check_same(logits_of(whole));
    job.after = [](Sharded& model) {
      zp::merge_adapters(model);
      const zp::detail::Adapter& last = model.adapted_layers().back().adapter;
      CHECK(norm(model.weights((last.square ? last.square : last.up)->name)) == 0.0);
    };
    check_same(logits_of(job, {{.dp = 2, .tp = 2}, 3}));
    if (options.mora) continue;
    const auto load = [&](Sharded& model) { zp::load_adapter(model, adapter.path()); };
    check_same(logits_of(untrained(adapted(zp::read_adapter_config(adapter.path()), load))));
  }
}

TEST_CASE("a tied head that LoRA makes differ from its table is exported apart") {
  for (const zp::LoraOptions& options : {zp::LoraOptions{.targets = {"*.wte", "lm_head"}},
                                         {.targets = {"*.wte"}},
                                         {.trainable = {"lm_head.*"}, .tying = zp::Tying::none}}) {
    const TempFolder adapter, merged;
    GptJob job = adapted(options, &randomize_adapters);
    job.optimizer = zp::AdamW{.lr = 0.02F};
    job.after = [&](Sharded& model) {
      zp::export_adapter(model, adapter.path());
      zp::export_model(model, job.config, merged.path());
    };
    const Floats trained = logits_of(job, {{.tp = 2, .pp = 2}, 3});

    GptJob whole = untrained(fixture_job("gpt2"));
    whole.config = zp::read_gpt_config(merged.path());
    CHECK_FALSE(whole.config.tied_head);
    whole.before = [&](Sharded& model) { zp::load_model(model, whole.config, merged.path()); };
    CHECK(distance(logits_of(whole), trained) <= 1e-5 * norm(trained));
    const auto load = [&](Sharded& model) { zp::load_adapter(model, adapter.path()); };
    const GptJob loaded = untrained(adapted(zp::read_adapter_config(adapter.path()), load));
    CHECK(distance(logits_of(loaded), trained) <= 1e-5 * norm(trained));
  }
}

TEST_CASE("a target that ends in * leaves out the embeddings") {
  run_gpt({}, adapted({.targets = {"transformer.*"}},
                      [](Sharded& model) { CHECK(model.adapted_layers().size() == 16); }));
}

TEST_CASE("frozen weights cost only their shard, and adapters add no collective to a layer") {
  const zp::GptConfig config{
      .vocabulary = 64, .hidden = 64, .layers = 4, .heads = 4, .max_positions = 8};
  const auto body = [](auto& rank, auto& engine) {
    Index frozen = 0;
    Index trained = 0;
    for (const zp::ParameterRecord& record : engine.parameters())
      (record.trainable ? trained : frozen) += record.shape.elements() / 4;
    const zp::MemoryUsage& live = rank.memory().live();
    CHECK(live[zp::Use::parameters] == 2 * (frozen + trained));
    CHECK(live[zp::Use::gradients] == 4 * trained);
    CHECK(live[zp::Use::optimizer] == 12 * trained);
  };
  with_engine<SplitGpt, zp::Bf16>({{.dp = 4}, 3, 1, {.lora = plain}}, {}, body, config);

  const auto activations_reduced = [&](const std::optional<zp::LoraOptions>& lora) {
    Index calls = 0;
    const auto count = [&](auto& rank, auto& engine) {
      const auto launches =
          launches_of(rank, [&] { engine.step(text_batches({2, 8}, 64)[0], text_loss); });
      if (rank.index() == 0)
        calls = traffic(launches, zp::Axis::tp, zp::Collective::Kind::all_reduce, "an act").calls;
    };
    with_engine<SplitGpt, zp::Bf16>({{.tp = 2}, 0, 1, {.lora = lora}}, {}, count, config);
    return calls;
  };
  CHECK(activations_reduced(plain) ==
        activations_reduced({}) - 1);  // the first input needs no gradient
}

TEST_CASE("a checkpoint from before the adapters gives its weights, and PiSSA resumes") {
  const TempFolder base, tuned;
  const auto save_to = [](const TempFolder& folder) {
    return [&folder](Sharded& model) {
      zp::CheckpointSaver(model.rank(), folder.path()).save(model, {});
    };
  };
  GptJob job = untrained(fixture_job("gpt2"));
  job.after = save_to(base);
  const float first = run_gpt({}, job).losses[0];
  job = adapted(with(&zp::LoraOptions::pissa), [](Sharded&) {});
  job.before = [&](Sharded& model) {
    zp::load_checkpoint(model, base.path(), zp::Restore::weights);
    zp::start_pissa(model);
  };
  job.after = save_to(tuned);
  const Run run = run_gpt({{.tp = 2}}, job);
  CHECK(run.losses[0] == doctest::Approx(first).epsilon(1e-5));
  job.before = [&](Sharded& model) {
    zp::load_checkpoint(model, tuned.path());
    zp::start_pissa(model);
  };
  CHECK(same_bits(run_gpt({{.dp = 2}, 3}, job).initial, run.final));

  // Whole weights under started factors would count their top twice.
  job.before = [&](Sharded& model) {
    zp::start_pissa(model);
    check_mentions(error_of([&] { zp::load_checkpoint(model, base.path(), zp::Restore::weights); }),
                   {"before start_pissa"});
    check_mentions(error_of([&] { fixture_job("gpt2").before(model); }), {"before start_pissa"});
  };
  run_gpt({}, job);
}

TEST_CASE("adapters that cannot work are refused by name") {
  const auto error_with = [](
                              const zp::LoraOptions& options,
                              const std::function<void(Sharded&)>& action = [](Sharded&) {}) {
    return error_of([&] { run_gpt({{.dp = 2}}, adapted(options, action)); });
  };
  check_mentions(error_with({.targets = {"q_proj", "*.v_proj"}}),
                 {"\"q_proj\"", "transformer.h.3.mlp.c_proj"});
  check_mentions(error_with({.targets = {"*.c_fc", "*.ln_f"}}), {"\"*.ln_f\" matches no"});
  check_mentions(error_with({.targets = {"*.wte"}, .up_bias = true}), {"wte is an embedding"});
  check_mentions(error_with({.targets = {"lm_head"}, .tying = zp::Tying::adapter}),
                 {"lm_head is to share", "wte"});
  check_mentions(error_with({.trainable = {"norm"}}), {"trainable", "norm"});
  check_mentions(error_with({.rank = 0}), {"rank"});
  check_mentions(error_with({.dropout = 0.1F, .quick = true}), {"quick", "dropout"});
  check_mentions(error_with({.rank = 11, .pissa = true}), {"PiSSA", "[10, 16]"});
  check_mentions(
      error_with({.targets = {"lm_head"}}, [](Sharded& model) { zp::merge_adapters(model); }),
      {"lm_head", "wte"});
  check_mentions(
      error_with({.mora = true}, [](Sharded& model) { zp::check_adapter_export(model); }),
      {"MoRA"});
  const auto load = [](Sharded& model) { zp::load_adapter(model, gpt_fixture("adapter")); };
  check_mentions(error_with(plain, load), {"scale of 2.12", "1.5"});
  check_mentions(
      error_with({.rank = 2, .alpha = 3, .targets = {"*.c_fc"}, .rank_stabilized = true}, load),
      {"c_attn.lora_A.weight"});

  const TempFolder folder;
  for (const std::string key :
       {R"("use_dora": true)", R"("rank_pattern": {"a": 1})", R"("init_lora_weights": "pissa")"}) {
    folder.write("adapter_config.json", concat(R"({"peft_type": "LORA", )", key, "}"));
    check_mentions(error_of([&] { zp::read_adapter_config(folder.path()); }),
                   {key.substr(0, key.find(':'))});
  }
}

}  // namespace test::lora_test
