#include "auto_mesh.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <iterator>
#include <sstream>

#include "../plan/answer.hpp"
#include "backends.hpp"
#include "job.hpp"
#include "zeropar/train/planner/hardware_file.hpp"

namespace train {
namespace {

namespace zp = zeropar;
using zp::detail::concat;
using zp::detail::require;

constexpr const char* batch_key = "train_batch_size";

/// The rates are assumed and not timed, so that the same command always takes the same layout.
zp::Hardware nearest_preset(const Survey& survey) {
  if (survey.capability > 0)
    return survey.capability >= 89 ? zp::h100_cluster() : zp::a100_cluster();
  return {.name = "a CPU",
          .is_cpu = true,
          .products16 = 90e9,
          .products32 = 90e9,
          .attention16 = 70e9,
          .attention32 = 70e9,
          .exponentials = 1e9,
          .memory_bandwidth = 15e9,
          .kernel_latency = 1e-6,
          .link_bandwidth = 5e9,
          .link_latency = 20e-6,
          .network_bandwidth = 1e9,
          .network_latency = 50e-6,
          .copy_bandwidth = 15e9,
          .host_bandwidth = 15e9};
}

/// A dry run leaves out the gaps between buffers, the libraries' own memory and validation. On the
/// CPU, a save in the background also copies the state.
double certain_room(const Survey& survey) {
  const auto memory = static_cast<double>(survey.memory);
  return survey.capability > 0 ? std::max((0.9 * memory) - 0x1p31, memory / 2) : memory / 2;
}

/// The global batch, and then the flags. They also undo what a resumed run had.
std::string words_of(const zp::LayoutChoice& choice, const std::optional<Run>& earlier) {
  const bool names_region =
      choice.recompute != zp::Region::none || (earlier && earlier->layout.recompute.region);
  const char* splitting = choice.mesh.tp > 1 ? " --sequence-parallel" : "";
  return concat(choice.mesh.dp * choice.micro_batch * choice.micro_batches, " --mesh ", choice.mesh,
                " --zero ", choice.zero_stage, " --micro-batch ", choice.micro_batch, " --accum ",
                choice.micro_batches, splitting,
                names_region ? concat(" --recompute ", choice.recompute) : "",
                choice.mesh.pp > 1 ? concat(" --schedule ", choice.schedule) : "");
}

/// Whether nothing in the command could ask for another layout than the resumed run's.
bool keeps_layout(const Resumption& command, int ranks) {
  const auto is_named = [&](const char* flag) { return command.flags.names(flag); };
  return command.earlier && command.earlier->mesh.size() == ranks &&
         std::ranges::none_of(std::array{"--zero", "--micro-batch", "--accum", "--recompute",
                                         "--schedule", "--memory", "--hardware", "--config", "-o",
                                         "--seq", "--precision", "--offload"},
                              is_named);
}

Flags question_for_plan(const Resumption& command, int ranks) {
  Flags flags = command.flags;
  flags.mesh = {};
  flags.threads = 0;
  flags.machine.backend = flags.on_cuda ? "cuda" : "cpu";
  flags.plan->ranks = ranks;
  flags.plan->top = 1;
  if (!flags.packing && !flags.data.empty() && !flags.dpo)
    flags.packing = packing_for(zp::TokenFiles(flags.data, Design(flags).model.vocabulary));
  auto& region = flags.layout.recompute.region;
  region =
      flags.names("--recompute") ? region.value_or(zp::Region::none) : std::optional<zp::Region>();
  if (!flags.names("--schedule")) flags.layout.pipeline.schedule.reset();
  if (command.earlier) {
    if (!flags.names("--accum"))
      flags.plan->global_batch = std::stoll(command.earlier->settings.at(batch_key));
    for (const char* key :
         {batch_key, "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"})
      flags.settings.erase(key);
  }
  return flags;
}

zp::LayoutChoice search_for(const Flags& flags, const Survey& survey) {
  const PlanFlags& own = *flags.plan;
  zp::Hardware hardware =
      own.hardware.empty() ? nearest_preset(survey) : zp::read_hardware(own.hardware);
  hardware.memory = certain_room(survey);
  hardware.ranks_per_host = static_cast<int>(survey.ranks_per_host);
  const plan::Question question(flags, hardware);
  const plan::Answer answer = plan::answer(question);
  if (!answer.shortfall.empty()) {
    require(!own.memory && answer.run.fullest().peak.total <= survey.memory,
            "--mesh auto: ", answer.shortfall);
    std::fputs(
        "train: warning: no layout leaves a safe margin of memory, so this is the smallest\n",
        stderr);
  }
  return answer.choice;
}

}  // namespace

ChosenLayout choose_layout(const Resumption& command) {
  const Flags& flags = command.flags;
  for (const char* flag : {"--generate", "--sequence-parallel", "--axis-order", "--split-after"})
    require(!flags.names(flag), "--mesh auto excludes ", flag, " (see --help)");
  const auto place = flags.launcher();
  const int usual = place ? place->size : flags.on_cuda ? std::max(count_gpus(), 1) : 1;
  const int ranks = flags.plan->ranks.value_or(usual);
  require(!place || ranks == place->size, "--ranks is ", ranks, ", but ", usual,
          " processes were started");

  const Decision search = [&](const Survey& survey) {
    return words_of(search_for(question_for_plan(command, ranks), survey), command.earlier);
  };
  const auto decide = flags.on_cuda ? decide_on_cuda : decide_on_cpu;
  std::istringstream words(
      keeps_layout(command, ranks)
          ? concat(command.earlier->settings.at(batch_key), " --mesh ", command.earlier->mesh)
          : decide(ranks, launch_options(flags), search));
  ChosenLayout chosen{};
  words >> chosen.global_batch;
  chosen.flags.assign(std::istream_iterator<std::string>(words), {});
  return chosen;
}

}  // namespace train
