if(NOT TARGET doctest::doctest)
  find_package(doctest REQUIRED)
endif()

zeropar_gpusim_executable(gpusim_self_test
  SOURCES
    arithmetic_test.cu
    cooperative_test.cu
    main.cpp
    matrix_test.cu
  LIBRARIES doctest::doctest)
target_compile_options(gpusim_self_test PRIVATE -O0 -Wall -Wextra -Werror)

foreach(suite arithmetic cooperative matrix)
  add_test(NAME gpusim.${suite} COMMAND gpusim_self_test --test-suite=${suite})
  set_tests_properties(gpusim.${suite} PROPERTIES
    LABELS gpusim TIMEOUT 60 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endforeach()
