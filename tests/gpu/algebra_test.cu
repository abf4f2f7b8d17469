// The tensor algebra on the CUDA back end, against PyTorch and transformers.

#include "support/expressions.hpp"
#include "support/own_operations.hpp"
#include "support/pretrained_runs.hpp"

namespace test::algebra_test {

TEST_SUITE_BEGIN("training");

TEST_CASE("each operation has PyTorch's values and gradients on a GPU") {
  check_expressions<zp::Cuda>();
}

TEST_SUITE_BEGIN("nccl");

TEST_CASE("a vision transformer and Whisper have transformers' gradients under ZeRO-3, tp and pp") {
  for (const Layout& layout : {Layout{{.tp = 2, .pp = 2}, 3, 2}, Layout{{.dp = 2, .tp = 2}, 3}}) {
    check_like_transformers(pretrained_on<VitCase, zp::Cuda>("vit", layout), "vit");
    check_like_transformers(pretrained_on<WhisperCase, zp::Cuda>("whisper", layout), "whisper");
  }
}

TEST_CASE("a user's own functions of elements and of rows run on GPUs") {
  check_agrees(own_operations_on<zp::Cuda>({{.tp = 2, .cp = 2}}), own_operations_on_cpu());
}

}  // namespace test::algebra_test
