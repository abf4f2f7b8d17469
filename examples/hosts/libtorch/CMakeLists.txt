# cmake -S . -B build -DCMAKE_PREFIX_PATH=<the folder with LibTorch's include and lib>
cmake_minimum_required(VERSION 3.25)
project(libtorch_host CXX)

# By file, since the CMake package of a LibTorch with CUDA demands a matching toolkit.
find_path(TORCH_HEADERS torch/library.h PATH_SUFFIXES include REQUIRED)
find_library(TORCH_CPU torch_cpu REQUIRED)
find_library(TORCH_CORE c10 REQUIRED)
find_library(TORCH_CUDA torch_cuda)
find_library(TORCH_CORE_CUDA c10_cuda)
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE ${TORCH_HEADERS} ${TORCH_HEADERS}/torch/csrc/api/include)
target_link_libraries(libtorch INTERFACE ${TORCH_CPU} ${TORCH_CORE})

include(CheckLanguage)
check_language(CUDA)
if(TORCH_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "")  # Newer GPUs compile its PTX.
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)            # as torch has it
  enable_language(CUDA)
  # A program has one copy of each NVIDIA library, and torch's wheel needs those that came with it.
  file(REAL_PATH ${TORCH_HEADERS}/../../nvidia wheels)
  if(EXISTS ${wheels}/nccl)
    set(ENV{NCCL_HOME} ${wheels}/nccl)
    file(GLOB CMAKE_BUILD_RPATH ${wheels}/*/lib)
  endif()
endif()

set(ZEROPAR_ONEDNN OFF)  # torch runs the layers.
set(ZEROPAR_CUDNN OFF)
add_subdirectory(../../.. zeropar)

if(TARGET zeropar::mpi)
  add_executable(libtorch_trainer trainer.cpp)
  target_link_libraries(libtorch_trainer PRIVATE zeropar::cpu zeropar::mpi libtorch)
endif()

if(TARGET zeropar::prebuilt_cuda)
  add_executable(libtorch_cuda_trainer cuda_trainer.cpp)
  target_link_libraries(libtorch_cuda_trainer PRIVATE zeropar::prebuilt_cuda libtorch ${TORCH_CORE_CUDA})
  # Nothing names torch's CUDA kernels, which register themselves when they are loaded.
  target_link_options(libtorch_cuda_trainer PRIVATE "LINKER:--push-state,--no-as-needed,${TORCH_CUDA},--pop-state")
endif()
