# Ranks that are processes (label `mpi`): on the CPU through MPI, and through NCCL in the simulator.
# The scripts need Open MPI's mpirun.

set(with_mpirun "")
set(in_simulator "")

if(TARGET zeropar::mpi AND MPIEXEC_EXECUTABLE)
  execute_process(COMMAND ${MPIEXEC_EXECUTABLE} --version OUTPUT_VARIABLE launcher ERROR_QUIET)
  string(REGEX MATCH "Open ?(MPI|RTE)" has_open_mpi "${launcher}")
endif()

if(TARGET zeropar_gpusim)
  zeropar_gpusim_executable(nccl_cases SOURCES gpu/nccl_cases.cu
                            LIBRARIES zeropar::headers ${zeropar_mpi_if_found} HOST_OPTIONS -O0
                            OPTIONS -I${CMAKE_CURRENT_SOURCE_DIR})
  foreach(part nccl_threads nccl_files)
    zeropar_test(gpusim.${part} ${programs}/processes_test.sh $<TARGET_FILE:nccl_cases> ${part})
    list(APPEND in_simulator gpusim.${part})
  endforeach()
  foreach(part hangs rules)
    zeropar_test(gpusim.nccl_${part} ${CMAKE_CURRENT_SOURCE_DIR}/comm/nccl_test.sh
                 $<TARGET_FILE:nccl_cases> ${part})
    list(APPEND in_simulator gpusim.nccl_${part})
  endforeach()
endif()

if(TARGET zeropar::mpi)
  add_executable(mpi_cases comm/mpi_cases.cpp)
  target_compile_options(mpi_cases PRIVATE -O0)
  target_include_directories(mpi_cases PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(mpi_cases PRIVATE zeropar::precompiled zeropar_warnings)
  zeropar_program(attach_cases comm/attach_cases.cpp LIBRARIES zeropar::precompiled)
  target_compile_options(attach_cases PRIVATE -O0)
endif()

if(has_open_mpi)
  foreach(part collectives launchers failures deadlines)
    zeropar_test(mpi.${part} ${programs}/processes_test.sh $<TARGET_FILE:mpi_cases> ${part})
    list(APPEND with_mpirun mpi.${part})
  endforeach()
  zeropar_test(mpi.attach ${programs}/attach_test.sh $<TARGET_FILE:attach_cases>)
  list(APPEND with_mpirun mpi.attach)
  if(TARGET train)
    zeropar_train_test(mpi.train train train_mpi cpu)
    zeropar_train_test(mpi.train_launchers train train_launchers cpu)
    zeropar_test(mpi.two_hosts ${programs}/two_hosts_test.sh $<TARGET_FILE:train> ${fixtures}
                 $<TARGET_FILE:mpi_cases>)
    list(APPEND with_mpirun manual.guides mpi.train mpi.train_launchers mpi.two_hosts)
    set_tests_properties(mpi.two_hosts PROPERTIES SKIP_RETURN_CODE 77)
  endif()
  if(TARGET nccl_cases)
    zeropar_test(gpusim.nccl_mpi ${programs}/processes_test.sh $<TARGET_FILE:nccl_cases> nccl_mpi)
    zeropar_gpusim_executable(simulated_cuda_trainer
                              SOURCES ${PROJECT_SOURCE_DIR}/examples/hosts/cuda_trainer.cu
                              LIBRARIES zeropar::headers zeropar::mpi HOST_OPTIONS -O0)
    zeropar_test(gpusim.cuda_trainer ${programs}/cuda_trainer_test.sh
                 $<TARGET_FILE:simulated_cuda_trainer>)
    list(APPEND with_mpirun gpusim.nccl_mpi gpusim.cuda_trainer)
    list(APPEND in_simulator gpusim.nccl_mpi gpusim.cuda_trainer)
  endif()
  if(TARGET simulated_train)
    zeropar_train_test(gpusim.train_mpi simulated_train train_mpi cuda)
    zeropar_train_test(gpusim.train_launchers simulated_train train_launchers cuda)
    list(APPEND with_mpirun gpusim.train_mpi gpusim.train_launchers)
    list(APPEND in_simulator gpusim.train_mpi gpusim.train_launchers)
  endif()
  set_property(TEST ${with_mpirun} APPEND PROPERTY LABELS mpi)
  # Open MPI never frees what its modules took, and unloads them before a leak can be traced there.
  set_property(TEST ${with_mpirun} APPEND PROPERTY ENVIRONMENT LSAN_OPTIONS=detect_leaks=0)
  set_property(TEST ${with_mpirun} APPEND PROPERTY ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
elseif(TARGET zeropar::mpi)
  message(WARNING "zeropar: no mpirun of Open MPI (openmpi-bin), so MPI is not tested")
endif()

set_property(TEST ${in_simulator} APPEND PROPERTY LABELS gpusim)
set_property(TEST ${in_simulator} APPEND PROPERTY ENVIRONMENT
             TMPDIR=${CMAKE_CURRENT_BINARY_DIR}/messages)
