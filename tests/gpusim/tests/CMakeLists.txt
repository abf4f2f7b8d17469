if(NOT TARGET doctest::doctest)
  find_package(doctest REQUIRED)
endif()

add_library(gpusim_program_settings INTERFACE)
target_compile_definitions(gpusim_program_settings INTERFACE CONFIGURED_AMOUNT=40)
zeropar_gpusim_executable(gpusim_program
  SOURCES program/first.cu program/second.cu program/main.cpp
  LIBRARIES gpusim_program_settings
  HOST_OPTIONS -fopenmp)

# Each file holds the doctest suite of its name.
set(suite_files
  arithmetic_test.cu
  capture_test.cpp
  cooperative_test.cu
  cublas_test.cpp
  kernel_faults_test.cu
  matrix_test.cu
  nccl_faults_test.cpp
  nccl_test.cpp
  program_test.cpp
  statistics_test.cu
  streams_test.cpp)
zeropar_gpusim_executable(gpusim_self_test
  SOURCES main.cpp ${suite_files}
  LIBRARIES doctest::doctest
  HOST_OPTIONS -O0)
target_compile_options(gpusim_self_test PRIVATE -O0 -Wall -Wextra -Werror)
set_source_files_properties(program_test.cpp PROPERTIES
  COMPILE_DEFINITIONS GPUSIM_PROGRAM="$<TARGET_FILE:gpusim_program>")
add_dependencies(gpusim_self_test gpusim_program)

# Ranks that fail on purpose leave messages behind, which should not pile up in the system's folder.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/messages)
foreach(file IN LISTS suite_files)
  string(REGEX REPLACE "_test\\..*" "" suite ${file})
  add_test(NAME gpusim.${suite} COMMAND gpusim_self_test --test-suite=${suite})
  set_tests_properties(gpusim.${suite} PROPERTIES
    LABELS gpusim TIMEOUT 60 FAIL_REGULAR_EXPRESSION "test cases: +0 "
    ENVIRONMENT TMPDIR=${CMAKE_CURRENT_BINARY_DIR}/messages)
endforeach()
