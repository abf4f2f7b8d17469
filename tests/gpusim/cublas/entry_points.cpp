// cuBLAS handles, and the argument checks of its GEMM calls.
#include <cublas_v2.h>

#include <array>
#include <cstring>
#include <vector>

#include "cublas/gemm.hpp"
#include "runtime/capture.hpp"
#include "runtime/machine.hpp"

namespace gpusim::cublas {
namespace {

struct Handle {
  int device = 0;
  cudaStream_t stream = nullptr;
  std::uint64_t workspace = 0;
  std::size_t workspace_bytes = 0;
  cublasPointerMode_t pointer_mode = CUBLAS_POINTER_MODE_HOST;
  cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
};

std::map<cublasHandle_t, Handle>& handles() {
  static auto& table = *new std::map<cublasHandle_t, Handle>;
  return table;
}

cublasStatus_t handle_call(const char* name, cublasHandle_t handle,
                           const std::function<void(Machine&, Handle&)>& body) {
  const int status = guarded_call(name, CUBLAS_STATUS_INVALID_VALUE, [&](Machine& machine) {
    body(machine, find_handle(handles(), handle, "handle", CUBLAS_STATUS_NOT_INITIALIZED));
  });
  // Larger values are the runtime's: a poisoned device or a broken capture.
  return status > CUBLAS_STATUS_NOT_SUPPORTED ? CUBLAS_STATUS_EXECUTION_FAILED
                                              : static_cast<cublasStatus_t>(status);
}

/// Alpha or beta: read now in host pointer mode, and when the work runs in device mode.
class Scalar {
 public:
  Scalar(const Machine& machine, const Handle& handle, const char* name, const void* pointer) {
    if (pointer == nullptr) reject(name, " is null");
    const auto allocation = machine.memory.find(address_of(pointer));
    if (handle.pointer_mode == CUBLAS_POINTER_MODE_DEVICE) {
      if (!allocation) reject(name, " is a host pointer, but the pointer mode is device");
      address_ = address_of(pointer);
    } else {
      if (allocation && allocation->on_device())
        reject(name, " is a device pointer, but the pointer mode is host");
      std::memcpy(&value_, pointer, sizeof value_);
    }
  }

  float get(Access& memory) const {
    float value = value_;
    if (address_ != 0) std::memcpy(&value, memory.read(address_, sizeof value), sizeof value);
    return value;
  }

 private:
  std::uint64_t address_ = 0;
  float value_ = 0;
};

void check_types(const Gemm& gemm, cublasComputeType_t compute) {
  if (compute != CUBLAS_COMPUTE_32F && compute != CUBLAS_COMPUTE_32F_PEDANTIC &&
      compute != CUBLAS_COMPUTE_32F_FAST_TF32) {
    reject_as(CUBLAS_STATUS_NOT_SUPPORTED, "the simulator has only f32 compute types, not type ",
              compute);
  }
  const cudaDataType input = gemm.a.type;
  const bool known = input == CUDA_R_32F || input == CUDA_R_16F || input == CUDA_R_16BF;
  if (!known || gemm.b.type != input || (gemm.c.type != input && gemm.c.type != CUDA_R_32F)) {
    reject_as(CUBLAS_STATUS_NOT_SUPPORTED, "unsupported types (A ", input, ", B ", gemm.b.type,
              ", C ", gemm.c.type,
              "): A and B share one of f32, f16 and bf16, and C has that type or f32");
  }
  if (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && input != CUDA_R_32F) {
    reject_as(CUBLAS_STATUS_NOT_SUPPORTED,
              "unsupported types: TF32 computation takes f32 matrices");
  }
}

/// Returns whether the matrix has the alignment that the fast kernels want.
bool check_matrix(const Machine& machine, char name, const Matrix& matrix, std::int64_t batches) {
  if (matrix.leading < std::max<std::int64_t>(1, matrix.rows)) {
    reject("ld", static_cast<char>(name - 'A' + 'a'), " is ", matrix.leading, ", but ", name,
           " has ", matrix.rows, " rows");
  }
  if (matrix.rows == 0 || matrix.columns == 0 || batches == 0) return true;
  const auto allocation = machine.memory.find(matrix.address);
  if (!allocation) reject(name, " is null or a host pointer");
  if (matrix.address % matrix.element_bytes() != 0)
    reject(name, " is misaligned for its element type");
  for (const std::int64_t batch : {std::int64_t{0}, batches - 1}) {
    const std::uint64_t first = matrix.column(batch, 0);
    if (allocation->holds(first,
                          matrix.column(batch, matrix.columns - 1) - first + matrix.column_bytes()))
      continue;
    reject("out-of-bounds: ", name, " of batch ", batch, " does not fit in ",
           allocation->describe());
  }
  return (matrix.address | (matrix.leading | matrix.stride) * matrix.element_bytes()) % 16 == 0;
}

void submit_gemm(const char* name, Machine& machine, const Handle& handle, const Gemm& gemm,
                 const void* alpha_pointer, const void* beta_pointer) {
  const StreamPtr stream = machine.stream(handle.stream);
  if (handle.device != this_thread().device || handle.device != stream->device) {
    reject("the handle belongs to device ", handle.device, ", its stream to device ",
           stream->device, ", and the current device is ", this_thread().device);
  }
  machine.require_healthy(handle.device);
  bool aligned = check_matrix(machine, 'A', gemm.a, gemm.batches);
  aligned &= check_matrix(machine, 'B', gemm.b, gemm.batches);
  aligned &= check_matrix(machine, 'C', gemm.c, gemm.batches);
  const Scalar alpha(machine, handle, "alpha", alpha_pointer);
  const Scalar beta(machine, handle, "beta", beta_pointer);
  if (gemm.c.rows == 0 || gemm.c.columns == 0 || gemm.batches == 0) return;
  require_disjoint_outputs(gemm);

  Step step = [=](Execution& execution) {
    Access& memory = execution.memory;
    if (handle.workspace_bytes > 0) memory.claim(handle.workspace, handle.workspace_bytes);
    run(gemm, alpha.get(memory), beta.get(memory), memory);
    return true;
  };
  const std::uint64_t flops = 2 * gemm.c.rows * gemm.c.columns * gemm.depth() * gemm.batches;
  machine.submit(stream,
                 {text(name, "(m=", gemm.c.rows, ", n=", gemm.c.columns, ", k=", gemm.depth(), ")"),
                  [=, &counters = machine.counters] {
                    ++counters.gemms;
                    counters.gemm_flops += flops;
                    counters.misaligned_gemms += aligned ? 0 : 1;
                    return step;
                  }});
}

/// A matrix as a call names it.
struct Argument {
  const void* pointer;
  cudaDataType type;
  std::int64_t leading, stride;

  Matrix shaped(std::int64_t rows, std::int64_t columns, bool transposed) const {
    if (transposed) std::swap(rows, columns);
    return {address_of(pointer), type, rows, columns, leading, stride};
  }
};

cublasStatus_t gemm_call(const char* name, cublasHandle_t handle, cublasOperation_t op_a,
                         cublasOperation_t op_b, std::int64_t m, std::int64_t n, std::int64_t k,
                         const void* alpha, Argument a, Argument b, const void* beta, Argument c,
                         std::int64_t batches, cublasComputeType_t compute) {
  return handle_call(name, handle, [&](Machine& machine, Handle& state) {
    if (std::min({m, n, k, batches}) < 0)
      reject("a negative size: m=", m, ", n=", n, ", k=", k, ", batches=", batches);
    if (op_a > CUBLAS_OP_C || op_b > CUBLAS_OP_C) reject("an operation is not N, T or C");
    const bool transpose_a = op_a != CUBLAS_OP_N;
    const bool transpose_b = op_b != CUBLAS_OP_N;
    const bool tf32_mode = (state.math_mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) ==
                           CUBLAS_TF32_TENSOR_OP_MATH;
    const bool use_tf32 =
        compute == CUBLAS_COMPUTE_32F_FAST_TF32 || (compute == CUBLAS_COMPUTE_32F && tf32_mode);
    const Gemm gemm{a.shaped(m, k, transpose_a),
                    b.shaped(k, n, transpose_b),
                    c.shaped(m, n, false),
                    transpose_a,
                    transpose_b,
                    batches,
                    use_tf32};
    check_types(gemm, compute);
    submit_gemm(name, machine, state, gemm, alpha, beta);
  });
}

/// One product of a grouped call, whose matrices are known only when it runs.
struct Grouped {
  Gemm gemm;
  float alpha, beta;
};

/// `arrays` are the device's lists of A, B and C. The rule on alignment is that of cuBLAS's manual.
void run_grouped(const Machine& machine, std::vector<Grouped> products,
                 const std::array<std::uint64_t, 3>& arrays, Access& memory) {
  for (std::size_t i = 0; i < products.size(); ++i) {
    Gemm& gemm = products[i].gemm;
    const std::int64_t depth_bytes = gemm.depth() * gemm.a.element_bytes();
    const int needed = gemm.a.type == CUDA_R_32F ? 4
                       : depth_bytes % 16 == 0   ? 16
                       : depth_bytes % 4 == 0    ? 4
                                                 : 2;
    const std::array matrices{&gemm.a, &gemm.b, &gemm.c};
    for (std::size_t m = 0; m < 3; ++m) {
      std::memcpy(&matrices[m]->address, memory.read(arrays[m] + (8 * i), 8), 8);
      check_matrix(machine, static_cast<char>('A' + m), *matrices[m], 1);
      if (matrices[m]->address % needed != 0) reject("a grouped product's matrix is misaligned");
    }
    require_disjoint_outputs(gemm);
    run(gemm, products[i].alpha, products[i].beta, memory);
  }
}

}  // namespace
}  // namespace gpusim::cublas

using namespace gpusim;
using namespace gpusim::cublas;

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  const int status = guarded_call(__func__, CUBLAS_STATUS_NOT_INITIALIZED, [&](Machine& machine) {
    if (!machine.settings.has_driver || machine.settings.devices == 0)
      throw Refusal{CUBLAS_STATUS_NOT_INITIALIZED};
    forbid_unsafe_call_during_capture();
    required(handle) = new_handle<cublasHandle_t>();
    handles()[*handle].device = this_thread().device;
  });
  return status == 0 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return handle_call(__func__, handle, [&](Machine&, Handle&) { handles().erase(handle); });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle_call(__func__, handle, [&](Machine& machine, Handle& state) {
    machine.stream(stream);
    state.stream = stream;
    state.workspace_bytes = 0;
  });
}

cublasStatus_t cublasGetStream(cublasHandle_t handle, cudaStream_t* stream) {
  return handle_call(__func__, handle,
                     [&](Machine&, Handle& state) { required(stream) = state.stream; });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t bytes) {
  return handle_call(__func__, handle, [&](Machine& machine, Handle& state) {
    const std::uint64_t address = address_of(workspace);
    if (address % 256 != 0) reject("the workspace is not aligned to 256 bytes");
    const auto allocation = machine.memory.find(address);
    if (bytes > 0 &&
        !(allocation && allocation->on_device() && allocation->holds(address, bytes))) {
      reject("the workspace is not ", bytes, " bytes of device memory");
    }
    state.workspace = address;
    state.workspace_bytes = bytes;
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return handle_call(__func__, handle, [&](Machine&, Handle& state) {
    if ((mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) > CUBLAS_TF32_TENSOR_OP_MATH) {
      reject("unknown math mode ", mode);
    }
    state.math_mode = mode;
  });
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  return handle_call(__func__, handle,
                     [&](Machine&, Handle& state) { required(mode) = state.math_mode; });
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* mode) {
  return handle_call(__func__, handle,
                     [&](Machine&, Handle& state) { required(mode) = state.pointer_mode; });
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  return handle_call(__func__, handle, [&](Machine&, Handle& state) { state.pointer_mode = mode; });
}

const char* cublasGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "CUBLAS_STATUS_SUCCESS";
    case CUBLAS_STATUS_NOT_INITIALIZED: return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_INVALID_VALUE: return "CUBLAS_STATUS_INVALID_VALUE";
    case CUBLAS_STATUS_EXECUTION_FAILED: return "CUBLAS_STATUS_EXECUTION_FAILED";
    case CUBLAS_STATUS_NOT_SUPPORTED: return "CUBLAS_STATUS_NOT_SUPPORTED";
    default: return "a status that the simulator never returns";
  }
}

const char* cublasGetStatusString(cublasStatus_t status) { return cublasGetStatusName(status); }

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
  *value = type == MAJOR_VERSION   ? CUBLAS_VER_MAJOR
           : type == MINOR_VERSION ? CUBLAS_VER_MINOR
                                   : CUBLAS_VER_PATCH;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                            int m, int n, int k, const void* alpha, const void* a,
                            cudaDataType a_type, int lda, const void* b, cudaDataType b_type,
                            int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  return gemm_call(__func__, handle, op_a, op_b, m, n, k, alpha, {a, a_type, lda, 0},
                   {b, b_type, ldb, 0}, beta, {c, c_type, ldc, 0}, 1, compute);
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t op_a,
                               cublasOperation_t op_b, std::int64_t m, std::int64_t n,
                               std::int64_t k, const void* alpha, const void* a,
                               cudaDataType a_type, std::int64_t lda, const void* b,
                               cudaDataType b_type, std::int64_t ldb, const void* beta, void* c,
                               cudaDataType c_type, std::int64_t ldc, cublasComputeType_t compute,
                               cublasGemmAlgo_t /*algorithm*/) {
  return gemm_call(__func__, handle, op_a, op_b, m, n, k, alpha, {a, a_type, lda, 0},
                   {b, b_type, ldb, 0}, beta, {c, c_type, ldc, 0}, 1, compute);
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_stride,
    const void* b, cudaDataType b_type, int ldb, long long b_stride, const void* beta, void* c,
    cudaDataType c_type, int ldc, long long c_stride, int batches, cublasComputeType_t compute,
    cublasGemmAlgo_t /*algorithm*/) {
  return gemm_call(__func__, handle, op_a, op_b, m, n, k, alpha, {a, a_type, lda, a_stride},
                   {b, b_type, ldb, b_stride}, beta, {c, c_type, ldc, c_stride}, batches, compute);
}

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, std::int64_t m,
    std::int64_t n, std::int64_t k, const void* alpha, const void* a, cudaDataType a_type,
    std::int64_t lda, long long a_stride, const void* b, cudaDataType b_type, std::int64_t ldb,
    long long b_stride, const void* beta, void* c, cudaDataType c_type, std::int64_t ldc,
    long long c_stride, std::int64_t batches, cublasComputeType_t compute,
    cublasGemmAlgo_t /*algorithm*/) {
  return gemm_call(__func__, handle, op_a, op_b, m, n, k, alpha, {a, a_type, lda, a_stride},
                   {b, b_type, ldb, b_stride}, beta, {c, c_type, ldc, c_stride}, batches, compute);
}

cublasStatus_t cublasGemmGroupedBatchedEx(
    cublasHandle_t handle, const cublasOperation_t op_a[], const cublasOperation_t op_b[],
    const int m[], const int n[], const int k[], const void* alpha, const void* const a[],
    cudaDataType_t a_type, const int lda[], const void* const b[], cudaDataType_t b_type,
    const int ldb[], const void* beta, void* const c[], cudaDataType_t c_type, const int ldc[],
    int groups, const int group_size[], cublasComputeType_t compute) {
  const char* name = __func__;
  return handle_call(name, handle, [&](Machine& machine, Handle& state) {
    if (state.pointer_mode != CUBLAS_POINTER_MODE_HOST || c_type != a_type)
      reject_as(CUBLAS_STATUS_NOT_SUPPORTED, "a grouped call takes host scalars and one type");
    std::vector<Grouped> products;
    std::uint64_t flops = 0;
    for (int g = 0; g < groups; ++g) {
      if (std::min({m[g], n[g], k[g], group_size[g]}) < 0) reject("a negative size in group ", g);
      const bool transpose_a = op_a[g] != CUBLAS_OP_N, transpose_b = op_b[g] != CUBLAS_OP_N;
      const Gemm gemm{Argument{nullptr, a_type, lda[g], 0}.shaped(m[g], k[g], transpose_a),
                      Argument{nullptr, b_type, ldb[g], 0}.shaped(k[g], n[g], transpose_b),
                      Argument{nullptr, c_type, ldc[g], 0}.shaped(m[g], n[g], false),
                      transpose_a,
                      transpose_b,
                      1,
                      false};
      check_types(gemm, compute);
      products.insert(
          products.end(), group_size[g],
          {gemm, static_cast<const float*>(alpha)[g], static_cast<const float*>(beta)[g]});
      flops += std::uint64_t{2} * m[g] * n[g] * k[g] * group_size[g];
    }
    machine.require_healthy(state.device);
    const std::array arrays{address_of(static_cast<const void*>(a)),
                            address_of(static_cast<const void*>(b)),
                            address_of(static_cast<const void*>(c))};
    Step step = [=, &machine](Execution& execution) {
      if (state.workspace_bytes > 0) execution.memory.claim(state.workspace, state.workspace_bytes);
      run_grouped(machine, products, arrays, execution.memory);
      return true;
    };
    machine.submit(machine.stream(state.stream),
                   {text(name, "(", groups, " groups)"), [=, &counters = machine.counters] {
                      ++counters.gemms;
                      counters.gemm_flops += flops;
                      return step;
                    }});
  });
}
