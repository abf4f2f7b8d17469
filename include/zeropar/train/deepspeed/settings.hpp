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

/// The program's own settings. They fill the config's "auto" values as Hugging Face's Trainer does,
/// and have the same defaults.
struct Caller {
  /// If the mesh has tp=1, the config's `autotp_size` replaces that.
  Mesh mesh{};
  std::optional<Index> hidden_size{};
  /// If these are unset, they are derived from the config's other batch sizes, or default to 1.
  std::optional<Index> micro_batch{}, micro_batches{};
  /// The length of the run is the smaller of these two limits. `steps_of_data` returns the number
  /// of steps that the data gives at a global batch size, for a run that is measured in epochs.
  std::optional<Index> total_steps{};
  std::function<Index(Index global_batch)> steps_of_data{};
  Index warmup_steps = 0;
  double warmup_ratio = 0.0;  // a fraction of the run, used if `warmup_steps` is 0
  DType precision = DType::fp32;
  double clip = 1.0;

  // These also configure the AdamW that is used if the config names no optimizer.
  double lr = 5e-5;
  double beta1 = 0.9, beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.0;
  /// Chooses the parameters that get weight decay, which a config cannot express. Null means all.
  DecayFilter decay_filter = is_matrix;

  /// The engine options that a config does not cover, such as the seed and recomputation.
  EngineOptions options{};
};

/// A DeepSpeed config, resolved for one program and mesh.
struct Settings {
  Mesh mesh;
  /// Both count samples: global_batch = micro_batch * options.micro_batches * mesh.dp.
  Index micro_batch = 1, global_batch = 1;
  /// `compute` is the dtype of weights and activations, and `products` that of the operands of
  /// matrix products. They differ under `Autocast`.
  DType compute = DType::fp32, products = DType::fp32;
  AnyOptimizer optimizer;
  EngineOptions options;
  /// Pass these two on to `TrainerOptions`.
  std::optional<Index> steps_per_print;
  std::string tensorboard;
  std::vector<Warning> warnings;
  /// These settings as an equivalent config, without "auto" values or deprecated names.
  std::string json;
  /// That config's values by key, each in the form that `Config::set` takes.
  std::map<std::string, std::string> values;
};

}  // namespace zeropar::deepspeed
