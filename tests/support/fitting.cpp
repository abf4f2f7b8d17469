#include "support/fitting.hpp"

namespace test {

std::vector<Regression> regression_samples(unsigned count, unsigned seed) {
  std::vector<Regression> samples = regression_batches({2, 4}, {2, 4}, seed + count);
  samples.erase(samples.begin(), samples.begin() + seed);
  return samples;
}

Fitted fit(const Fitting& fitting) {
  const auto loss = [](auto& tower, auto& micro) {
    return regression_loss(tower, micro).with("a \"mean\"", zp::mean_loss(micro.x));
  };
  Fitted first;
  const auto body = [&](zp::Rank<zp::Cpu>& rank, TowerEngine& engine) {
    Fitted mine;
    zp::TrainerOptions options = fitting.options;
    if (options.progress == stdout) options.progress = nullptr;
    if (fitting.adjust) fitting.adjust(options, engine);
    options.on_step = [&, more = options.on_step](const auto& at, const zp::StepReport& report) {
      mine.losses.push_back(report.loss());
      mine.rates.push_back(report.lr());
      if (more) more(at, report);
    };
    const zp::Trainer trainer(options);
    zp::DataLoader data(rank, fitting.data, fitting.loading);
    if (fitting.held_out.empty()) {
      mine.result = trainer.fit(engine, data, loss);
    } else {
      zp::DataLoader held_out(rank, fitting.held_out,
                              {.global_batch = fitting.loading.global_batch});
      mine.result = trainer.fit(engine, data, held_out, loss);
    }
    mine.weights = all_weights(engine);
    if (rank.index() == 0) first = mine;
  };
  with_engine<Tower>(fitting.layout, {.lr = 0.01F}, body, Index{2}, Index{4}, true);
  return first;
}

}  // namespace test
