#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "zeropar/comm/mesh.hpp"
#include "zeropar/core/host_tensor.hpp"
#include "zeropar/models/distillation.hpp"
#include "zeropar/train/data/sample_order.hpp"
#include "zeropar/train/options.hpp"

namespace train {

using zeropar::Index;

/// A flag that stands for a key of a DeepSpeed config.
struct KeyFlag {
  std::string flag, path, value;
};

/// What only `plan` takes.
struct PlanFlags {
  std::string hardware, calibrate, report;
  std::optional<double> memory;
  std::optional<int> ranks;
  std::optional<Index> global_batch;
  int top = 5;
  bool check = false, json = false;
};

/// The command line. An empty string or list means "choose for me".
struct Flags {
  bool has_key(std::string_view flag) const {
    return std::ranges::any_of(keys, [&](const KeyFlag& key) { return key.flag == flag; });
  }

  std::string model;
  bool from_scratch = false;
  std::vector<std::string> data;
  Index seq = 128;
  std::optional<Index> steps;
  std::optional<Index> epochs;
  std::uint64_t seed = 0;
  bool no_shuffle = false;
  std::optional<zeropar::LastBatch> last_batch;
  std::optional<zeropar::Token> eod;
  std::vector<std::string> eval_data;
  Index eval_every = 0, eval_every_epochs = 0;
  std::optional<Index> eval_batches;
  Index max_skipped = 10;
  std::string config;
  std::vector<std::string> overrides;
  bool print_config = false;
  bool check = false;
  std::vector<KeyFlag> keys;
  std::optional<zeropar::DType> precision;
  std::optional<bool> autocast;
  bool decay_all = false;
  zeropar::Mesh mesh;  // its tp is among `keys`
  bool sequence_parallel = false;
  zeropar::EngineOptions layout;         // its pipeline, context, recompute and LoRA settings
  std::vector<int> split_after, exempt;  // layers
  std::optional<zeropar::ExpertOptions> experts;
  std::string adapter, teacher;
  zeropar::DistillationOptions distill;
  std::vector<std::pair<std::string, std::string>> tensors;  // names and files
  bool export_merged = false;
  std::optional<double> dropout, attention_dropout;
  std::string backend;
  int threads = 0;
  int deadline = 600;
  bool share_device = false;
  bool capture = false;
  zeropar::AttentionKernels attention = zeropar::AttentionKernels::automatic;
  std::string rendezvous;
  std::string metrics, tensorboard, trace;
  std::string save, copy_to, resume, export_to;
  Index save_every = 0, save_every_epochs = 0;
  std::optional<std::chrono::milliseconds> save_interval, stop_after;
  int keep = 0;
  bool save_foreground = false;
  bool auto_resume = false;
  bool weights_only = false;
  bool reset_data = false;
  std::optional<zeropar::DType> export_dtype;
  std::optional<PlanFlags> plan;  // if the program is `plan`
};

enum class Program : std::uint8_t { train, plan };

/// Nothing if the command line only asked for help, which has then been printed.
std::optional<Flags> parse_flags(int argc, const char* const* argv,
                                 Program program = Program::train);

}  // namespace train
