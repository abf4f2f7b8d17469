#pragma once

// Tells the user whose attention kernels run.

#include <cstdio>
#include <stdexcept>
#include <string>

#include "console.hpp"
#include "zeropar/training.hpp"

namespace train {

inline void refuse_cudnn_on_cpu(zeropar::AttentionKernels wanted) {
  if (wanted == zeropar::AttentionKernels::cudnn)
    throw std::runtime_error("--attention cudnn needs --backend cuda, but this run is on the CPU");
}

inline void report_attention(zeropar::Rank<zeropar::Cpu>& /*rank*/,
                             zeropar::AttentionKernels wanted) {
  refuse_cudnn_on_cpu(wanted);
}

#ifdef __CUDACC__

/// One line for all the paths so far.
inline std::string attention_summary(const zeropar::Cuda::Device& device) {
  const zeropar::detail::cuda::AttentionPath* builtin = nullptr;
  bool any_cudnn = false;
  for (const auto& path : device.attention_paths()) {
    any_cudnn = any_cudnn || path.on_cudnn;
    if (!path.on_cudnn && builtin == nullptr) builtin = &path;
  }
  const std::string cudnn = any_cudnn ? zeropar::detail::cudnn::installation().describe() : "";
  if (builtin == nullptr) return "attention: " + cudnn + "\n";
  const std::string kernels = any_cudnn
                                  ? cudnn + ", but the builtin kernels for (" + builtin->kind + ")"
                                  : "the builtin kernels";
  return "attention: " + kernels + ", because " + builtin->why_not + "\n";
}

/// The first rank prints the summary once it knows both passes. Any rank warns of a disagreement,
/// unless that is an error anyway.
inline void report_attention(zeropar::Rank<zeropar::Cuda>& rank, zeropar::AttentionKernels wanted) {
  rank.device().on_attention_path = [&rank, wanted, summarised = rank.index() != 0,
                                     warned = std::string()](const auto& path) mutable {
    if (wanted == zeropar::AttentionKernels::cudnn && !path.on_cudnn) return;
    if (path.disagreement && path.why_not != warned) {
      warned = path.why_not;
      std::fprintf(stderr, "train: warning: rank %d: %s; it uses the builtin kernels instead\n",
                   rank.index(), warned.c_str());
    }
    if (!path.backward || summarised) return;
    summarised = true;
    print(attention_summary(rank.device()));
  };
}

#endif

}  // namespace train
