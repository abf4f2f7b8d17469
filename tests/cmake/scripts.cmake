# What a user runs first, on machines that mock programs imitate.

zeropar_test(architectures ${CMAKE_COMMAND} -DMOCKS=${CMAKE_CURRENT_BINARY_DIR}/architecture_mocks
             -P ${CMAKE_CURRENT_SOURCE_DIR}/packaging/architectures.cmake)

if(TARGET zeropar::cuda)
  zeropar_test(first_run ${CMAKE_CURRENT_SOURCE_DIR}/packaging/first_run.sh ${CMAKE_COMMAND}
               ${CUDAToolkit_NVCC_EXECUTABLE})
  # Its build folder must find the same NCCL, since the mock for Python knows no wheels.
  cmake_path(GET ZEROPAR_NCCL_HEADERS PARENT_PATH nccl_home)
  set_tests_properties(first_run PROPERTIES ENVIRONMENT NCCL_HOME=${nccl_home})
endif()

if(TARGET simulated_train)
  zeropar_test(gpusim.phases python3 ${CMAKE_CURRENT_SOURCE_DIR}/gpu/phases_test.py
               $<TARGET_FILE:simulated_train> $<TARGET_FILE:simulated_tests>)
  set_tests_properties(gpusim.phases PROPERTIES LABELS gpusim)
endif()
