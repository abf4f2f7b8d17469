#pragma once

// All that the back end asks of cuDNN. cmake/cudnn/attention.cpp implements it in a unit of its
// own, so that no other unit sees cuDNN's headers.

#include <cuda_runtime_api.h>

#include <compare>
#include <cstdint>
#include <memory>
#include <string>

#include "zeropar/core/shape.hpp"

namespace zeropar::detail::cudnn {

/// What everything behind this interface throws. The message is the cause alone.
class Failure : public Error {
 public:
  using Error::Error;
};

enum class Pass : std::uint8_t { forward, backward };

/// Every array, and the workspace, starts at a multiple of this many bytes.
inline constexpr Index alignment = 16;

/// One call of attention. Its backward pass must give the same bits every time.
///
/// A dense problem has `batch` sequences of `sequence` tokens, and a log-sum-exp of
/// [batch, heads, sequence]. A packed one has `batch` slots for sequences of at most `sequence`
/// tokens, which lie one after another, and a log-sum-exp of [tokens, heads].
struct Problem {
  Pass pass;
  DType dtype;
  Index batch, sequence, heads, kv_heads, head_size;
  Index query_stride, key_stride;  // in elements, from one token to the next
  bool causal;
  Index packed_tokens;  // at least the sum of the lengths; 0 in a dense problem

  bool packed() const { return packed_tokens > 0; }
  auto operator<=>(const Problem&) const = default;
};

/// Where the sequences of a packed problem lie. An empty slot has length 0. Offsets count
/// elements, and each array of them ends with one more entry, for the end of the last sequence.
struct Slots {
  std::int32_t* lengths;
  std::int64_t* query_offsets;
  std::int64_t* key_offsets;
  std::int64_t* log_sum_exp_offsets;
};

/// Device addresses. Forward writes `out` and `log_sum_exp`, and backward the three gradients.
struct Arguments {
  const void *q, *k, *v, *out, *log_sum_exp;
  const void *dout = nullptr, *dq = nullptr, *dk = nullptr, *dv = nullptr;
  float scale = 1.0F;
  Slots slots{};
  void* workspace = nullptr;
};

/// The compiled kernels of one problem. It must outlive their work and any graph that captured
/// them, and its handle must outlive it.
class Plan {
 public:
  virtual ~Plan() = default;
  virtual Index workspace_bytes() const = 0;
  /// Only enqueues work, so it may be captured.
  virtual void run(const Arguments& arguments) = 0;
};

/// cuDNN on one stream, for one thread at a time.
class Handle {
 public:
  virtual ~Handle() = default;
  /// Compiles kernels, which takes about a second, and must not happen during a capture.
  virtual std::unique_ptr<Plan> plan(const Problem& problem) = 0;
};

class Library {
 public:
  virtual ~Library() = default;
  /// 91801 is 9.18.1. It needs no driver.
  virtual int version() = 0;
  /// `stream` belongs to the current device, whose `capability` is 90 for sm_90.
  virtual std::unique_ptr<Handle> open(cudaStream_t stream, int capability) = 0;
};

/// A program without cuDNN leaves this undefined. So no macro can differ between its units.
extern "C" [[gnu::weak]] Library* zeropar_cudnn_library();

inline std::string version_name(int version) {
  return concat(version / 10000, '.', version / 100 % 100, '.', version % 100);
}

struct Installation {
  int version = 0;  // of the library that was loaded, or 0
  std::string why_none;

  std::string describe() const { return version > 0 ? "cuDNN " + version_name(version) : why_none; }
};

/// Safe to call on a machine with no driver.
inline Installation installation() {
  if (&zeropar_cudnn_library == nullptr) {
    return {0, "this build has no cuDNN; configure with -DZEROPAR_CUDNN=ON to see what is missing"};
  }
  try {
    return {zeropar_cudnn_library()->version(), ""};
  } catch (const Failure& failure) {
    return {0, failure.what()};
  }
}

}  // namespace zeropar::detail::cudnn
