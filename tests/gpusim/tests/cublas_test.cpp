// The cuBLAS stand-in: its results and its argument checks.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cmath>

#include "support.hpp"

namespace {

class Handle {
 public:
  Handle() { REQUIRE(cublasCreate(&handle_) == CUBLAS_STATUS_SUCCESS); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { cublasDestroy(handle_); }
  operator cublasHandle_t() const { return handle_; }

 private:
  cublasHandle_t handle_ = nullptr;
};

constexpr float one = 1;
constexpr float zero = 0;

/// C[2,2] = A[2,3] B[3,2], legal until a test changes a field.
struct Call {
  const void* a;
  const void* b;
  void* c;
  int lda = 2, ldb = 3, ldc = 2, m = 2;
  cublasOperation_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  cudaDataType a_type = CUDA_R_32F, b_type = CUDA_R_32F, c_type = CUDA_R_32F;
  const float* alpha = &one;
  const float* beta = &zero;

  cublasStatus_t run(cublasHandle_t handle) const {
    return cublasGemmEx(handle, op_a, op_b, m, 2, 3, alpha, a, a_type, lda, b, b_type, ldb, beta, c,
                        c_type, ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  }
};

struct Operands {
  Handle handle;
  Buffer<float> a{std::vector<float>{1, 2, 3, 4, 5, 6}};
  Buffer<float> b{std::vector<float>{1, 0, -1, 2, 1, 0}};
  Buffer<float> c{4};
  Call call{a, b, c};
};

}  // namespace

TEST_SUITE_BEGIN("cublas");

TEST_CASE_FIXTURE(Operands, "products are column-major, plain or transposed") {
  REQUIRE(call.run(handle) == CUBLAS_STATUS_SUCCESS);
  CHECK(c.read() == std::vector<float>{-4, -4, 5, 8});
  call.op_a = call.op_b = CUBLAS_OP_T;
  std::swap(call.lda, call.ldb);
  REQUIRE(call.run(handle) == CUBLAS_STATUS_SUCCESS);
  CHECK(c.read() == std::vector<float>{2, 5, 4, 10});
  check_clean();
}

TEST_CASE_FIXTURE(Operands, "bf16 products accumulate into f32, which must be initialised") {
  const Buffer<std::uint16_t> twos(6, 0x4000);
  const auto accumulate = [&] {
    return cublasGemmEx_64(handle, CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 3, &one, twos, CUDA_R_16BF, 2,
                           twos, CUDA_R_16BF, 3, &one, c, CUDA_R_32F, 2, CUBLAS_COMPUTE_32F,
                           CUBLAS_GEMM_DEFAULT);
  };
  accumulate();
  check_fault({"cublasGemmEx_64", "of C", "uninitialised"});
  REQUIRE_CUDA(cudaMemset(c, 0, c.bytes()));
  accumulate();
  accumulate();
  CHECK(c.read() == std::vector(4, 24.F));
  check_clean();
}

TEST_CASE_FIXTURE(Operands, "the outputs of a batch may interleave but not overlap") {
  const auto run_batch = [&](int stride) {
    return cublasGemmStridedBatchedEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 1, 2, 3, &one, a,
                                      CUDA_R_32F, 2, 1, b, CUDA_R_32F, 3, 0, &zero, c, CUDA_R_32F,
                                      2, stride, 2, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  };
  REQUIRE(run_batch(1) == CUBLAS_STATUS_SUCCESS);
  CHECK(c.read() == std::vector<float>{-4, -4, 5, 8});
  CHECK(run_batch(0) == CUBLAS_STATUS_INVALID_VALUE);
  check_fault({"cublasGemmStridedBatchedEx", "C overlaps"});
}

TEST_CASE_FIXTURE(Operands, "illegal arguments are rejected at the call") {
  const auto check_rejected = [&](auto field, auto value, const char* cause) {
    Call changed = call;
    changed.*field = value;
    CHECK(changed.run(handle) != CUBLAS_STATUS_SUCCESS);
    check_fault({"cublasGemmEx", cause});
  };
  check_rejected(&Call::lda, 1, "lda is 1, but A has 2 rows");
  check_rejected(&Call::op_a, CUBLAS_OP_T, "lda is 2, but A has 3 rows");
  check_rejected(&Call::ldb, 2, "ldb is 2");
  check_rejected(&Call::ldc, 3, "out-of-bounds: C");
  check_rejected(&Call::m, -1, "negative size");
  check_rejected(&Call::a_type, CUDA_R_16BF, "unsupported types");
  check_rejected(&Call::c_type, CUDA_R_16BF, "unsupported types");
  check_rejected(&Call::b, &one, "B is null or a host pointer");
  check_rejected(&Call::c, a + 2, "C overlaps");
  check_rejected(&Call::alpha, a + 0, "alpha is a device pointer");
}

TEST_CASE("cuBLASLt multiplies scaled 8-bit operands, and refuses what its manual rules out") {
  const auto product = [](int capability, cublasOperation_t op_a, cudaDataType a_type, int depth) {
    const gpusim::ScopedSettings machine({.compute_capability = capability});
    // These codes are 1.5 in e4m3, and 1 in e5m2.
    const Buffer<std::uint8_t> a(256, 0x3C), b(16, 0x3C);
    const Buffer<float> c(16), scale(1, 0.25F);
    const float* const scale_address = scale;
    cublasLtHandle_t handle = nullptr;
    cublasLtMatmulDesc_t what = nullptr;
    cublasLtMatrixLayout_t of_a = nullptr, of_b = nullptr, of_c = nullptr;
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&what, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(what, CUBLASLT_MATMUL_DESC_TRANSA, &op_a, sizeof op_a);
    cublasLtMatmulDescSetAttribute(what, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                                   static_cast<const void*>(&scale_address), sizeof scale_address);
    cublasLtMatrixLayoutCreate(&of_a, a_type, depth, 16, depth);
    cublasLtMatrixLayoutCreate(&of_b, CUDA_R_8F_E5M2, depth, 1, depth);
    cublasLtMatrixLayoutCreate(&of_c, CUDA_R_32F, 16, 1, 16);
    const cublasStatus_t status = cublasLtMatmul(handle, what, &one, a, of_a, b, of_b, &zero, c,
                                                 of_c, c, of_c, nullptr, nullptr, 0, nullptr);
    return status == CUBLAS_STATUS_SUCCESS ? std::to_string(c.read()[15]) : faults();
  };
  CHECK(product(89, CUBLAS_OP_T, CUDA_R_8F_E4M3, 16) == "6.000000");
  CHECK(product(86, CUBLAS_OP_T, CUDA_R_8F_E4M3, 16).find("sm_89") != std::string::npos);
  CHECK(product(90, CUBLAS_OP_N, CUDA_R_8F_E4M3, 16).find("A transposed") != std::string::npos);
  CHECK(product(90, CUBLAS_OP_T, CUDA_R_8F_E5M2, 16).find("both e5m2") != std::string::npos);
  CHECK(product(90, CUBLAS_OP_T, CUDA_R_8F_E4M3, 8).find("16 bytes") != std::string::npos);
}

TEST_CASE_FIXTURE(Operands, "device pointer mode reads the scalars when the work runs") {
  const Buffer<float> scalars(std::vector<float>{2, 0});
  REQUIRE(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_DEVICE) == CUBLAS_STATUS_SUCCESS);
  call.run(handle);
  check_fault({"alpha is a host pointer"});
  call.alpha = scalars;
  call.beta = scalars + 1;
  call.run(handle);
  CHECK(c.read() == std::vector<float>{-8, -8, 10, 16});
}

TEST_CASE_FIXTURE(Operands, "TF32 rounds its inputs, and only on request") {
  const Buffer<float> fine(6, 1 + 0x1p-12F);
  call.a = fine;
  call.run(handle);
  CHECK(c.read()[2] == 3 + 0x3p-12F);
  REQUIRE(cublasSetMathMode(handle, CUBLAS_TF32_TENSOR_OP_MATH) == CUBLAS_STATUS_SUCCESS);
  call.run(handle);
  CHECK(c.read()[2] == 3);
}

TEST_CASE_FIXTURE(Operands,
                  "a workspace serves one stream at a time, until cublasSetStream drops it") {
  const Buffer<char> workspace(512);
  const Buffer<float> other_c(4);
  const Stream first;
  const Stream second;
  const auto run_on_both = [&](bool set_again) {
    cublasSetStream(handle, first);
    cublasSetWorkspace(handle, workspace, 512);
    call.run(handle);
    cublasSetStream(handle, second);
    if (set_again) cublasSetWorkspace(handle, workspace, 512);
    Call{a, b, other_c}.run(handle);
  };
  run_on_both(false);
  check_clean();
  run_on_both(true);
  check_fault({"cublasGemmEx", "stream hazard", "512 bytes"});
  cublasSetWorkspace(handle, workspace + 16, 64);
  check_fault({"cublasSetWorkspace", "256 bytes"});
}

TEST_SUITE_END();
