# The code that runs on several threads, under each sanitizer: the communicator, the loader and the
# saver. tests/run.sh --sanitize does the same for far more.

option(ZEROPAR_QUICK_SANITIZERS "Run some tests under ASan, UBSan and TSan too" OFF)
if(NOT ZEROPAR_QUICK_SANITIZERS)
  return()
endif()

zeropar_joined(threaded_tests.cpp comm/threads_test.cpp train/loader_test.cpp
               train/checkpoints/saver_test.cpp support/checkpoints.cpp support/file_calls.cpp)
foreach(kinds address,undefined thread)
  string(REGEX MATCH "^[a-z]+" name ${kinds})
  zeropar_sanitizer_flags(flags ${kinds})
  # It precedes the kernels, so that the linker keeps its instrumented copies of inline functions.
  add_library(${name}_unit OBJECT threaded_tests.cpp)
  target_compile_options(${name}_unit PRIVATE -O0 ${flags} -g0)
  target_compile_definitions(${name}_unit PRIVATE ZEROPAR_NO_INSTANCES)
  target_link_libraries(${name}_unit PRIVATE zeropar::cpu test_settings)
  zeropar_program(${name}_tests $<TARGET_OBJECTS:${name}_unit> $<TARGET_OBJECTS:zeropar_kernels>
                  LIBRARIES test_main ${CMAKE_DL_LIBS})
  target_link_options(${name}_tests PRIVATE -fsanitize=${kinds})
  # Older runtimes cannot place their shadow memory in a widely randomised address space.
  zeropar_test(sanitized.${name} setarch -R $<TARGET_FILE:${name}_tests>)
  set_tests_properties(sanitized.${name} PROPERTIES ENVIRONMENT
    "OMP_NUM_THREADS=1;TSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/support/thread_suppressions.txt")
endforeach()
