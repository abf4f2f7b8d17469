#pragma once

// This header offers the sharded optimizer on CUDA to programs that are built with a plain C++
// compiler. The target zeropar::prebuilt_cuda contains the definitions.

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "zeropar/comm/cuda_attach_options.hpp"
#include "zeropar/core/unit_settings.hpp"
#include "zeropar/engine/training_state.hpp"
#include "zeropar/hosted/parameter.hpp"

namespace zeropar {

/// Takes the place of the back end `Cuda` in code that nvcc does not compile.
struct PrebuiltCuda;

/// A precompiled `Rank<Cuda>` on your own NCCL communicator. Its members work as those of `Rank`.
class PrebuiltRank {
 public:
  PrebuiltRank(ncclComm* communicator, const CudaAttachOptions& options);

  const Mesh& mesh() const;
  int index() const;
  int index(Axis axis) const { return mesh().index(index(), axis); }
  int size(Axis axis) const { return mesh().size(axis); }
  Range share(Axis axis, Index total) const { return share_of(total, size(axis), index(axis)); }
  CUstream_st* stream() const;
  MemoryPool& memory() const;
  void synchronize() const;
  std::string first_text(const std::string& mine, const char* subject) const;
  void all_or_none(const char* subject, const std::function<void()>& work) const;

  struct Parts;
  const Parts& parts() const { return *parts_; }

 private:
  std::shared_ptr<const Parts> parts_;
};

/// A precompiled `ShardedOptimizer<Cuda>`. It has the same members, except for `load`.
class PrebuiltOptimizer {
 public:
  /// Use `shard_optimizer` instead. `options` must already include the policy's settings.
  PrebuiltOptimizer(PrebuiltRank& rank, const AnyOptimizer& optimizer,
                    const std::vector<BorrowedParameter>& parameters, const EngineOptions& options);

  void begin_backward(float weight = 1.0F, float loss = 0.0F);
  void begin_backward_at(float weight, const float* loss);
  void ready(std::string_view name);
  void ready(std::string_view name, const void* gradient);
  void end_backward();
  void add_gradients(float weight = 1.0F, float loss = 0.0F);
  StepReport step();
  void abandon_step(const std::exception_ptr& cause);
  void acquire(std::string_view block);
  void release(std::string_view block);
  template <class T>
  const T* data(std::string_view name) const {
    static_assert(sizeof(T) == 2 || sizeof(T) == 4, "zeropar: weights have 2 or 4 bytes");
    return static_cast<const T*>(data(name, bytes_of<T>));
  }
  float loss_scale() const;
  const float* loss_scale_on_device() const;
  void set_lr(float lr);
  void set_updates(Index updates);
  HostTensor<float> weights(std::string_view name);
  HostTensor<float> gradient(std::string_view name);
  void assign(std::string_view name, const HostTensor<float>& values);
  PrebuiltRank& rank() const { return *rank_; }
  void observe(detail::StateObserver* observer);

  struct Parts;
  Parts& parts() const { return *parts_; }

 private:
  friend struct detail::StateAccess;

  const void* data(std::string_view name, Index bytes) const;
  PrebuiltOptimizer& training() { return *this; }

  PrebuiltRank* rank_;
  std::shared_ptr<Parts> parts_;
};

/// The `shard_optimizer` for a `PrebuiltRank`. It takes only the optimizers in `AnyOptimizer`.
template <class ThePolicy>
PrebuiltOptimizer shard_optimizer(PrebuiltRank& rank, const AnyOptimizer& optimizer,
                                  const std::vector<BorrowedParameter>& parameters,
                                  const EngineOptions& options = {}) {
  return {rank, optimizer, parameters, detail::with_policy<ThePolicy>(options)};
}

#ifndef __CUDACC__
/// Creates a rank on your own NCCL communicator and GPU. All ranks must call this together.
template <class Linked = PrebuiltRank>
std::shared_ptr<Linked> attach(ncclComm* communicator, const CudaAttachOptions& options = {}) {
#ifndef ZEROPAR_PREBUILT_CUDA
  static_assert(sizeof(Linked) == 0,
                "zeropar: attach(ncclComm_t) needs the CUDA back end; compile this file with nvcc, "
                "or link the target zeropar::prebuilt_cuda");
#endif
  detail::depend_on(detail::every_unit_or_none_that_attaches_to_nccl_must_be_cuda);
  return std::make_shared<Linked>(communicator, options);
}
#endif

}  // namespace zeropar
