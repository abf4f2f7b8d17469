set(DOCTEST_NO_INSTALL ON)
zeropar_header_dependency(doctest doctest/doctest.h doctest/doctest v2.4.11)

# Every test has a time limit, so that a hang fails.
function(zeropar_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

set(programs ${CMAKE_CURRENT_SOURCE_DIR}/programs)
set(fixtures ${CMAKE_CURRENT_SOURCE_DIR}/fixtures)
add_library(test_settings INTERFACE)
target_include_directories(test_settings INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(test_settings INTERFACE DOCTEST_CONFIG_SUPER_FAST_ASSERTS
                           ZEROPAR_FIXTURES="${fixtures}")
target_link_libraries(test_settings INTERFACE doctest::doctest zeropar_warnings)

add_library(test_main STATIC support/main.cpp)
target_compile_options(test_main PRIVATE -O0)
target_link_libraries(test_main PUBLIC test_settings)
if(ZEROPAR_SANITIZE STREQUAL "thread")
  target_sources(test_main PRIVATE support/visible_aio.cpp)
endif()

# ---- The library on the CPU. Tests are unoptimised and joined, since compiling is most of their time.

add_library(cpu_instances OBJECT support/instances.cpp)
target_compile_options(cpu_instances PRIVATE -O0)
target_link_libraries(cpu_instances PRIVATE zeropar::cpu test_settings)

# The sources make an archive that follows the kernels, so that the linker keeps the kernels'
# optimised copies of inline functions.
function(zeropar_unoptimised_program name)
  add_library(${name}_units STATIC ${ARGN})
  target_compile_options(${name}_units PRIVATE -O0)
  target_link_libraries(${name}_units PRIVATE zeropar::cpu test_settings)
  zeropar_program(${name} $<TARGET_OBJECTS:zeropar_kernels> $<TARGET_OBJECTS:cpu_instances>
                  LIBRARIES "$<LINK_LIBRARY:WHOLE_ARCHIVE,${name}_units>")
endfunction()

function(zeropar_suite name program suite)
  zeropar_test(${name} ${program} --test-suite=${suite})
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endfunction()

function(zeropar_joined_tests file)
  file(GLOB sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS ${ARGN})
  list(REMOVE_ITEM sources train/allocation_test.cpp)
  zeropar_joined(${file} support/instances.hpp ${sources})
endfunction()

find_path(ZEROPAR_DLPACK_HEADERS dlpack/dlpack.h)
if(ZEROPAR_DLPACK_HEADERS)
  set(interop_tests interop/*_test.cpp)
endif()
zeropar_joined_tests(part_tests.cpp core/*_test.cpp comm/*_test.cpp tensor/*_test.cpp ops/*_test.cpp
                     nn/*_test.cpp optim/*_test.cpp zero/*_test.cpp pipeline/*_test.cpp
                     io/*files_test.cpp train/embedding/*_test.cpp ${interop_tests})
zeropar_joined_tests(model_tests.cpp models/*_test.cpp train/*_test.cpp train/planner/*_test.cpp
                     support/fitting.cpp support/gpts.cpp support/llamas.cpp)
zeropar_joined_tests(algebra_tests.cpp algebra/*_test.cpp)
zeropar_joined_tests(family_tests.cpp families/*_test.cpp)
zeropar_joined_tests(kernel_tests.cpp backend/cpu/*_test.cpp)
set_source_files_properties(kernel_tests.cpp PROPERTIES COMPILE_OPTIONS -O1)  # for their references
zeropar_unoptimised_program(cpu_tests algebra_tests.cpp family_tests.cpp kernel_tests.cpp
                            model_tests.cpp part_tests.cpp)
target_compile_definitions(cpu_tests_units PRIVATE ZEROPAR_DOCS="${PROJECT_SOURCE_DIR}/docs")
target_link_libraries(cpu_tests PRIVATE test_main)
foreach(suite core backend comm tensor ops algebra nn optim zero pipeline io train deepspeed embedding planner
        layouts models families variants variant_layouts)
  zeropar_suite(${suite} cpu_tests ${suite})
  if(NOT suite MATCHES "layouts|planner|families|variants")
    set_tests_properties(${suite} PROPERTIES LABELS quick)
  endif()
endforeach()

# Checkpoints have a program of their own, because it forks, and replaces the allocator and the C
# library's file calls.
zeropar_joined_tests(checkpoint_tests.cpp io/checkpoint_*_test.cpp train/checkpoints/*_test.cpp
                     support/checkpoints.cpp)
zeropar_unoptimised_program(checkpoint_tests checkpoint_tests.cpp support/file_calls.cpp)
target_link_libraries(checkpoint_tests PRIVATE test_main ${CMAKE_DL_LIBS})
if(ZEROPAR_SANITIZE STREQUAL "thread")  # whose own operator new cannot be replaced
  target_link_options(checkpoint_tests PRIVATE -fno-sanitize-link-c++-runtime)
endif()
foreach(suite format sizes damage kills memory resume saver)
  zeropar_suite(checkpoints.${suite} checkpoint_tests ${suite})
endforeach()

# So has this, which counts allocations, and therefore does without oneDNN.
add_executable(allocation_test train/allocation_test.cpp)
target_compile_options(allocation_test PRIVATE -O0)
target_link_libraries(allocation_test PRIVATE zeropar::headers test_main)
zeropar_test(no_allocation allocation_test)

include(cmake/compile.cmake)
include(cmake/programs.cmake)
if(TARGET zeropar::cuda)
  include(cmake/gpu.cmake)
endif()
include(cmake/mpi.cmake)
include(cmake/consumers.cmake)
include(cmake/scripts.cmake)
include(cmake/fuzz.cmake)
include(cmake/sanitizers.cmake)

# ctest starts the longest first.
foreach(test gpusim.back_end gpusim.train_processes layouts variant_layouts)
  if(TEST ${test})
    set_tests_properties(${test} PROPERTIES COST 100)
  endif()
endforeach()
