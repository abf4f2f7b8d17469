#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include "zeropar/backend/cuda/cudnn/rules.hpp"
#include "zeropar/backend/cuda/working_memory.hpp"

namespace zeropar::detail::cudnn {

/// How a request is served. With no plan, the builtin kernels serve it.
struct Route {
  Plan* plan = nullptr;
  Problem problem{};
};

/// The outcome of comparing a kind of problem with the builtin kernels.
struct Verdict {
  std::array<std::string, 2> obstacles{};  // of each pass; empty if cuDNN may serve it
  bool disagreement = false;

  std::string& obstacle(Pass pass) { return obstacles[static_cast<std::size_t>(pass)]; }
};

/// What one stream keeps of cuDNN. No plan is built twice or dropped, since a captured step may
/// launch its kernels.
class Session {
 public:
  Session(cuda::Device& device, cudaStream_t stream)
      : device_(device),
        stream_(stream),
        workspace_(device,
                   "use a smaller micro-batch, or the builtin attention kernels, which "
                   "need no such workspace (--attention builtin)"),
        documents_(device),
        trials_(device) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    if (!device_.stuck()) return;
    for (auto& [problem, plan] : plans_) std::ignore = plan.release();
    std::ignore = handle_.release();
  }

  /// Throws a `Failure` with the reason if the rules keep the request from cuDNN.
  Problem problem_of(const Request& request) {
    const Installation found = installation();
    if (found.version == 0) throw Failure(found.why_none);
    platform_ = {found.version, device_.capability(), device_.memory()};
    if (const std::string why = obstacle(request, platform_); !why.empty()) throw Failure(why);
    if (device_.options().attention == AttentionKernels::automatic) {
      if (const std::string why = reluctance(request); !why.empty()) throw Failure(why);
    }
    return problem_for(request, platform_);
  }

  /// Throws a `Failure` if cuDNN has no plan for the problem within the limit on the workspace.
  Route route_to(const Problem& problem) {
    if (!handle_) handle_ = zeropar_cudnn_library()->open(stream_, platform_.capability);
    std::unique_ptr<Plan>& plan = plans_[problem];
    if (!plan) plan = handle_->plan(problem);
    if (plan->workspace_bytes() > platform_.workspace_limit()) {
      throw Failure(concat("cuDNN needs ", plan->workspace_bytes() >> 20,
                           " MiB of workspace, but the limit is ",
                           platform_.workspace_limit() >> 20, " MiB",
                           problem.packed() && platform_.version < 92500
                               ? "; cuDNN 9.25 needs far less for packed documents"
                               : ""));
    }
    return {plan.get(), problem};
  }

  /// A large workspace that is outgrown goes straight to the limit, because the old one is kept.
  void* workspace(const Plan& plan) {
    const Index limit = platform_.workspace_limit();
    const bool jumps =
        plan.workspace_bytes() > workspace_.bytes() && workspace_.bytes() > limit / 8;
    return workspace_.at_least(jumps ? limit : plan.workspace_bytes(), limit);
  }
  cuda::WorkingMemory& memory_for_documents() { return documents_; }
  cuda::WorkingMemory& memory_for_trials() { return trials_; }

  std::map<Request, Route> routes;
  /// The flag says whether a call takes only some of the heads, which gives cuDNN other strides.
  std::map<std::pair<Kind, bool>, Verdict> verdicts;

 private:
  cuda::Device& device_;
  cudaStream_t stream_;
  Platform platform_{};
  std::unique_ptr<Handle> handle_;
  std::map<Problem, std::unique_ptr<Plan>> plans_;
  // Freeing these waits for the stream's work, so they must be destroyed before the plans.
  cuda::WorkingMemory workspace_, documents_, trials_;
};

}  // namespace zeropar::detail::cudnn
