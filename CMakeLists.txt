cmake_minimum_required(VERSION 3.25)
project(zeropar VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Header-only parallel training: ZeRO and tensor parallelism")

option(ZEROPAR_BUILD_EXAMPLES "Build the examples and the train program" ${PROJECT_IS_TOP_LEVEL})
option(ZEROPAR_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(ZEROPAR_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
set(ZEROPAR_ONEDNN AUTO CACHE STRING "Use oneDNN for CPU matrix products: AUTO, ON or OFF")

include(cmake/Library.cmake)

if(ZEROPAR_BUILD_EXAMPLES OR ZEROPAR_BUILD_TESTS OR ZEROPAR_BUILD_BENCHMARKS)
  include(cmake/Development.cmake)
endif()
if(ZEROPAR_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(ZEROPAR_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(ZEROPAR_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
