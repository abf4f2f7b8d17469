#pragma once

// Chooses between cuDNN and the builtin kernels, once for each request, and notes the choice.

#include <string>
#include <type_traits>
#include <utility>

#include "zeropar/backend/cuda/cudnn/trial.hpp"

namespace zeropar::detail::cudnn {

/// Throws a `Failure` with the reason if cuDNN is not to serve the request.
template <Real T, class Builtin>
Route tried_route(cuda::Queue& queue, const Request& request, const Builtin& builtin,
                  bool& disagreement) {
  if (queue.device().options().attention == AttentionKernels::builtin)
    throw Failure("the builtin kernels were asked for");
  Session& session = queue.cudnn();
  const Problem problem = session.problem_of(request);
  require(!queue.capturing(), "a captured step cannot prepare cuDNN for new attention (", request,
          "); it must take the same path as its warm-up steps");
  const Route route = session.route_to(problem);
  const bool by_heads = problem.heads != request.kind.heads;
  const std::pair tried{request.kind, by_heads};
  if constexpr (!std::is_same_v<T, float>) {
    if (!session.verdicts.contains(tried))
      session.verdicts[tried] = Trial<T, Builtin>(queue, request.kind, by_heads, builtin).verdict();
  }
  Verdict& verdict = session.verdicts.at(tried);
  disagreement = verdict.disagreement;
  if (const std::string& why = verdict.obstacle(request.pass); !why.empty()) throw Failure(why);
  return route;
}

/// Under `AttentionKernels::cudnn`, throws unless the route is cuDNN's.
template <Real T, class Builtin>
const Route& choose(cuda::Queue& queue, const Request& request, const Builtin& builtin) {
  auto& routes = queue.cudnn().routes;
  if (const auto known = routes.find(request); known != routes.end()) return known->second;
  Route route;
  cuda::AttentionPath path{to_string(request), request.pass == Pass::backward};
  try {
    route = tried_route<T>(queue, request, builtin, path.disagreement);
    path.on_cudnn = true;
  } catch (const Failure& failure) {
    path.why_not = failure.what();
  }
  queue.device().note(path);
  require(path.on_cudnn || queue.device().options().attention != AttentionKernels::cudnn,
          "attention (", path.kind, ") was to run on cuDNN, but ", path.why_not,
          ". To allow the builtin kernels, use AttentionKernels::automatic (--attention auto)");
  return routes[request] = route;
}

}  // namespace zeropar::detail::cudnn
