# The GPU simulator: see README.md. Usable through add_subdirectory or configured on its own.
cmake_minimum_required(VERSION 3.25)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(zeropar_gpusim LANGUAGES CXX)
  enable_testing()
endif()

option(ZEROPAR_GPUSIM_SELF_TESTS "Build the simulator's own tests" ON)

find_program(ZEROPAR_GPUSIM_CLANG clang++-22 REQUIRED DOC "Compiles CUDA units to PTX")
find_program(ZEROPAR_GPUSIM_CCACHE ccache)
find_path(ZEROPAR_GPUSIM_CUDA_ROOT include/cuda_runtime_api.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDA_PATH ENV CUDA_HOME PATHS /usr/local/cuda
  REQUIRED DOC "The CUDA toolkit; only its headers and libdevice are used")
find_path(ZEROPAR_GPUSIM_NCCL_INCLUDE nccl.h HINTS ${ZEROPAR_GPUSIM_CUDA_ROOT}/include REQUIRED)
find_package(Threads REQUIRED)

add_library(zeropar_gpusim STATIC
  cublas/entry_points.cpp
  cublas/gemm.cpp
  cublas/light.cpp
  cudnn/attention.cpp
  cudnn/library.cpp
  memory/access.cpp
  memory/address_space.cpp
  memory/history.cpp
  nccl/communicator.cpp
  nccl/deadlock.cpp
  nccl/entry_points.cpp
  nccl/group.cpp
  nccl/launch.cpp
  nccl/mailbox.cpp
  nccl/operation.cpp
  nccl/reduction.cpp
  ptx/decoder.cpp
  ptx/grid.cpp
  ptx/join_points.cpp
  ptx/opcode.cpp
  ptx/ops/conversion.cpp
  ptx/ops/cooperative.cpp
  ptx/ops/floating.cpp
  ptx/ops/integer.cpp
  ptx/ops/matrix.cpp
  ptx/ops/memory.cpp
  ptx/ops/move.cpp
  ptx/ops/system.cpp
  ptx/parser.cpp
  ptx/shared_memory.cpp
  ptx/transfer.cpp
  ptx/warp.cpp
  runtime/allocation.cpp
  runtime/capture.cpp
  runtime/control.cpp
  runtime/copies.cpp
  runtime/devices.cpp
  runtime/errors.cpp
  runtime/kernels.cpp
  runtime/launch.cpp
  runtime/machine.cpp
  runtime/scheduler.cpp
  runtime/streams_and_events.cpp
)
# Each folder compiles as one unit.
set_target_properties(zeropar_gpusim PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources zeropar_gpusim SOURCES)
foreach(source IN LISTS sources)
  string(REGEX MATCH "^[a-z]+" folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_compile_features(zeropar_gpusim PUBLIC cxx_std_20)
target_compile_definitions(zeropar_gpusim INTERFACE ZEROPAR_GPUSIM=1)
target_include_directories(zeropar_gpusim PUBLIC include PRIVATE .)
target_include_directories(zeropar_gpusim SYSTEM PUBLIC
  ${ZEROPAR_GPUSIM_CUDA_ROOT}/include ${ZEROPAR_GPUSIM_NCCL_INCLUDE})
if(EXISTS ${ZEROPAR_GPUSIM_CUDA_ROOT}/include/cccl)
  target_include_directories(zeropar_gpusim SYSTEM INTERFACE
    ${ZEROPAR_GPUSIM_CUDA_ROOT}/include/cccl)
endif()
# cuDNN is simulated at the back end's own interface to it, to which programs refer only weakly.
target_include_directories(zeropar_gpusim PRIVATE ../../include)
target_link_options(zeropar_gpusim INTERFACE LINKER:--undefined=zeropar_cudnn_library)
target_link_libraries(zeropar_gpusim PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(zeropar_gpusim INTERFACE
  LINKER:--export-dynamic-symbol=cuDevicePrimaryCtxGetState)
# Optimised in every build type, because an unoptimised interpreter makes every test time out.
# PTX says where a multiply and an add are fused, so the host compiler must not.
target_compile_options(zeropar_gpusim PRIVATE
  -O2 -fopenmp-simd -ffp-contract=off -fno-math-errno -Wall -Wextra -Werror
  $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)

include(CheckCXXSourceRuns)
check_cxx_source_runs(
  "int main() { return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }"
  ZEROPAR_GPUSIM_HOST_HAS_AVX2)
if(ZEROPAR_GPUSIM_HOST_HAS_AVX2)
  target_compile_options(zeropar_gpusim PRIVATE -mavx2 -mfma)
endif()

include(executable.cmake)

if(ZEROPAR_GPUSIM_SELF_TESTS)
  add_subdirectory(tests)
endif()
