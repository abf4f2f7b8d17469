// A trainer for GPUs in a file that a plain C++ compiler builds. It is compiled, not run.

#include <zeropar/zeropar.hpp>
namespace zp = zeropar;

void train(ncclComm* communicator, const std::vector<zp::BorrowedParameter>& parameters,
           const float* loss_on_device) {
  const std::shared_ptr<zp::PrebuiltRank> rank = zp::attach(communicator);
  zp::PrebuiltOptimizer optimizer =
      zp::shard_optimizer<zp::Policy<zp::Zero<2>>>(*rank, zp::AdamW{}, parameters);
  zp::RunPosition position = zp::load_checkpoint(optimizer, "run");
  zp::CheckpointSaver<zp::PrebuiltCuda> saver(*rank, "run");
  try {
    optimizer.begin_backward_at(1.0F, loss_on_device);
    for (const zp::BorrowedParameter& parameter : parameters) optimizer.ready(parameter.name);
  } catch (const zp::Error&) {
    optimizer.abandon_step(std::current_exception());
  }
  optimizer.step();
  ++position.step;
  saver.save(optimizer, position);
}

void place_rows(zp::StandaloneLayer<zp::Linear, zp::Cpu, float>& layer) { layer.set_first_row(4); }
