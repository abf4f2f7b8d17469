#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "run.hpp"
#include "zeropar/models/sampling.hpp"

namespace train {

/// As --offload and DeepSpeed's blocks name them.
inline constexpr std::array offloadable{"optimizer", "param", "gradient"};

/// A flag that stands for a key of a DeepSpeed config.
struct KeyFlag {
  std::string flag, path, value;
};

/// What `plan` takes, and of which `--mesh auto` takes the ranks, the hardware and the memory.
struct PlanFlags {
  std::string hardware, calibrate, report;
  std::optional<double> memory;
  std::optional<int> ranks;
  std::optional<Index> global_batch;
  int top = 5;
  bool check = false, json = false;
};

/// A run's description with the command line laid over it, and what holds for this one command.
struct Flags : Run {
  bool has_key(std::string_view flag) const {
    return std::ranges::any_of(keys, [&](const KeyFlag& key) { return key.flag == flag; });
  }
  bool names(const char* flag) const { return named.contains(flag); }
  /// Nothing if this process is on its own.
  std::optional<zeropar::detail::ProcessPlace> launcher() const {
    return ignores_launcher ? std::nullopt : zeropar::detail::process_place();
  }
  bool is_first_process() const {
    const auto place = launcher();
    return !place || place->process == 0;
  }

  /// The flags that were given. A key of --lora, --experts or --mesh stands as in "--lora alpha".
  std::set<std::string> named;
  std::string config;
  std::vector<KeyFlag> keys;  // The tp of a --mesh is among them, and not in `mesh`.
  std::vector<std::string> overrides;
  std::optional<zeropar::DType> precision;
  bool fp8 = false;  // The precision is then bf16.
  std::optional<bool> autocast;
  std::string offload_path;
  bool print_config = false;
  bool check = false;
  std::optional<zeropar::GenerationOptions> generation;

  std::string adapter;
  std::vector<std::pair<std::string, std::string>> tensors;  // names and files
  std::string resume;
  bool auto_resume = false;
  bool weights_only = false;
  bool reset_data = false;
  std::optional<Index> start_sample;
  std::optional<std::chrono::milliseconds> stop_after;
  bool overwrite = false;
  std::string trace;

  int threads = 0;
  int deadline = 600;
  std::string rendezvous;
  bool ignores_launcher = false;
  bool on_cuda = false;           // The program decides this, since it depends on the machine.
  std::optional<PlanFlags> plan;  // if the program is `plan`, or under --mesh auto
};

enum class Program : std::uint8_t { train, plan };

/// Lays the command line over `earlier`. Nothing if it only asked for help, which has then been
/// printed.
std::optional<Flags> parse_flags(int argc, const char* const* argv,
                                 Program program = Program::train, const Run& earlier = {});

}  // namespace train
