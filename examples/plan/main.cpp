#include <exception>
#include <filesystem>

#include "../train/console.hpp"
#include "answer.hpp"
#include "calibration.hpp"
#include "zeropar/io/output_file.hpp"
#include "zeropar/planner.hpp"

namespace {

namespace zp = zeropar;
using zp::detail::require;

void calibrate(const train::Flags& flags) {
  int ranks = flags.mesh.size();
  for (const train::KeyFlag& key : flags.keys)
    ranks *= key.flag == "--mesh" ? std::stoi(key.value) : 1;  // its tp
  const bool cuda =
      flags.machine.backend.empty() ? plan::has_gpu() : flags.machine.backend == "cuda";
  const auto hardware =
      cuda ? plan::calibrate_on_cuda(flags, ranks) : plan::calibrate_on<zp::Cpu>(flags, ranks);
  if (!hardware) return;
  train::print(to_json(*hardware));
  zp::detail::replace_file(flags.plan->calibrate, to_json(*hardware));
}

void refuse_to_overwrite_inputs(const train::Flags& flags) {
  for (const std::string& input :
       {flags.config, flags.plan->hardware, flags.model.name + "/config.json",
        flags.teacher.name + "/config.json"}) {
    for (const std::string& output : {flags.plan->report, flags.plan->calibrate}) {
      std::error_code absent;
      require(!std::filesystem::equivalent(input, output, absent),
              "that would overwrite the input ", input);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const auto flags = train::parse_flags(argc, argv, train::Program::plan);
    if (!flags) return 0;
    const train::PlanFlags& own = *flags->plan;
    refuse_to_overwrite_inputs(*flags);
    if (!own.calibrate.empty()) return calibrate(*flags), 0;

    const plan::Question question(*flags);
    require(own.report.empty() || question.hardware,
            "--report needs --hardware; --calibrate writes one for the CPU");
    const plan::Answer answer = plan::answer(question);
    train::print(own.json ? as_json(question, answer) : as_text(question, answer));
    if (!own.report.empty()) zp::detail::replace_file(own.report, as_page(question, answer));
    require(!answer.search || answer.shortfall.empty(), answer.shortfall);
    return 0;
  } catch (const std::exception& error) {
    return train::report_error("plan", error);
  }
}
