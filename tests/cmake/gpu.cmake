# The CUDA back end's tests. The same sources are built twice: by nvcc for real GPUs (label `gpu`,
# skipped where there are too few), and by clang for the simulator (label `gpusim`).

set(ZEROPAR_GPUSIM AUTO CACHE STRING "Run the CUDA tests in the simulator: AUTO, ON or OFF")
option(ZEROPAR_JOIN_GPU_TESTS "Compile gpu_tests as one unit, which is quicker on few cores" ON)

file(GLOB kernel_tests RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS backend/cuda/*_test.cu)
zeropar_joined(cuda_kernel_tests.cu ${kernel_tests})
set(nvcc_tests gpu/on_gpu.cu gpu/algebra_test.cu gpu/embedding_test.cu ${kernel_tests})
if(ZEROPAR_JOIN_GPU_TESTS)
  zeropar_joined(cuda_tests.cu ${nvcc_tests})
  set(nvcc_tests cuda_tests.cu)
endif()
zeropar_joined(gpu_tests_host.cpp gpu/axes_test.cpp gpu/checkpoint_test.cpp gpu/cudnn_test.cpp
               gpu/families_test.cpp gpu/fusion_test.cpp gpu/offload_test.cpp gpu/on_cpu.cpp
               gpu/planner_test.cpp gpu/training_test.cpp gpu/variants_test.cpp)
set(two_processes ${CMAKE_CURRENT_SOURCE_DIR}/gpu/two_processes.sh)

add_library(gpu_tests_host OBJECT gpu_tests_host.cpp)
target_compile_options(gpu_tests_host PRIVATE -O0)
target_link_libraries(gpu_tests_host PUBLIC zeropar::headers test_settings)

# zeropar_cuda_train_tests(LABEL PROGRAM RESULT) appends the tests' names to RESULT.
function(zeropar_cuda_train_tests label program result)
  foreach(ranks processes threads)
    zeropar_train_test(${label}.train_${ranks} ${program} train_cuda ${ranks})
    list(APPEND ${result} ${label}.train_${ranks})
  endforeach()
  foreach(script train_config train_long_run train_variants check)
    zeropar_train_test(${label}.${script} ${program} ${script} cuda)
    list(APPEND ${result} ${label}.${script})
  endforeach()
  zeropar_train_test(${label}.train_attention ${program} train_attention ${label})
  set(packing -k would_alone -k so_does_each)
  set(tuning -k one_rank -k a_resume -k generation)
  set(memory -k resumes -k killed)
  foreach(script packing tuning memory)
    zeropar_test(${label}.train_${script} python3 -B ${programs}/train_${script}_test.py
                 $<TARGET_FILE:${program}> ${fixtures} cuda ${${script}})
  endforeach()
  list(APPEND ${result} ${label}.train_attention ${label}.train_packing ${label}.train_tuning
       ${label}.train_memory)
  return(PROPAGATE ${result})
endfunction()

if(NOT ZEROPAR_SANITIZE)  # nvcc's units would not be instrumented
  add_executable(gpu_tests ${nvcc_tests} gpu/main.cpp)
  target_compile_options(gpu_tests PRIVATE $<IF:$<COMPILE_LANGUAGE:CUDA>,-Xcompiler=-O0,-O0>)
  target_link_libraries(gpu_tests PRIVATE gpu_tests_host cuda_with_attention)
  # A fault spoils the rest of its process, so each file of kernel tests has a process of its own.
  foreach(file IN LISTS kernel_tests)
    string(REGEX REPLACE ".*/(.*)_test.cu" "gpu.kernels.\\1" test ${file})
    zeropar_test(${test} gpu_tests 1 --source-file=*${file} --test-suite-exclude=nccl)
    set_tests_properties(${test} PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 ")
    list(APPEND on_hardware ${test})
  endforeach()
  zeropar_test(gpu.one gpu_tests 1 --source-file-exclude=*backend/cuda/* --test-suite-exclude=nccl)
  zeropar_test(gpu.four gpu_tests 4 --test-suite=nccl)
  zeropar_test(gpu.processes ${two_processes} $<TARGET_FILE:gpu_tests>)
  list(APPEND on_hardware gpu.one gpu.four gpu.processes)
endif()
if(TARGET train)
  zeropar_cuda_train_tests(gpu train of_train)
endif()
set_property(TEST ${of_train} PROPERTY LABELS train)  # These are a phase of their own in gpu/phases.sh.
set_property(TEST ${on_hardware} ${of_train} APPEND PROPERTY LABELS gpu)
set_tests_properties(${on_hardware} ${of_train} PROPERTIES SKIP_RETURN_CODE 77 RESOURCE_LOCK gpus)

if(TARGET zeropar_cudnn AND NOT ZEROPAR_SANITIZE)
  add_library(empty_driver SHARED cudnn/empty_driver.cpp)
  set_target_properties(empty_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                        LIBRARY_OUTPUT_DIRECTORY empty_driver)
  add_executable(cudnn_plans cudnn/plans.cpp)
  target_compile_options(cudnn_plans PRIVATE -O0)
  target_link_libraries(cudnn_plans PRIVATE zeropar_cudnn zeropar::headers CUDA::toolkit test_settings)
  add_dependencies(cudnn_plans empty_driver)
  zeropar_test(cudnn.plans cudnn_plans)
  set_tests_properties(cudnn.plans PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT_MODIFICATION
                       LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:empty_driver>)
  foreach(name CUDAToolkit_NVCC_EXECUTABLE ZEROPAR_NCCL_HEADERS ZEROPAR_NCCL_LIBRARY
               ZEROPAR_CUDNN_HEADERS ZEROPAR_CUDNN_LIBRARY)
    list(APPEND nvidia_paths -D${name}=${${name}})
  endforeach()
  zeropar_test(cudnn.find ${CMAKE_CURRENT_SOURCE_DIR}/packaging/find_cudnn.sh -G${CMAKE_GENERATOR}
               ${nvidia_paths})
endif()

find_program(ZEROPAR_GPUSIM_CLANG clang++-22)
if(NOT ZEROPAR_GPUSIM)
  return()
elseif(ZEROPAR_GPUSIM STREQUAL "AUTO" AND NOT ZEROPAR_GPUSIM_CLANG)
  message(WARNING "zeropar: no clang++-22, so the CUDA back end is not tested in the simulator")
  return()
endif()

cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit)
set(ZEROPAR_GPUSIM_CUDA_ROOT ${toolkit} CACHE PATH "")
set(ZEROPAR_GPUSIM_NCCL_INCLUDE ${ZEROPAR_NCCL_HEADERS} CACHE PATH "")
add_subdirectory(gpusim)

zeropar_gpusim_library(simulated_attention SOURCES ${zeropar_attention}.cu
                       LIBRARIES zeropar::headers HOST_OPTIONS -O0)
set(shared_attention -include ${zeropar_attention}.hpp)
zeropar_joined(cuda_scenarios.cu gpu/on_gpu.cu gpu/algebra_test.cu gpu/embedding_test.cu)
zeropar_gpusim_library(simulated_scenarios SOURCES ${CMAKE_CURRENT_BINARY_DIR}/cuda_scenarios.cu
                       LIBRARIES simulated_attention test_settings HOST_OPTIONS -O0
                       OPTIONS ${shared_attention})
zeropar_joined(simulated_tests_host.cpp gpu/simulated_cudnn_test.cpp gpu/simulated_test.cpp)
zeropar_gpusim_executable(simulated_tests SOURCES ${CMAKE_CURRENT_BINARY_DIR}/cuda_kernel_tests.cu
                          gpu/main.cpp ${CMAKE_CURRENT_BINARY_DIR}/simulated_tests_host.cpp
                          LIBRARIES gpu_tests_host simulated_scenarios HOST_OPTIONS -O1
                          OPTIONS ${shared_attention})
target_compile_options(simulated_tests PRIVATE -O0)
zeropar_test(gpusim.back_end ${CMAKE_CURRENT_SOURCE_DIR}/gpu/every_kernel.sh
             $<TARGET_FILE:simulated_tests> ${PROJECT_SOURCE_DIR}/include)
zeropar_test(gpusim.processes ${two_processes} $<TARGET_FILE:simulated_tests>)
zeropar_test(gpusim.processes_on_one_gpu ${CMAKE_COMMAND} -E env GPUSIM_DEVICES=1
             ${two_processes} $<TARGET_FILE:simulated_tests>)
zeropar_gpusim_executable(simulated_prebuilt SOURCES gpu/prebuilt_test.cpp
                          ${PROJECT_SOURCE_DIR}/cmake/precompiled/cuda_optimizer.cu
                          LIBRARIES zeropar::headers test_main HOST_OPTIONS -O0)
target_compile_definitions(simulated_prebuilt PRIVATE ZEROPAR_PREBUILT_CUDA)
target_compile_options(simulated_prebuilt PRIVATE -O0)
zeropar_test(gpusim.prebuilt simulated_prebuilt)
if(TARGET cuda_trainer)  # Both attach to NCCL, the first in a CUDA file and the second in a plain one.
  zeropar_test(units.attach ${CMAKE_CXX_COMPILER} -r -o mixed_attach.o $<TARGET_OBJECTS:cuda_trainer>
               $<TARGET_OBJECTS:api_prebuilt>)
  set_tests_properties(units.attach PROPERTIES PASS_REGULAR_EXPRESSION "attaches_to_nccl_must_be_cuda.*TLS")
endif()
set(simulated gpusim.back_end gpusim.processes gpusim.processes_on_one_gpu gpusim.prebuilt)
if(TARGET train)
  zeropar_gpusim_library(simulated_train_cuda SOURCES ${PROJECT_SOURCE_DIR}/examples/train/cuda.cu
                         ${PROJECT_SOURCE_DIR}/examples/train/check/cuda.cu
                         LIBRARIES simulated_attention zeropar::cpu ${zeropar_mpi_if_found}
                         HOST_OPTIONS -O0 -fopenmp OPTIONS ${shared_attention})
  add_executable(simulated_train)
  target_link_libraries(simulated_train PRIVATE train_host simulated_train_cuda)
  zeropar_cuda_train_tests(gpusim simulated_train simulated)
  zeropar_train_test(gpusim.trace simulated_train trace cuda)
  zeropar_train_test(gpusim.check_faults simulated_train check_faults)
  list(APPEND simulated gpusim.trace gpusim.check_faults)
endif()
# Ranks that fail on purpose leave their messages behind.
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/messages)
set_tests_properties(${simulated} PROPERTIES LABELS gpusim
                     ENVIRONMENT TMPDIR=${CMAKE_CURRENT_BINARY_DIR}/messages)
