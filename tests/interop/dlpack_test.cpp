#include "zeropar/interop/dlpack.hpp"

#include "support/runs.hpp"

namespace test::dlpack_test {

TEST_SUITE_BEGIN("embedding");

TEST_CASE("DLPack tensors are trained in place, and those that cannot be are named") {
  std::vector<float> memory(8, 1.0F);
  std::vector<zp::BFloat16> twos(6, zp::from_float<zp::BFloat16>(2.0F));
  std::array<std::int64_t, 2> shape{2, 3};
  std::array<std::int64_t, 2> strides{3, 1};
  DLTensor weights{memory.data(), {kDLCPU, 0},    2, {kDLFloat, 32, 1},
                   shape.data(),  strides.data(), 4};
  DLTensor gradient{twos.data(), {kDLCPU, 0}, 2, {kDLBfloat, 16, 1}, shape.data(), nullptr, 0};
  const auto describe = [&] { return zp::from_dlpack("w", weights, &gradient); };
  zp::launch<zp::Cpu>({}, [&](auto& rank) {
    auto optimizer = zp::shard_optimizer<zp::Policy<>>(rank, zp::Sgd{.lr = 1.0F}, {describe()});
    optimizer.add_gradients();
    optimizer.step();
  });
  CHECK(memory == std::vector<float>{1, -1, -1, -1, -1, -1, -1, 1});

  gradient.ndim = 1;
  check_mentions(error_of(describe), {"w is [2, 3], but its gradient is [2]"});
  strides = {1, 2};
  check_mentions(error_of(describe), {"w must be dense"});
  weights.dtype = {kDLInt, 32, 1};
  check_mentions(error_of(describe), {"w has the DLPack code 0"});
  weights.device.device_type = kDLVulkan;
  check_mentions(error_of(describe), {"w is on a DLPack device of type 7"});
}

}  // namespace test::dlpack_test
