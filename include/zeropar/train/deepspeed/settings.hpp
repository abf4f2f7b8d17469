#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/comm/mesh.hpp"
#include "zeropar/engine/options.hpp"
#include "zeropar/io/deepspeed/warning.hpp"
#include "zeropar/optim/optimizers.hpp"

namespace zeropar::deepspeed {

/// What the program knows. It fills "auto" as Hugging Face's trainer does, with the same defaults.
struct Caller {
  /// If tp is 1, the config's `autotp_size` takes its place.
  Mesh mesh{};
  std::optional<Index> hidden_size{};
  /// If these are not set, they follow from the config's other batch sizes, or are 1.
  std::optional<Index> micro_batch{}, micro_batches{};
  /// The run ends at the first of these two limits. The second is for a run of so many epochs.
  std::optional<Index> total_steps{};
  std::function<Index(Index global_batch)> steps_of_data{};
  Index warmup_steps = 0;
  double warmup_ratio = 0.0;  // of the run, if `warmup_steps` is 0
  DType precision = DType::fp32;
  double clip = 1.0;

  // Also of the AdamW that a config with no optimizer gets.
  double lr = 5e-5;
  double beta1 = 0.9, beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.0;
  /// A config cannot say which parameters decay. Null is all of them.
  DecayFilter decay_filter = is_matrix;

  /// For all that a config does not decide, such as the seed and recomputation.
  EngineOptions options{};
};

/// A config, resolved for one program and mesh.
struct Settings {
  Mesh mesh;
  /// In samples: global_batch = micro_batch * options.micro_batches * mesh.dp.
  Index micro_batch = 1, global_batch = 1;
  /// Of weights and activations, and of the operands of products. They differ under `Autocast`.
  DType compute = DType::fp32, products = DType::fp32;
  AnyOptimizer optimizer;
  EngineOptions options;
  /// For `TrainerOptions`.
  std::optional<Index> steps_per_print;
  std::string tensorboard;
  std::vector<Warning> warnings;
  /// The above as a config that resolves to the same, with no "auto" and no old names.
  std::string json;
  /// The same by key, each as `Config::set` takes it.
  std::map<std::string, std::string> values;
};

}  // namespace zeropar::deepspeed
