#pragma once

// All that is compiled for each back end, policy and plan: keep it thin.

#include <atomic>
#include <optional>

#include "attention_report.hpp"
#include "generation.hpp"
#include "trainee.hpp"
#include "weights.hpp"

namespace train {

/// sysexits' EX_TEMPFAIL: the run was stopped on request, and can be resumed.
inline constexpr int unfinished_status = 75;

/// One rank's whole run. It returns the program's status.
template <class Policy, class Model, zp::Backend B>
int train_rank(const Job& job, zp::Rank<B>& rank) {
  auto engine =
      zp::parallelize<Policy, Model>(rank, job.settings.optimizer, job.settings.options, job);
  load_weights<B>(job, engine);
  if (rank.index() == 0)
    job.print_summary(engine.parameters(), rank.device().describe(), rank.memory().live().total);

  zp::TrainerOptions options = job.training;
  options.on_start = [&] {
    engine.finish_loading();
    check_outputs<B>(job, engine);
    use_named_seed<B>(job, engine);
  };
  if (job.exports()) options.on_finish = [&] { export_weights<B>(job, engine); };
  const zp::Trainer trainer(options);
  zp::DataLoader data(rank, job.data, job.loading);
  std::optional<zp::Trace<B>> trace;
  if (!job.flags.trace.empty()) trace.emplace(rank, job.flags.trace);
  zp::TrainingResult result;
  if (job.held_out) {
    zp::DataLoader held_out(rank, *job.held_out, {.global_batch = job.loading.global_batch});
    result = trainer.fit(engine, data, held_out, NextTokenLoss{});
  } else {
    result = trainer.fit(engine, data, NextTokenLoss{});
  }
  if (trace) trace->write();
  if (!result.stopped) return 0;
  return result.signal != 0 ? 128 + result.signal : unfinished_status;
}

template <zp::Backend B>
int train_on(const Job& job) {
  int (*run)(const Job&, zp::Rank<B>&) = nullptr;
  select_types(job.settings, job.flags.sequence_parallel, [&]<class Policy, class Model>() {
    run =
        job.flags.generation ? &generate_on_rank<Policy, Model, B> : &train_rank<Policy, Model, B>;
  });
  std::atomic<int> status = 0;  // all ranks give the same
  zp::launch<B>(job.settings.mesh, launch_options(job.flags), [&](zp::Rank<B>& rank) {
    if (!job.flags.generation) report_attention(rank, job.flags.machine.attention);
    status = run(job, rank);
  });
  return status;
}

}  // namespace train
