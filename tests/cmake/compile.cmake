# What must and must not compile.

set(compile ${CMAKE_CURRENT_SOURCE_DIR}/compile)

# g++ takes a precompiled header that it meets on its search path.
set(precompiled ${CMAKE_CURRENT_BINARY_DIR}/precompiled)
set(header ${PROJECT_SOURCE_DIR}/include/zeropar/training.hpp)
set(output ${precompiled}/zeropar/training.hpp.gch)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  file(MAKE_DIRECTORY ${precompiled}/zeropar)
  add_custom_command(OUTPUT ${output} DEPFILE ${output}.d VERBATIM
    COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -w -I${PROJECT_SOURCE_DIR}/include -x c++-header
      -MD -MF ${output}.d -MT ${output} ${header} -o ${output})
  add_custom_target(header_for_mistakes ALL DEPENDS ${output})
endif()

set(mistakes ${compile}/mistakes.cpp)
set(syntax_check ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${precompiled}
    -I${PROJECT_SOURCE_DIR}/include)
zeropar_test(no_mistake ${syntax_check} ${mistakes})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${mistakes})
file(STRINGS ${mistakes} cases REGEX "if MISTAKE == ")
list(LENGTH cases case_count)
foreach(mistake RANGE 1 ${case_count})
  zeropar_test(mistake_${mistake} ${compile}/expect_one_error.sh ${mistakes} ${mistake} ${syntax_check})
endforeach()

add_library(stage_1_code OBJECT compile/one_stage.cpp)
target_compile_options(stage_1_code PRIVATE -O0 "SHELL:-include zeropar/backend/cpu/precompiled.hpp")
target_link_libraries(stage_1_code PRIVATE zeropar::cpu zeropar_warnings)
zeropar_test(stage_code ${compile}/stage_code.sh $<TARGET_OBJECTS:stage_1_code>
             $<TARGET_OBJECTS:cpu_instances>)
zeropar_test(units.openmp ${compile}/unit_settings.sh ${CMAKE_CXX_COMPILER} openmp -fopenmp)
zeropar_test(units.onednn ${compile}/unit_settings.sh ${CMAKE_CXX_COMPILER} onednn -DZEROPAR_WITH_ONEDNN)
zeropar_test(layering ${compile}/layering.sh ${PROJECT_SOURCE_DIR}/include/zeropar)

# The manual's code. MPI's flags are spelled out, since this is no target.
set(mpi_flags "")
if(TARGET zeropar::mpi)
  find_package(MPI QUIET COMPONENTS CXX)  # for its variables
  list(TRANSFORM MPI_CXX_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE mpi_flags)
  list(APPEND mpi_flags -DZEROPAR_WITH_MPI)
  zeropar_test(units.mpi ${compile}/unit_settings.sh ${CMAKE_CXX_COMPILER} mpi ${mpi_flags})
endif()
zeropar_test(manual ${CMAKE_CURRENT_SOURCE_DIR}/docs/check.sh ${CMAKE_CXX_COMPILER} ${mpi_flags})

get_directory_property(tests TESTS)
list(FILTER tests INCLUDE REGEX "mistake|^manual$|^units")
set_tests_properties(${tests} PROPERTIES LABELS compiles)
