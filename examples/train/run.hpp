#pragma once

// The description of a run: all that a checkpoint must know to continue it. It is filled from the
// defaults, then from a resumed checkpoint, then from a DeepSpeed file and the flags.

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "zeropar/comm/launch.hpp"
#include "zeropar/data/packed_samples.hpp"
#include "zeropar/data/sample_order.hpp"
#include "zeropar/engine/options.hpp"
#include "zeropar/finetuning/distillation.hpp"
#include "zeropar/finetuning/dpo.hpp"

namespace train {

using zeropar::Index;
using Texts = std::map<std::string, std::string>;

/// Whole examples in each row, or one stream that is cut at fixed lengths.
enum class Packing : std::uint8_t { documents, stream };

/// A folder or a preset.
struct ModelName {
  std::string name;
  /// Its config.json with the flags applied, so that a resume does not need the folder.
  std::string config{};
  bool has_tokenizer = false;
};

/// How often checkpoints are saved.
struct Cadence {
  Index steps = 0, epochs = 0;
  std::optional<std::chrono::milliseconds> interval;
  bool foreground = false;
};

/// Where the run's results go.
struct Outputs {
  std::string save, copy_to;
  int keep = 0;
  std::string metrics{}, tensorboard{};
  std::string export_to{};
  bool export_merged = false;
  std::optional<zeropar::DType> export_dtype{};
  std::string replaces{};  // identifies the files that --overwrite has given up
};

/// What computes.
struct Machine {
  std::string backend;
  bool share_device = false;
  bool capture = false;
  zeropar::AttentionKernels attention = zeropar::AttentionKernels::automatic;
};

/// An empty string or list means "choose for me". Each member is also listed in run.cpp.
struct Run {
  ModelName model, teacher;
  bool from_scratch = false;
  std::vector<std::string> experts;  // each value of --experts so far
  std::optional<double> dropout, attention_dropout;
  std::optional<zeropar::Token> eod;
  zeropar::DistillationOptions distill;
  std::optional<zeropar::DpoOptions> dpo;
  double label_smoothing = 0.0, z_loss = 0.0;

  std::vector<std::string> data;
  Index seq = 128;
  std::optional<Packing> packing;  // With none, the data decides.
  zeropar::LongExample long_examples = zeropar::LongExample::refuse;
  std::optional<Index> steps, epochs;
  std::uint64_t seed = 0;
  bool no_shuffle = false;
  std::optional<zeropar::LastBatch> last_batch;
  std::vector<std::string> eval_data;
  double eval_split = 0.0;
  Index eval_every = 0, eval_every_epochs = 0;
  std::optional<Index> eval_batches;

  /// The batch, optimizer, schedule, precision and ZeRO, by DeepSpeed's keys. The manual defines
  /// how a file, the flags and -o combine in terms of those.
  Texts settings;
  bool decay_follows_length = true;  // no key has fixed the length of the schedule
  bool decay_all = false;
  Index max_skipped = 10;

  zeropar::Mesh mesh;
  bool sequence_parallel = false;
  zeropar::EngineOptions layout;         // its pipeline, context, recompute and LoRA settings
  std::vector<int> split_after, exempt;  // layers
  Machine machine;

  Cadence saves;
  Outputs outputs;
  Index last_step = 0;  // at which the run is finished

  bool validates() const { return !eval_data.empty() || eval_split > 0.0; }
};

/// Each value under its member's name, such as "layout.lora.rank".
Texts to_texts(const Run& run);
/// A member that is not there keeps its default. `origin` names the texts in errors.
Run from_texts(const Texts& texts, const std::string& origin);

}  // namespace train
