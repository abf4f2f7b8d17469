#include "../attention_report.hpp"
#include "../backends.hpp"
#include "machine_check.hpp"
#include "zeropar/training.hpp"

void train::check_cpu(const Job& job) {
  refuse_cudnn_on_cpu(job.flags.machine.attention);
  using Check = check::MachineCheck<zeropar::Cpu>;
  const auto versions = [](Check& check) {
#ifdef ZEROPAR_WITH_ONEDNN
    const dnnl_version_t& version = *dnnl_version();
    check.state("oneDNN", check::concat(version.major, '.', version.minor, '.', version.patch));
#else
    check.state("oneDNN", "not in this build, so products use the built-in kernel");
#endif
  };
  check::check_machine<zeropar::Cpu>(job, {versions});
}
