#include "support/gpts.hpp"

namespace test {
namespace {

template <class Model, class Precision, class... Arguments>
Run run_model(const Layout& layout, const GptJob& job, const Arguments&... arguments) {
  const auto body = [&](auto& rank, auto& engine) {
    if (job.before) job.before(engine);
    Run run = train(rank, engine, job.batches, [&](auto& model, auto& micro) {
      if constexpr (requires { model.head; }) {
        if (job.dpo) return zp::dpo_loss(model, micro.x, micro.y, micro.x, *job.dpo);
      }
      return model.loss(micro.x, micro.y);
    });
    if (job.after) job.after(engine);
    if (job.logits == nullptr) return run;
    const Floats logits =
        engine.predict(job.batches[0], [](auto& model, auto& all) { return model(all.x); });
    if (rank.index() == 0) *job.logits = logits;
    return run;
  };
  return run_on<Model, Precision>(layout, job.optimizer, body, arguments...);
}

template <class Plan, class Precision = zp::Fp32>
Run run_plan(const Layout& layout, const GptJob& job) {
  using Gpt = zp::Gpt<Plan>;
  if (!job.teacher) return run_model<Gpt, Precision>(layout, job, job.config);
  return run_model<zp::Distillation<Gpt, Gpt>, Precision>(layout, job, job.distill, job.config,
                                                          *job.teacher);
}

}  // namespace

Run run_gpt(Layout layout, const GptJob& job) {
  layout.options.lora = job.lora;
  layout.options.keeps_reference = job.dpo.has_value();
  if (job.bf16) return run_plan<zp::GptSequenceParallel, zp::Bf16>(layout, job);
  if (job.plan == GptPlan::replicated_embedding)
    return run_model<zp::PanGu<zp::GptReplicatedEmbedding>, zp::Fp32>(layout, job, job.config);
  return job.plan == GptPlan::sequence ? run_plan<zp::GptSequenceParallel>(layout, job)
                                       : run_plan<zp::GptTensorParallel>(layout, job);
}

void randomize_adapters(Sharded& model) {
  for (const zp::ParameterRecord& record : model.parameters()) {
    if (record.in_adapter && record.trainable)
      model.assign(record.name,
                   random_floats(record.shape, static_cast<unsigned>(record.index), 0.1F));
  }
}

void leave_reference(Sharded& model) {
  randomize_adapters(model);
  zp::take_reference(model);
  for (const zp::ParameterRecord& record : model.parameters()) {
    if (!record.trainable) continue;
    Floats moved = random_floats(record.shape, 1000 + static_cast<unsigned>(record.index), 0.05F);
    const Floats start = model.weights(record.name);
    for (Index i = 0; i < moved.size(); ++i) moved[i] += start[i];
    model.assign(record.name, moved);
  }
}

std::vector<Text> as_pairs(std::vector<Text> batches) {
  const std::vector<std::vector<Index>> ends{{2, 7}, {1, 2, 4, 7}, {3, 5}, {}, {0, 3, 5, 6}};
  for (Text& batch : batches) {
    const Index length = batch.x.shape()[1];
    for (Index i = 0; i < batch.x.size(); ++i) {
      const std::vector<Index>& own = ends[zp::detail::to_size(i / length) % ends.size()];
      batch.x[i] = std::ranges::count(own, i % length) > 0 ? 1 : std::max(batch.x[i], 2);
      if (own.empty() || i % length > own.back()) batch.y[i] = zp::ignored_label;
    }
  }
  return batches;
}

std::string gpt_fixture(const std::string& name) { return ZEROPAR_FIXTURES "/gpt/" + name; }

GptReference::GptReference(const std::string& name) {
  const zp::Safetensors file(gpt_fixture(name + ".safetensors"));
  for (const std::string& key : file.names()) {
    Floats& values = all[key] = Floats(file.shape(key));
    file.read(key, 0, values.size(), values.data());
  }
}

Tokens GptReference::ids(const std::string& name) const {
  Tokens ids(all.at(name).shape());
  for (Index i = 0; i < ids.size(); ++i) ids[i] = static_cast<zp::Token>(all.at(name)[i]);
  return ids;
}

Named GptReference::under(const std::string& prefix) const {
  Named some;
  for (const auto& [name, values] : all) {
    if (name.starts_with(prefix)) some[name.substr(prefix.size())] = values;
  }
  return some;
}

void GptReference::assign_starts(Sharded& model) const {
  for (const auto& [name, values] : under("start.")) model.assign(name, values);
}

void GptReference::check(const Run& run) const {
  CHECK(run.losses.at(0) == doctest::Approx(all.at("loss")[0]).epsilon(1e-5));
  CHECK(run.norms.at(0) == doctest::Approx(total_norm(under("gradient."))).epsilon(1e-4));
  check_gradients(run.gradients, under("gradient."));
}

GptJob fixture_job(const std::string& folder) {
  const GptReference batch("batch");
  const zp::GptConfig config = zp::read_gpt_config(gpt_fixture(folder));
  return {.config = config,
          .batches = {{batch.ids("tokens"), batch.ids("labels"), batch.all.at("tokens")}},
          .before = [=](Sharded& model) { zp::load_model(model, config, gpt_fixture(folder)); }};
}

std::vector<Layout> fixture_layouts(int ep) {
  const zp::EngineOptions piped{.pipeline = {zp::ScheduleKind::zero_bubble},
                                .recompute = {zp::Region::full}};
  return {{}, {{.tp = 4}, 0, 2}, {{2, 2, 2, 2, ep}, 3, 2, piped}};
}

}  // namespace test
