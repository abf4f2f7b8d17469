// The target zeropar::prebuilt_cuda: each call goes on to its counterpart on the CUDA back end.

#include "zeropar/comm/cuda_attach.hpp"
#include "zeropar/hosted/prebuilt.hpp"
#include "zeropar/hosted/sharded_optimizer.hpp"
#include "zeropar/train/checkpoints.hpp"

namespace zeropar {

struct PrebuiltRank::Parts {
  std::shared_ptr<Rank<Cuda>> rank;
};

PrebuiltRank::PrebuiltRank(ncclComm* communicator, const CudaAttachOptions& options)
    : parts_(std::make_shared<Parts>(Parts{detail::attached_rank<Cuda>(communicator, options)})) {}

const Mesh& PrebuiltRank::mesh() const { return parts_->rank->mesh(); }
int PrebuiltRank::index() const { return parts_->rank->index(); }
CUstream_st* PrebuiltRank::stream() const { return parts_->rank->stream().handle(); }
MemoryPool& PrebuiltRank::memory() const { return parts_->rank->memory(); }
void PrebuiltRank::synchronize() const { parts_->rank->synchronize(); }
std::string PrebuiltRank::first_text(const std::string& mine, const char* subject) const {
  return parts_->rank->first_text(mine, subject);
}
void PrebuiltRank::all_or_none(const char* subject, const std::function<void()>& work) const {
  parts_->rank->all_or_none(subject, work);
}

struct PrebuiltOptimizer::Parts : ShardedOptimizer<Cuda> {
  using ShardedOptimizer::ShardedOptimizer;
};

PrebuiltOptimizer::PrebuiltOptimizer(PrebuiltRank& rank, const AnyOptimizer& optimizer,
                                     const std::vector<BorrowedParameter>& parameters,
                                     const EngineOptions& options)
    : rank_(&rank),
      parts_(std::make_shared<Parts>(
          *rank.parts().rank, detail::update_rule<Cuda>(optimizer), options,
          detail::stage_for_caller<Policy<Zero<dynamic>>, Cuda>(options), parameters)) {}

void PrebuiltOptimizer::begin_backward(float weight, float loss) {
  parts().begin_backward(weight, loss);
}
void PrebuiltOptimizer::begin_backward_at(float weight, const float* loss) {
  parts().begin_backward_at(weight, loss);
}
void PrebuiltOptimizer::ready(std::string_view name) { parts().ready(name); }
void PrebuiltOptimizer::ready(std::string_view name, const void* gradient) {
  parts().ready(name, gradient);
}
void PrebuiltOptimizer::end_backward() { parts().end_backward(); }
void PrebuiltOptimizer::add_gradients(float weight, float loss) {
  parts().add_gradients(weight, loss);
}
StepReport PrebuiltOptimizer::step() { return parts().step(); }
void PrebuiltOptimizer::abandon_step(const std::exception_ptr& cause) {
  parts().abandon_step(cause);
}
void PrebuiltOptimizer::observe(detail::StateObserver* observer) { parts().observe(observer); }
void PrebuiltOptimizer::acquire(std::string_view block) { parts().acquire(block); }
void PrebuiltOptimizer::release(std::string_view block) { parts().release(block); }
const void* PrebuiltOptimizer::data(std::string_view name, Index bytes) const {
  if (bytes == bytes_of<float>) return parts().data<float>(name);
  return parts().data<BFloat16>(name);
}
float PrebuiltOptimizer::loss_scale() const { return parts().loss_scale(); }
const float* PrebuiltOptimizer::loss_scale_on_device() const {
  return parts().loss_scale_on_device();
}
void PrebuiltOptimizer::set_lr(float lr) { parts().set_lr(lr); }
void PrebuiltOptimizer::set_updates(Index updates) { parts().set_updates(updates); }
HostTensor<float> PrebuiltOptimizer::weights(std::string_view name) {
  return parts().weights(name);
}
HostTensor<float> PrebuiltOptimizer::gradient(std::string_view name) {
  return parts().gradient(name);
}
void PrebuiltOptimizer::assign(std::string_view name, const HostTensor<float>& values) {
  parts().assign(name, values);
}

RunPosition detail::load_checkpoint_into(PrebuiltOptimizer& optimizer, const std::string& path,
                                         Restore what) {
  return load_checkpoint<ShardedOptimizer<Cuda>>(optimizer.parts(), path, what);
}

struct CheckpointSaver<PrebuiltCuda>::Parts : CheckpointSaver<Cuda> {
  using CheckpointSaver<Cuda>::CheckpointSaver;
};

CheckpointSaver<PrebuiltCuda>::CheckpointSaver(PrebuiltRank& rank, const std::string& folder,
                                               const SaveOptions& options)
    : parts_(std::make_shared<Parts>(*rank.parts().rank, folder, options)) {}

void CheckpointSaver<PrebuiltCuda>::save_state(PrebuiltOptimizer& optimizer,
                                               const RunPosition& position, Save kind) {
  parts_->save<ShardedOptimizer<Cuda>>(optimizer.parts(), position, kind);
}
std::string CheckpointSaver<PrebuiltCuda>::last_good_of(PrebuiltOptimizer& optimizer) {
  return parts_->last_good<ShardedOptimizer<Cuda>>(optimizer.parts());
}
void CheckpointSaver<PrebuiltCuda>::confirm() { parts_->confirm(); }
bool CheckpointSaver<PrebuiltCuda>::ready() { return parts_->ready(); }
const std::string& CheckpointSaver<PrebuiltCuda>::wait() { return parts_->wait(); }
void CheckpointSaver<PrebuiltCuda>::wait_for_copies() { parts_->wait_for_copies(); }
std::vector<std::string> CheckpointSaver<PrebuiltCuda>::failed_copies() {
  return parts_->failed_copies();
}

}  // namespace zeropar
