#include "auto_mesh.hpp"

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
constexpr const char* micro_batch_key = "train_micro_batch_size_per_gpu";
constexpr const char* accum_key = "gradient_accumulation_steps";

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

/// The global batch, and then the flags.
std::string words_of(const zp::LayoutChoice& choice, bool splits_sequence) {
  return concat(
      choice.mesh.dp * choice.micro_batch * choice.micro_batches, " --mesh ", choice.mesh,
      " --zero ", choice.zero_stage, " --micro-batch ", choice.micro_batch, " --accum ",
      choice.micro_batches, splits_sequence ? " --sequence-parallel" : "",
      choice.recompute != zp::Region::none ? concat(" --recompute ", choice.recompute) : "",
      choice.mesh.pp > 1 ? concat(" --schedule ", choice.schedule) : "");
}

std::string words_of(const Run& earlier) {
  const auto number = [&](const char* key) { return std::stoi(earlier.settings.at(key)); };
  const zp::EngineOptions& layout = earlier.layout;
  return words_of({earlier.mesh, number("zero_optimization.stage"), number(micro_batch_key),
                   number(accum_key), layout.recompute.region.value_or(zp::Region::none),
                   layout.pipeline.schedule.value_or(zp::ScheduleKind::one_f_one_b)},
                  earlier.sequence_parallel);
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
  if (command.earlier) {
    flags.plan->global_batch = std::stoll(command.earlier->settings.at(batch_key));
    for (const char* key : {batch_key, micro_batch_key, accum_key}) flags.settings.erase(key);
    std::erase_if(flags.keys, [](const KeyFlag& key) {
      return key.path == micro_batch_key || key.path == accum_key;
    });
  }
  return flags;
}

std::string search_for(const Flags& flags, const Survey& survey) {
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
  return words_of(answer.choice, question.splits_sequence(answer.choice));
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
    return search_for(question_for_plan(command, ranks), survey);
  };
  const auto decide = flags.on_cuda ? decide_on_cuda : decide_on_cpu;
  const bool keeps_layout = command.earlier && command.earlier->mesh.size() == ranks;
  std::istringstream words(keeps_layout ? words_of(*command.earlier)
                                        : decide(ranks, launch_options(flags), search));
  ChosenLayout chosen{};
  words >> chosen.global_batch;
  chosen.flags.assign(std::istream_iterator<std::string>(words), {});
  return chosen;
}

}  // namespace train
