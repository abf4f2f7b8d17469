// What a test can set in, and ask of, the stand-in for cuDNN. Every function is thread-safe.
#pragma once

#include <cstdint>

namespace gpusim {

/// Misbehaviour to plant. GPUSIM_CUDNN_DEFECT takes these names.
enum class CudnnDefect : std::uint8_t {
  none,
  out,  ///< this and the next four make that result 5% too large
  log_sum_exp,
  dq,
  dk,
  dv,
  one_element,   ///< a single element of dv is far off
  unwritten,     ///< the last token's dk is left as it was
  unrepeatable,  ///< the last bit of an element of dq changes from call to call
  some_heads,    ///< as `dq`, but only in a call that takes some of the heads
  refusal,       ///< no plan can be built
  failure,       ///< no plan can run
};

/// The environment variables give the values that a process starts with.
struct CudnnSettings {
  int version = 91900;  ///< GPUSIM_CUDNN_VERSION; 0 is a library that cannot be loaded
  CudnnDefect defect = CudnnDefect::none;
  int defective_device = -1;  ///< GPUSIM_CUDNN_DEFECTIVE_DEVICE; -1 is all of them
};

/// Applies settings until the end of the scope.
class ScopedCudnn {
 public:
  explicit ScopedCudnn(const CudnnSettings& wanted);
  ScopedCudnn(const ScopedCudnn&) = delete;
  ScopedCudnn& operator=(const ScopedCudnn&) = delete;
  ~ScopedCudnn();

  /// Since the start of the scope. A replayed graph counts its contents.
  std::uint64_t plans_built() const;
  std::uint64_t calls() const;

 private:
  CudnnSettings previous_;
  std::uint64_t earlier_plans_, earlier_calls_;
};

}  // namespace gpusim
