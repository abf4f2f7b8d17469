#pragma once

// Attention, by cuDNN or by the builtin kernels. Those need memory linear in the sequence. They use
// tensor cores where the dtype, the head size and the alignment allow it, and otherwise fp32.

#include <algorithm>
#include <climits>
#include <cstdint>
#include <tuple>
#include <type_traits>

#include "zeropar/backend/cuda/attention/flash_backward.hpp"
#include "zeropar/backend/cuda/attention/flash_forward.hpp"
#include "zeropar/backend/cuda/attention/general.hpp"
#include "zeropar/backend/cuda/cudnn/choice.hpp"
#include "zeropar/backend/cuda/queue.hpp"
#include "zeropar/backend/kernels.hpp"

namespace zeropar::detail::cuda {
namespace attention {

template <class T, bool Drops, class Kernel, class... Arrays>
void choose_path(Queue& queue, const Kernel& k, const Geometry& g, const Arrays*... arrays) {
  if constexpr (!std::is_same_v<T, float>) {
    const bool aligned = ((reinterpret_cast<std::uintptr_t>(arrays) % 16 == 0) && ...);
    if (aligned && g.group > 0 && g.cap > 0.0F && !Drops) {  // the head sizes of Gemma 2
      if (g.head_size == 128) return run_flash<128, false, true>(queue, k, g);
      if (g.head_size == 256) return run_flash<256, false, true>(queue, k, g);
    }
    if (aligned && g.group > 0 && g.cap == 0.0F) {
      if (g.head_size == 32) return run_flash<32, Drops>(queue, k, g);
      if (g.head_size == 40) return run_flash<40, Drops>(queue, k, g);
      if (g.head_size == 64) return run_flash<64, Drops>(queue, k, g);
      if (g.head_size == 80) return run_flash<80, Drops>(queue, k, g);
      if (g.head_size == 96) return run_flash<96, Drops>(queue, k, g);
      if (g.head_size == 128) return run_flash<128, Drops>(queue, k, g);
      if (g.head_size == 256) return run_flash<256, Drops>(queue, k, g);
    }
  }
  general::run<Drops>(queue, k, g);
}

/// Dropout has kernels of its own, so that the others keep all their registers.
template <class T, class Kernel, class... Arrays>
void dispatch(Queue& queue, const Kernel& k, const Geometry& g, const Arrays*... arrays) {
  if (k.dropout.noise.threshold == 0) return choose_path<T, false>(queue, k, g, arrays...);
  const Index end = std::max(k.dropout.first_query, k.dropout.first_key) +
                    std::max(k.shape.sequence, k.shape.keys());
  require(end <= INT_MAX, "attention: dropout over ", end, " positions exceeds the CUDA limit of ",
          INT_MAX);
  choose_path<T, true>(queue, k, g, arrays...);
}

/// The builtin kernels. Given a flag on the device, they do nothing unless it is set.
struct Builtin {
  const int* needed = nullptr;

  template <class T>
  void operator()(Queue& queue, const kernels::AttentionForward<T>& k) const {
    dispatch<T>(queue, k, Geometry(k.shape, needed), k.out, k.q, k.k, k.v);
  }
  template <class T>
  void operator()(Queue& queue, const kernels::AttentionBackward<T>& k) const {
    dispatch<T>(queue, k, Geometry(k.shape, needed), k.dq, k.dk, k.dv, k.dout, k.q, k.k, k.v,
                k.out);
  }
};

template <class T, class Kernel>
void attend(Queue& queue, const Kernel& k) {
  if (k.shape.batch == 0 || k.shape.sequence == 0) return;
  std::ignore = Geometry(k.shape);  // refuses a shape that no kernel takes
  [[maybe_unused]] const cudnn::Route& route =
      cudnn::choose<T>(queue, cudnn::request_of(k), Builtin{});
  const int* needed = nullptr;
  if constexpr (!std::is_same_v<T, float>) {
    if (route.plan != nullptr) {
      try {
        needed = cudnn::run(queue, route, k);
      } catch (const cudnn::Failure& failure) {
        fail("attention (", cudnn::request_of(k), "): ", failure.what(),
             ". To avoid cuDNN, use AttentionKernels::builtin (--attention builtin)");
      }
      if (needed == nullptr) return;
    }
  }
  Builtin{needed}(queue, k);
}

}  // namespace attention

template <class T>
void compute(Queue& queue, const kernels::AttentionForward<T>& k) {
  attention::attend<T>(queue, k);
}

template <class T>
void compute(Queue& queue, const kernels::AttentionBackward<T>& k) {
  attention::attend<T>(queue, k);
}

}  // namespace zeropar::detail::cuda
