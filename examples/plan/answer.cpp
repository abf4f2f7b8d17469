#include "answer.hpp"

#include "figures.hpp"

namespace plan {
namespace {

using zp::detail::concat;

zp::DryRun run_dry(const Question& question, const zp::LayoutChoice& choice, bool all_ranks) {
  using Ranks = zp::DryRunOptions::Ranks;
  zp::DryRunOptions options{all_ranks ? Ranks::all : Ranks::stages, question.on_cpu};
  options.memory = question.memory().value_or(options.memory);
  return zp::dry_run(choice.mesh, options,
                     [&](zp::Rank<zp::Meta>& rank) { take_steps(question, choice, rank); });
}

zp::SearchResult search(const Question& question) {
  const train::Flags& flags = question.flags;
  const zp::deepspeed::Settings& settings = question.settings;
  const Index experts =
      std::visit([](const auto& c) { return c.experts.count; }, question.model.config);
  zp::SearchOptions options{
      .ranks = *flags.plan->ranks,
      .global_batch = flags.plan->global_batch.value_or(settings.global_batch),
      .hardware = *question.hardware,
      .top = flags.plan->top,
      .experts = std::max<Index>(1, experts),
      .recompute = flags.layout.recompute.region,
      .schedule = flags.layout.pipeline.schedule};
  const auto is_given = [&](const char* flag, const char* key) {
    return flags.has_key(flag) || std::ranges::any_of(flags.overrides, [&](const std::string& o) {
             return o.starts_with(key);
           });
  };
  if (is_given("--zero", "zero_optimization.stage"))
    options.zero_stage = settings.options.zero_stage;
  if (is_given("--micro-batch", "train_micro_batch_size_per_gpu"))
    options.micro_batch = settings.micro_batch;
  return zp::search_layouts(options, [&](zp::Rank<zp::Meta>& rank, const zp::LayoutChoice& choice) {
    take_steps(question, choice, rank);
  });
}

/// Tries changes one at a time, and names those that lower the peak.
std::string remedies(const Question& question, const zp::LayoutChoice& choice, Index peak) {
  std::string text;
  const auto attempt = [&](const std::string& name, const auto& change) {
    Question other = question;
    zp::LayoutChoice changed = choice;
    change(other, changed);
    try {
      const Index needed = run_dry(other, changed, false).fullest().peak.total;
      if (needed >= peak - (peak / 100)) return;
      text += concat(text.empty() ? "" : ", ", name, " would need ", bytes(needed),
                     static_cast<double>(needed) <= *question.memory() ? " (fits)" : "");
    } catch (const zp::Error&) {  // NOLINT(bugprone-empty-catch): what is refused is no remedy
    }
  };
  attempt("--zero 3", [](Question&, zp::LayoutChoice& c) { c.zero_stage = 3; });
  attempt("--recompute full",
          [](Question&, zp::LayoutChoice& c) { c.recompute = zp::Region::full; });
  attempt("--micro-batch 1", [](Question&, zp::LayoutChoice& c) {
    c.micro_batches = static_cast<int>(
        std::min<Index>(1 << 16, c.micro_batches * std::exchange(c.micro_batch, 1)));
  });
  attempt("--zero 3 --offload optimizer,param", [](Question& q, zp::LayoutChoice& c) {
    c.zero_stage = 3;
    q.settings.options.zero.offload_optimizer = q.settings.options.zero.offload_parameters = true;
  });
  attempt("twice the ranks and batch", [](Question&, zp::LayoutChoice& c) { c.mesh.dp *= 2; });
  attempt("half of --seq", [](Question& q, zp::LayoutChoice&) { q.flags.seq -= q.flags.seq / 2; });
  return text.empty() ? "only a smaller model would help" : text;
}

}  // namespace

Answer answer(const Question& question) {
  const zp::deepspeed::Settings& settings = question.settings;
  const zp::EngineOptions& options = settings.options;
  Answer result;
  if (question.flags.plan->ranks) {
    const zp::SearchResult& found = result.search.emplace(search(question));
    result.choice = found.nearest ? found.nearest->choice : found.fitting.front().choice;
  } else {
    result.choice = {settings.mesh,
                     *options.zero_stage,
                     settings.micro_batch,
                     *options.micro_batches,
                     options.recompute.region.value_or(zp::Region::none),
                     options.pipeline.schedule.value_or(zp::ScheduleKind::one_f_one_b)};
  }
  result.run = run_dry(question, result.choice, question.flags.plan->check);
  if (question.hardware) result.estimate = zp::estimate(result.run, *question.hardware);

  const Index peak = result.run.fullest().peak.total;
  if (const std::optional<double> memory = question.memory();
      memory && static_cast<double>(peak) > *memory) {
    const auto room = static_cast<Index>(*memory);
    result.shortfall =
        concat(result.search
                   ? "nothing fits: the nearest layout, " + question.flags_of(result.choice) + ","
                   : "it",
               " needs ", bytes(peak), ", which is ", bytes(peak - room), " more than the ",
               bytes(room), " of a rank; ", remedies(question, result.choice, peak));
  }
  return result;
}

}  // namespace plan
