// cuBLASLt, for products of 8-bit operands with one scale each, under the rules of its manual.
#include <cublasLt.h>

#include <array>
#include <cstring>

#include "cublas/gemm.hpp"
#include "runtime/capture.hpp"
#include "runtime/machine.hpp"

namespace gpusim::cublas {
namespace {

struct Product {
  cublasOperation_t op_a = CUBLAS_OP_N, op_b = CUBLAS_OP_N;
  std::uint64_t scale_a = 0, scale_b = 0;
};

template <class Handle, class Object>
std::map<Handle, Object>& table() {
  static auto& objects = *new std::map<Handle, Object>;
  return objects;
}

template <class Object, class Handle>
Object& find(Handle handle) {
  return find_handle(table<Handle, Object>(), handle, "handle or descriptor",
                     CUBLAS_STATUS_NOT_INITIALIZED);
}

cublasStatus_t light_call(const char* name, const std::function<void(Machine&)>& body) {
  const int status = guarded_call(name, CUBLAS_STATUS_INVALID_VALUE, body);
  return status > CUBLAS_STATUS_NOT_SUPPORTED ? CUBLAS_STATUS_EXECUTION_FAILED
                                              : static_cast<cublasStatus_t>(status);
}

template <class Object, class Handle>
cublasStatus_t destroy(const char* name, Handle handle) {
  return light_call(name, [&](Machine&) {
    find<Object>(handle);
    table<Handle, Object>().erase(handle);
  });
}

void require_supported(bool holds, const char* rule) {
  if (!holds) reject_as(CUBLAS_STATUS_NOT_SUPPORTED, rule);
}

void require_on_device(const Machine& machine, const char* name, std::uint64_t address,
                       std::uint64_t bytes) {
  const auto allocation = machine.memory.find(address);
  if (!allocation || !allocation->on_device() || !allocation->holds(address, bytes))
    reject(name, " is not ", bytes, " bytes of device memory");
}

void check_rules(const Machine& machine, const Gemm& gemm) {
  const auto& [a, b, c] = std::tie(gemm.a, gemm.b, gemm.c);
  require_supported(machine.settings.compute_capability >= 89, "FP8 needs sm_89 or newer");
  require_supported(a.is_fp8() && b.is_fp8() && !c.is_fp8(),
                    "the simulator has only 8-bit operands with wider results");
  require_supported(a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3, "A and B are both e5m2");
  require_supported(gemm.transpose_a && !gemm.transpose_b, "FP8 needs A transposed, and B not");
  if (a.rows != b.rows || a.columns != c.rows || b.columns != c.columns)
    reject("the sizes of A, B and C disagree");
  for (const Matrix& matrix : std::array{a, b, c}) {
    if (matrix.leading < matrix.rows) reject("a leading dimension is below the rows");
    const auto lengths =
        static_cast<std::uint64_t>((matrix.rows | matrix.leading) * matrix.element_bytes());
    require_supported((matrix.address | lengths) % 16 == 0,
                      "FP8 needs pointers and columns that are aligned to 16 bytes");
    require_on_device(
        machine, "a matrix", matrix.address,
        matrix.column(0, matrix.columns - 1) + matrix.column_bytes() - matrix.address);
  }
  require_disjoint_outputs(gemm);
}

float scale_at(Access& memory, std::uint64_t address) {
  float scale = 1;
  if (address != 0) std::memcpy(&scale, memory.read(address, sizeof scale), sizeof scale);
  return scale;
}

}  // namespace
}  // namespace gpusim::cublas

using namespace gpusim;
using namespace gpusim::cublas;

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return light_call(__func__, [&](Machine&) {
    forbid_unsafe_call_during_capture();
    table<cublasLtHandle_t, int>()[required(handle) = new_handle<cublasLtHandle_t>()] =
        this_thread().device;
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy<int>(__func__, handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return light_call(__func__, [&](Machine&) {
    require_supported(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F,
                      "FP8 needs sums and scales in f32");
    table<cublasLtMatmulDesc_t, Product>()[required(product) = new_handle<cublasLtMatmulDesc_t>()] =
        {};
  });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) {
  return destroy<Product>(__func__, product);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, std::size_t bytes) {
  return light_call(__func__, [&](Machine&) {
    const auto take = [&](auto& field) {
      if (bytes != sizeof field) reject("the attribute has ", sizeof field, " bytes, not ", bytes);
      std::memcpy(&field, value, bytes);
    };
    auto& own = find<Product>(product);
    switch (attribute) {
      case CUBLASLT_MATMUL_DESC_TRANSA: return take(own.op_a);
      case CUBLASLT_MATMUL_DESC_TRANSB: return take(own.op_b);
      case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return take(own.scale_a);
      case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return take(own.scale_b);
      default: reject_as(CUBLAS_STATUS_NOT_SUPPORTED, "the simulator lacks attribute ", attribute);
    }
  });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t columns,
                                          std::int64_t leading) {
  return light_call(__func__, [&](Machine&) {
    if (rows == 0 || columns == 0) reject("a matrix is empty");
    table<cublasLtMatrixLayout_t, Matrix>()[required(layout) =
                                                new_handle<cublasLtMatrixLayout_t>()] = {
        0, type, static_cast<std::int64_t>(rows), static_cast<std::int64_t>(columns), leading, 0};
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Matrix>(__func__, layout);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t of_a,
                              const void* b, cublasLtMatrixLayout_t of_b, const void* beta,
                              const void* c, cublasLtMatrixLayout_t of_c, void* d,
                              cublasLtMatrixLayout_t of_d,
                              const cublasLtMatmulAlgo_t* /*algorithm*/, void* workspace,
                              std::size_t workspace_bytes, cudaStream_t stream) {
  return light_call(__func__, [&](Machine& machine) {
    const StreamPtr queue = machine.stream(stream);
    if (find<int>(handle) != this_thread().device || queue->device != this_thread().device)
      reject("the handle and the stream must belong to the current device");
    machine.require_healthy(queue->device);
    require_supported(c == d && of_c == of_d, "the simulator has only products in place");
    const auto placed = [](const void* pointer, cublasLtMatrixLayout_t layout) {
      Matrix matrix = find<Matrix>(layout);
      matrix.address = address_of(pointer);
      return matrix;
    };
    const Product product = find<Product>(description);
    const Gemm gemm{placed(a, of_a),
                    placed(b, of_b),
                    placed(d, of_d),
                    product.op_a != CUBLAS_OP_N,
                    product.op_b != CUBLAS_OP_N,
                    1,
                    false};
    check_rules(machine, gemm);
    const std::uint64_t space = address_of(workspace);
    if (space % 256 != 0) reject("the workspace is not aligned to 256 bytes");
    if (workspace_bytes > 0) require_on_device(machine, "the workspace", space, workspace_bytes);
    for (const std::uint64_t scale : {product.scale_a, product.scale_b}) {
      if (scale % 16 != 0) reject("a scale is not aligned to 16 bytes");
      if (scale != 0) require_on_device(machine, "a scale", scale, sizeof(float));
    }
    Step step = [=, factor = required(static_cast<const float*>(alpha)),
                 kept = required(static_cast<const float*>(beta))](Execution& execution) {
      Access& memory = execution.memory;
      if (workspace_bytes > 0) memory.claim(space, workspace_bytes);
      run(gemm, factor * scale_at(memory, product.scale_a) * scale_at(memory, product.scale_b),
          kept, memory);
      return true;
    };
    machine.submit(queue, {"cublasLtMatmul", [=, &counters = machine.counters] {
                             ++counters.gemms;
                             counters.gemm_flops += 2 * gemm.c.rows * gemm.c.columns * gemm.depth();
                             return step;
                           }});
  });
}
