# Writes what cmake/Nvidia.cmake finds, for a library that exists only in the test's mock folders.
cmake_minimum_required(VERSION 3.25)
project(find_nvidia NONE)
include(${CMAKE_CURRENT_SOURCE_DIR}/../../../cmake/Nvidia.cmake)

set(CMAKE_LIBRARY_ARCHITECTURE some-linux-gnu)
set(CUDAToolkit_VERSION_MAJOR 13)
set(CUDAToolkit_INCLUDE_DIRS ${MOCKS}/toolkit/targets/some-linux/include)
set(CUDAToolkit_BIN_DIR ${MOCKS}/toolkit/bin)
zeropar_find_nvidia(MOCK mock.h mock 9.10.2 mock)
zeropar_choose_toolkit()
file(WRITE ${MOCKS}/library "${ZEROPAR_MOCK_HEADERS} ${ZEROPAR_MOCK_LIBRARY}")
file(WRITE ${MOCKS}/runtime "${CUDAToolkit_NVCC_EXECUTABLE} ${CUDA_CUDART}")
