# The LibTorch examples, and the adapter's tests beside them.
cmake_minimum_required(VERSION 3.25)
project(libtorch_tests CXX)
add_subdirectory(../../../examples/hosts/libtorch examples)
set_target_properties(zeropar::headers PROPERTIES SYSTEM OFF)  # so that their warnings show

add_executable(adapter_tests adapter_test.cpp)
target_compile_options(adapter_tests PRIVATE -O0)
target_include_directories(adapter_tests PRIVATE ../..)
target_link_libraries(adapter_tests PRIVATE zeropar::cpu libtorch)
