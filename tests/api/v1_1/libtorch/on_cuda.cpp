// A rank on torch's stream and allocator. It is compiled, not run.

#include <zeropar/interop/torch_cuda.hpp>
namespace zp = zeropar;

std::shared_ptr<zp::PrebuiltRank> attach_to_torch(ncclComm* communicator) {
  return zp::attach(communicator, zp::torch_attach_options());
}
