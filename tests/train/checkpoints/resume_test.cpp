// A resumed run against an unbroken one, under the same layout and under others.
// ZEROPAR_LAYOUTS sets how many pairs of layouts are drawn.

#include <boost/json/parse.hpp>

#include "backend/custom_rules.hpp"
#include "support/checkpoints.hpp"
#include "support/drawn_layouts.hpp"
#include "support/llamas.hpp"

namespace test::resume_test {

TEST_SUITE_BEGIN("resume");

namespace {

enum class Kind : std::uint8_t { split_fp32, sequenced_bf16, serial_fp16 };  // plan and precision

/// A Llama engine of any kind.
struct Trainee {
  Rank& rank;
  TrainingState& training;
  std::function<zp::StepReport(const Text& global_batch)> step;
  std::function<Named()> gradients;
  std::function<void(Saver&, const zp::RunPosition&)> save;
  std::function<zp::RunPosition(const std::string&)> load;

  void save_in(const TempFolder& folder, const zp::RunPosition& position) const {
    Saver saver(rank, folder.path());
    save(saver, position);
  }

  /// One step, with all its gradients.
  void record(const Text& batch, Run& run) const {
    const zp::StepReport report = step(batch);
    const Run mine{{report.loss()}, {report.grad_norm()}, gradients(), {}, {}};
    if (rank.index() == 0) run = mine;
  }
};

void with_llama(Kind kind, const Layout& layout, const std::function<void(const Trainee&)>& body) {
  const auto erase = [&](Rank& rank, auto& engine) {
    body({rank, training_of(engine),
          [&](const Text& batch) { return engine.step(my_share(batch, rank), text_loss); },
          [&] { return all_gradients(engine); },
          [&](Saver& saver, const zp::RunPosition& position) { saver.save(engine, position); },
          [&](const std::string& path) { return zp::load_checkpoint(engine, path); }});
  };
  zp::LlamaConfig config = LlamaJob().config;
  config.init_deviation = 0.1F;
  if (kind == Kind::split_fp32) return with_engine<SplitLlama>(layout, steady_adamw, erase, config);
  if (kind == Kind::serial_fp16)
    return with_engine<zp::Llama<>, zp::Fp16>(layout, steady_adamw, erase, config);
  with_engine<zp::Llama<zp::LlamaSequenceParallel>, zp::Bf16>(layout, steady_adamw, erase, config);
}

Layout reseeded(Layout layout) {
  layout.options.seed += 1;
  return layout;
}

struct Logged {
  Tokens samples;
  float lr, loss, scale;
  bool skipped;

  bool operator==(const Logged&) const = default;
};

struct History {
  std::vector<Logged> steps;
  State final;
};

/// Shuffled epochs of four steps, with dropout and a warm-up. It resumes from `from`, if given, and
/// saves after each step into `into`, if given.
History epochs(Kind kind, Layout layout, Index steps, const std::string& from,
               const std::string& into) {
  constexpr Index batch = 4, length = 8;
  const TempFolder data;
  std::string bytes;
  for (const zp::Token token : random_tokens({(4 * batch * length) + 1}, 23, 5))
    bytes += {static_cast<char>(token), '\0'};
  const zp::TokenFiles files({data.write("train.bin", bytes)}, 23);
  const zp::TokenSamples samples(files, length);
  REQUIRE(samples.size() == 4 * batch);
  layout.options.lr_schedule = zp::LinearWarmup{0.01, 8, 0.001, zp::CosineDecay{0.01, 10}};

  History history;
  with_llama(kind, layout, [&](const Trainee& trainee) {
    std::optional<Saver> saver;
    if (!into.empty()) saver.emplace(trainee.rank, into, zp::SaveOptions{.background = true});
    zp::RunPosition at = from.empty() ? zp::RunPosition{} : trainee.load(from);
    zp::DataLoader loader(trainee.rank, samples, {.global_batch = batch, .shuffle_seed = 11});
    loader.seek(at.samples);
    while (at.step < steps) {
      const zp::TokenBatch tokens = loader.next();
      const zp::Shape& shape = tokens.x.shape();
      const zp::StepReport report =
          trainee.step({tokens.x, tokens.y,
                        Floats(shape, std::vector(zp::detail::to_size(shape.elements()), 1.0F))});
      at = {at.step + 1, loader.position()};
      if (saver) trainee.save(*saver, at);
      if (trainee.rank.index() != 0) continue;
      history.steps.push_back(
          {tokens.x, report.lr(), report.loss(), report.loss_scale(), report.skipped()});
    }
    if (saver) saver->wait();
    history.final.add(trainee.training);
  });
  return history;
}

/// Returns the unbroken run, which never saves.
History check_restarts(Kind kind, const Layout& layout, Index steps, zp::Range restarts) {
  History unbroken = epochs(kind, layout, steps, "", "");
  const TempFolder folder;
  epochs(kind, layout, restarts.end - 1, "", folder.path());
  const Names names = names_in(folder.path());
  for (Index step = restarts.begin; step < restarts.end; ++step) {
    CAPTURE(step);
    const std::string from = folder.path() + "/" + *std::next(names.begin(), step - 1);
    const History resumed = epochs(kind, reseeded(layout), steps, from, "");
    CHECK(resumed.steps == std::vector(unbroken.steps.begin() + step, unbroken.steps.end()));
    CHECK(resumed.final == unbroken.final);
  }
  return unbroken;
}

struct Drawn {
  Kind kind;
  Layout layout;

  std::vector<std::string> features() const {
    std::vector<std::string> all{concat("kind ", static_cast<int>(kind))};
    for (const zp::Axis axis : zp::detail::all_axes) {
      if (layout.mesh.size(axis) > 1) all.push_back(to_string(axis));
    }
    if (layout.mesh.dp * layout.mesh.cp > 1) all.push_back(concat("ZeRO-", layout.stage));
    if (layout.options.zero.shard_size) all.emplace_back("hybrid");
    if (layout.options.zero.secondary_size > 1) all.emplace_back("secondary");
    if (layout.options.zero.persistence_threshold > 0) all.emplace_back("persistent");
    return all;
  }
};

Drawn draw(std::mt19937& generator) {
  const auto one_of = [&]<class T>(std::initializer_list<T> values) {
    return values.begin()[generator() % values.size()];
  };
  const Kind kind = one_of({Kind::split_fp32, Kind::split_fp32, Kind::split_fp32,
                            Kind::sequenced_bf16, Kind::serial_fp16});
  Layout layout;
  zp::Mesh& mesh = layout.mesh;
  do {
    mesh = {one_of({1, 2, 3, 4}), kind == Kind::serial_fp16 ? 1 : one_of({1, 2, 4}),
            one_of({1, 1, 2, 3}), one_of({1, 1, 2})};
  } while (mesh.size() > 12);
  for (std::size_t i = 1; i < mesh.order.size(); ++i)
    std::swap(mesh.order[i], mesh.order[generator() % (i + 1)]);
  layout.stage = one_of({0, 1, 2, 3, 3});
  layout.micro_batches = one_of({1, 2});
  if (mesh.pp == 2) layout.options.pipeline.schedule = all_schedules[generator() % 4];
  if (kind == Kind::serial_fp16) layout.options.loss_scale = zp::fixed_loss_scale(64.0F);
  zp::ZeroOptions& zero = layout.options.zero;
  if (layout.stage == 3) zero.persistence_threshold = one_of({0, 0, 150});
  if (const int replicas = mesh.dp * mesh.cp; replicas > 3 && layout.stage > 0) {
    if (layout.stage == 3 && one_of({false, true})) {
      zero.secondary_size = 2;
    } else if (one_of({false, true, true})) {
      zero.shard_size = 2;
    }
  }
  return {kind, layout};
}

/// Each pair of projections is one matrix, as with fused query/key/value and gate/up weights.
struct Fused {
  zp::Parallel<zp::ColWise, zp::Linear> qkv, gate_up;
  zp::Parallel<zp::RowWise, zp::Linear> out, down;

  explicit Fused(const zp::Scope& s)
      : qkv(s / "qkv", 7, 21),
        gate_up(s / "gate_up", 7, 18),
        out(s / "out", 21, 7),
        down(s / "down", 18, 7) {}
  auto operator()(const auto& x) const {
    const auto hidden = x + out(zp::silu(qkv(x)));
    return hidden + down(zp::silu(gate_up(hidden)));
  }
};

}  // namespace

TEST_CASE("a bf16 run with dropout, shuffling and warm-up resumes with the same bits") {
  for (const Layout& layout : {Layout{}, Layout{{2, 2, 2}, 3, 2}}) {
    INFO(layout.name());
    const std::vector<Logged> steps =
        check_restarts(Kind::sequenced_bf16, layout, 10, {6, 7}).steps;
    CHECK(steps[6].lr < steps[7].lr);
    CHECK(steps[4].samples != steps[8].samples);
  }
}

TEST_CASE("an fp16 run resumes with the same bits anywhere in its loss scale's window") {
  const zp::LossScale scale{.initial = 0x1p20F, .window = 3, .hysteresis = 2, .factor = 16.0F};
  const std::vector<Logged> steps =
      check_restarts(Kind::serial_fp16, {{.dp = 2}, 2, 1, {.loss_scale = scale}}, 14, {1, 11})
          .steps;
  std::set<std::string> seen;
  for (std::size_t i = 1; i < steps.size(); ++i) {
    const Logged& last = steps[i - 1];
    seen.insert(steps[i].scale == last.scale ? (last.skipped ? "tolerated" : "clean")
                                             : (last.skipped ? "shrank" : "grew"));
  }
  CHECK(seen == Names{"clean", "grew", "shrank", "tolerated"});
}

TEST_CASE("what one random layout saves, another loads bit for bit and trains on from") {
  const unsigned count = layouts_to_draw(48);
  const std::vector<Text> batches = text_batches({7, 8}, 23, 3);
  const zp::RunPosition position{2, 14, "some data", {{"a \"note\"", "é\n"}, {"", ""}}};
  Names covered;
  for (unsigned seed = 0; seed < count; ++seed) {
    std::mt19937 generator(seed);
    Drawn from = draw(generator);
    const Drawn to = draw(generator);
    from.layout.options.seed = ~std::uint64_t{seed};
    std::string name = concat("seed ", seed);
    for (const auto& [side, drawn] : {std::pair{"from ", from}, std::pair{"to ", to}}) {
      name += concat("; ", side, drawn.layout.name());
      for (const std::string& feature : drawn.features()) {
        name += ", " + feature;
        covered.insert(side + feature);
      }
    }
    INFO(name);

    const TempFolder folder;
    State saved, loaded;
    Run unbroken, resumed;
    with_llama(from.kind, from.layout, [&](const Trainee& trainee) {
      trainee.step(batches[0]);
      trainee.step(batches[1]);
      trainee.save_in(folder, position);
      saved.add(trainee.training);
      trainee.record(batches[2], unbroken);
    });
    with_llama(to.kind, to.layout, [&](const Trainee& trainee) {
      if (seed % 2 == 0) trainee.step(batches[2]);  // whatever a step leaves behind must not count
      CHECK(trainee.load(folder.path()) == position);
      loaded.add(trainee.training);
      trainee.record(batches[2], resumed);
    });
    CHECK(saved.applied_updates == 2);
    CHECK(loaded == saved);
    if (from.kind == Kind::split_fp32 && to.kind == Kind::split_fp32) {
      check_agrees(resumed, unbroken);
    } else {
      check_curves(resumed, unbroken, 0.05);
      check_gradients(resumed.gradients, unbroken.gradients, 0.1, 0.002);
    }

    // However many replicas and stages hold an element, it is saved once.
    Index bytes = 0, elements = 0;
    const zp::detail::CheckpointReader reader(*zp::find_checkpoint(folder.path()));
    for (const auto& [rank, shard] : reader.manifest().shards)
      bytes += shard.bytes - shard.header_bytes;
    for (const auto& [parameter, values] : saved.weights) elements += values.size();
    CHECK(bytes == 12 * elements);
  }
  // On each side three kinds, four axes, four stages and three ways to shard.
  if (count >= 48) CHECK(covered.size() == 2 * (3 + 4 + 4 + 3));
}

TEST_CASE(
    "fused matrices saved at dp 2, tp 2 and ZeRO-1 load at dp 3 and ZeRO-3, and on one rank") {
  const auto batches = regression_batches({12, 7}, {12, 7}, 4);
  const TempFolder folder;
  const auto go_on = [&](const Layout& layout, State& state, bool saves) {
    const auto body = [&](Rank& rank, auto& engine) {
      if (saves) {
        float next = -0.25F;
        for (const zp::ParameterRecord& record : engine.parameters()) {
          Floats distinct(record.shape);
          for (float& value : distinct) value = next += 0x1p-10F;
          engine.assign(record.name, distinct);
        }
        train(rank, engine, std::vector(batches.begin(), batches.end() - 1), regression_loss);
        Saver(rank, folder.path()).save(engine, {3});
      } else {
        zp::load_checkpoint(engine, folder.path());
      }
      state.add(training_of(engine));
      return train(rank, engine, std::vector{batches.back()}, regression_loss);
    };
    return run_on<Fused>(layout, {}, body);
  };
  State saved;
  const Run unbroken = go_on({{.dp = 2, .tp = 2}, 1}, saved, true);
  CHECK(saved.applied_updates == 3);
  for (const Layout& layout : {Layout{{.dp = 3}, 3}, Layout{}}) {
    State loaded;
    const Run resumed = go_on(layout, loaded, false);
    CHECK(loaded == saved);
    check_agrees(resumed, unbroken);
    check_updates(resumed, unbroken);
  }
}

TEST_CASE("the state of Muon, in bf16 or on a disk, loads in other layouts and trains on") {
  const TempFolder disk;
  for (const zp::DType dtype : {zp::DType::fp32, zp::DType::bf16}) {
    const auto after = [&](Layout layout, const std::function<void(Rank&, TowerEngine&)>& body) {
      layout.options.zero.state_dtype = dtype;
      State state;
      const auto recorded = [&](Rank& rank, TowerEngine& engine) {
        body(rank, engine);
        if (layout.options.zero.offload_paths.optimizer.empty()) state.add(training_of(engine));
      };
      with_tower(layout, recorded, {}, zp::Muon{.lr = 0.01F});
      return state;
    };
    const Layout first{{.dp = 2, .tp = 2}, 3};
    const TempFolder folder, again;
    const State unbroken = after(first, [](Rank&, TowerEngine& e) { train_tower(e, 0, 4); });
    after(on_disk(first, disk.path()), [&](Rank& rank, TowerEngine& engine) {
      train_tower(engine, 0, 2);
      Saver(rank, folder.path()).save(engine, {.step = 2});
    });
    after(on_disk({{.dp = 3, .pp = 2}, 2}, disk.path()), [&](Rank& rank, TowerEngine& engine) {
      zp::load_checkpoint(engine, folder.path());
      Saver(rank, again.path()).save(engine, {.step = 2});
    });
    CHECK(unbroken == after(first, [&](Rank&, TowerEngine& engine) {
            zp::load_checkpoint(engine, again.path());
            train_tower(engine, 2, 4);
          }));
  }
}

TEST_CASE("a scalar and tiny parameters come back exactly when some shards are empty") {
  const Bag::Items items{{"scalar", {}}, {"one", {1}}, {"five", {5}}, {"matrix", {7, 3}}};
  const auto loss = [](auto& bag, auto& micro) {
    const auto product = zp::scale(zp::linear(micro.x, bag["matrix"]), bag["scalar"]);
    return zp::mse(zp::add_bias(product, bag["one"]), micro.y) +
           zp::mean_loss(zp::gelu(zp::scale(micro.mask, bag["five"])));
  };
  const std::vector batches(2, zp::MaskedBatch{random_floats({9, 3}, 1), random_floats({9, 7}, 2),
                                               random_floats({9, 5}, 3)});
  // Two steps, perhaps a save, and two more; or a load and the last two.
  const auto run = [&](const Layout& layout, const std::string& into, const std::string& from) {
    const auto body = [&](Rank& rank, auto& engine) {
      if (from.empty()) train(rank, engine, batches, loss);
      if (!into.empty()) Saver(rank, into).save(engine, {2});
      if (!from.empty()) zp::load_checkpoint(engine, from);
      return train(rank, engine, batches, loss);
    };
    return run_on<Bag>(layout, {.lr = 0.05F}, body, items);
  };
  const Run reference = run({}, "", "");
  for (const int dp : {3, 4}) {
    for (int stage = 1; stage <= 3; ++stage) {
      const TempFolder folder;
      const Run unbroken = run({{.dp = dp}, stage}, folder.path(), "");
      const Run resumed = run({{.dp = 7 - dp}, 4 - stage, 1, {.seed = 9}}, "", folder.path());
      CHECK(same_bits(resumed.initial, unbroken.initial));
      check_agrees(resumed, reference);
      check_updates(resumed, reference);

      const std::string checkpoint = *zp::find_checkpoint(folder.path());
      const auto manifest = boost::json::parse(contents_of(checkpoint + "/manifest.json"));
      CHECK(manifest.at_pointer("/parameters/scalar/shape").as_array().empty());
      CHECK(boost::json::serialize(manifest.at_pointer("/parameters/matrix/shape")) == "[7,3]");
      Index stored = 0;
      for (const std::string& file : names_in(checkpoint)) {
        if (file == "manifest.json") continue;
        const zp::Safetensors shard(concat(checkpoint, "/", file));
        for (const std::string& name : shard.names()) stored += shard.shape(name).elements();
      }
      CHECK(stored == 3 * (1 + 1 + 5 + 21));
    }
  }
}

TEST_CASE("frozen weights keep their bits through training and a reload, with no optimizer state") {
  const std::vector<Text> batches = text_batches({6, 8}, 23, 4);
  const zp::EngineOptions options{.frozen = {"model.embed_tokens.*", "model.layers.0.*"}};
  const auto frozen = [](const std::string& name) {
    return name.starts_with("model.embed_tokens.") || name.starts_with("model.layers.0.");
  };
  Run reference;
  with_llama(Kind::split_fp32, {.options = options}, [&](const Trainee& trainee) {
    for (const Text& batch : batches) trainee.record(batch, reference);
  });
  for (const Kind kind : {Kind::split_fp32, Kind::sequenced_bf16}) {
    for (int stage = 0; stage <= 3; ++stage) {
      const Layout layout{{.dp = 2}, stage, 1, options};
      const TempFolder folder;
      State initial, saved, loaded;
      Run resumed;
      with_llama(kind, layout, [&](const Trainee& trainee) {
        initial.add(trainee.training);
        for (std::size_t step = 0; step < 3; ++step) trainee.step(batches[step]);
        trainee.save_in(folder, {3});
        saved.add(trainee.training);
      });
      with_llama(kind, reseeded(layout), [&](const Trainee& trainee) {
        trainee.load(folder.path());
        loaded.add(trainee.training);
        trainee.record(batches[3], resumed);
      });
      CHECK(loaded == saved);
      if (kind == Kind::split_fp32) check_agrees(resumed, reference);
      const zp::detail::CheckpointReader reader(*zp::find_checkpoint(folder.path()));
      for (const auto& [name, values] : loaded.weights) {
        CHECK(same_bits(values, initial.weights.at(name)) == frozen(name));
        CHECK(reader.manifest().parameters.at(name).arrays == (frozen(name) ? 1 : 3));
      }
    }
  }
}

TEST_CASE("weights load alone, under another optimizer or none, and leave the rest as it is") {
  const TempFolder folder, bare;
  with_tower({{.dp = 2}, 3}, [&](Rank& rank, TowerEngine& engine) {
    train_tower(engine, 0, 3);
    Saver(rank, folder.path()).save(engine, {3, 12});
  });
  const Named weights = tower_after({{.dp = 2}, 3}, 3).weights;
  State before, after;
  const auto other_optimizer = [&](Rank&, TowerEngine& engine) {
    train_tower(engine, 0, 1);
    before.add(training_of(engine));
    check_mentions(error_of([&] { zp::load_checkpoint(engine, folder.path()); }),
                   {"manifest.json", "2 states of AdamW", "1 of Sgd", "load the weights alone"});
    CHECK(zp::load_checkpoint(engine, folder.path(), zp::Restore::weights).samples == 12);
    after.add(training_of(engine));
  };
  with_tower({{.tp = 2}}, other_optimizer, {}, zp::Sgd{.momentum = 0.9F});
  before.weights = weights;
  CHECK(after == before);

  zp::launch<zp::Cpu>({.dp = 3}, [&](Rank& rank) {
    auto model = zp::parallelize_model<AnyLayout<>, Tower>(
        rank, Layout{.stage = 3}.engine_options(), Index{2}, Index{6}, true);
    zp::load_checkpoint(model, folder.path());
    CHECK(same_bits(all_weights(model), weights));
    Saver(rank, bare.path()).save(model, {});
  });
  with_tower({}, [&](Rank&, TowerEngine& engine) {
    check_mentions(error_of([&] { zp::load_checkpoint(engine, bare.path()); }), {"no optimizer"});
    zp::load_checkpoint(engine, bare.path(), zp::Restore::weights);
    CHECK(same_bits(all_weights(engine), weights));
  });
}

struct NamedLion : Lion {
  static constexpr const char* name = "Lion";
};
struct TwinOfLion : Lion {};

TEST_CASE("a named rule's states load into that rule, and into no other with as many") {
  const TempFolder folder;
  zp::launch<zp::Cpu>({}, [&](Rank& rank) {
    const auto tower_with = [&](const auto& optimizer) {
      return zp::parallelize<AnyLayout<>, Tower>(rank, optimizer, Layout{}.engine_options(),
                                                 Index{2}, Index{6}, true);
    };
    auto saved = tower_with(zp::CustomOptimizer<NamedLion>{});
    auto same = tower_with(zp::CustomOptimizer<NamedLion>{});
    auto other = tower_with(zp::CustomOptimizer<Lion>{});
    train_tower(saved, 0, 2);
    Saver(rank, folder.path()).save(saved, {});
    check_mentions(error_of([&] { zp::load_checkpoint(other, folder.path()); }),
                   {"1 states of Lion", "1 of CustomOptimizer"});
    zp::load_checkpoint(same, folder.path());
    train_tower(saved, 2, 3);
    train_tower(same, 2, 3);
    CHECK(same_bits(all_weights(same), all_weights(saved)));

    auto twin = tower_with(zp::CustomOptimizer<TwinOfLion>{});
    Saver(rank, folder.path()).save(other, {});
    check_mentions(error_of([&] { zp::load_checkpoint(twin, folder.path()); }),
                   {"Lion> for", "CustomOptimizer<test::resume_test::TwinOfLion>"});
    zp::load_checkpoint(other, folder.path());
  });
}

TEST_CASE("a model of one's own loads only with the settings that define it") {
  struct Own {
    Own(const zp::Scope& s, int heads, float dropout) {
      s.parameter("weight", {4}, {});
      s.compare_across_ranks("heads", heads);
      s.compare_across_ranks("dropout", dropout, zp::Setting::training);
    }
  };
  const TempFolder folder;
  const std::map<std::string, std::string> description{{"data", "caf\xE9 \xC3\xA9"}};
  zp::launch<zp::Cpu>({}, [&](Rank& rank) {
    const auto own = [&](int heads, float dropout) {
      return zp::parallelize<AnyLayout<>, Own>(rank, zp::AdamW{}, Layout{}.engine_options(), heads,
                                               dropout);
    };
    auto saved = own(2, 0.1F), wider = own(4, 0.1F), calmer = own(2, 0.0F);
    Saver(rank, folder.path(), {.description = description}).save(saved, {3});
    check_mentions(error_of([&] { zp::load_checkpoint(wider, folder.path()); }),
                   {"its heads is 2, not 4"});
    CHECK(zp::load_checkpoint(calmer, folder.path()).step == 3);
  });
  CHECK(zp::find_description(folder.path()) == description);
}

}  // namespace test::resume_test
