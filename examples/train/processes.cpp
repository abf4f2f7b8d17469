#include "processes.hpp"

#include <numeric>

#include "settings.hpp"
#include "zeropar/io/checkpoint/folder.hpp"

namespace train {

void spread_over_processes(Flags& flags) {
  const auto place = flags.launcher();
  if (!place || flags.names("--mesh dp")) return;
  zeropar::Mesh& mesh = flags.mesh;
  const Index others = Index{tp_of(flags)} * mesh.pp * mesh.cp;
  if (place->size % others != 0) return;  // The launch then names a mesh that would fit.
  mesh.dp = static_cast<int>(place->size / others);
  if (!flags.names("--mesh ep")) mesh.ep = std::gcd(mesh.ep, mesh.dp);
}

bool first_process_runs_all(const Flags& flags) {
  const auto place = flags.launcher();
  return !flags.on_cuda && place && place->by_torch && place->on_one_host && !place->serves_mpi;
}

zeropar::LaunchOptions launch_options(const Flags& flags) {
  zeropar::LaunchOptions options{
      .threads = flags.threads,
      .deadline = std::chrono::seconds(flags.deadline),
      .share_device = flags.machine.share_device,
      .rendezvous = flags.rendezvous,
      .attention = flags.machine.attention,
      .ignores_launcher = flags.ignores_launcher || first_process_runs_all(flags)};
  const auto place = flags.launcher();
  const bool needs_storage = flags.on_cuda && place && !place->on_one_host &&
                             zeropar::detail::why_no_mpi(*place) != nullptr;
  if (needs_storage && options.rendezvous.empty() && !flags.outputs.save.empty()) {
    zeropar::detail::CheckpointFolder(flags.outputs.save).create();
    options.rendezvous = flags.outputs.save + "/.meeting-" + place->job;
  }
  return options;
}

}  // namespace train
