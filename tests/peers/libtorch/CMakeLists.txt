# The LibTorch examples, and the adapter's tests beside them.
cmake_minimum_required(VERSION 3.25)
project(libtorch_tests CXX)
add_subdirectory(../../../examples/hosts/libtorch examples)
set_target_properties(zeropar::headers PROPERTIES SYSTEM OFF)  # so that their warnings show

add_executable(adapter_tests adapter_test.cpp)
target_compile_options(adapter_tests PRIVATE -O0)
target_include_directories(adapter_tests PRIVATE ../..)
target_link_libraries(adapter_tests PRIVATE zeropar::cpu libtorch)

# The programs that hold the adapter's names to their promise.
add_executable(api_stage_3 ../../api/v1_1/libtorch/stage_3.cpp)
target_compile_options(api_stage_3 PRIVATE -O0)
target_link_libraries(api_stage_3 PRIVATE zeropar::cpu libtorch)
if(TARGET zeropar::prebuilt_cuda)
  add_library(api_on_cuda OBJECT ../../api/v1_1/libtorch/on_cuda.cpp)
  target_link_libraries(api_on_cuda PRIVATE zeropar::prebuilt_cuda libtorch)
endif()
