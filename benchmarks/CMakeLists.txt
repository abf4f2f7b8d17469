set(BENCHMARK_ENABLE_TESTING OFF)
set(BENCHMARK_ENABLE_INSTALL OFF)
zeropar_development_dependency(benchmark google/benchmark v1.7.1)

add_compile_options(${ZEROPAR_UNTIMED_FLAGS})

zeropar_program(micro_benchmarks kernels.cpp collectives.cpp
                LIBRARIES zeropar::precompiled benchmark::benchmark_main)

zeropar_program(mpi_collectives mpi_collectives.cpp LIBRARIES zeropar::precompiled)

zeropar_program(product_floor product_floor.cpp LIBRARIES zeropar::precompiled)

zeropar_program(pipeline_schedules pipeline.cpp LIBRARIES zeropar::precompiled)

zeropar_program(update_bandwidth update_bandwidth.cpp LIBRARIES zeropar::precompiled)

zeropar_program(disk_update disk_update.cpp LIBRARIES zeropar::precompiled)

zeropar_program(algebra_bandwidth algebra_bandwidth.cpp LIBRARIES zeropar::precompiled)

zeropar_program(window_cost window_cost.cpp LIBRARIES zeropar::precompiled)

zeropar_program(checkpoint_benchmark checkpoint.cpp LIBRARIES zeropar::precompiled)

zeropar_program(abstraction_time abstraction/time.cpp LIBRARIES zeropar::precompiled)
zeropar_program(abstraction_calls abstraction/calls.cpp LIBRARIES zeropar::precompiled)
target_compile_options(abstraction_calls PRIVATE -O0)
if(ZEROPAR_BUILD_TESTS)
  zeropar_test(same_calls_as_by_hand abstraction_calls)
endif()

# Counts from the simulator; cuda/without_gpu.sh builds and runs them.
if(TARGET simulated_scenarios)
  set(counting kernel_traffic portable_traffic attention_conflicts)
  foreach(program ${counting})
    zeropar_gpusim_executable(${program} SOURCES cuda/${program}.cu LIBRARIES simulated_attention
                              HOST_OPTIONS -O0 OPTIONS -include ${zeropar_attention}.hpp)
  endforeach()
  add_executable(step_counts cuda/step_counts.cpp)
  target_compile_options(step_counts PRIVATE -O0)
  target_link_libraries(step_counts PRIVATE gpu_tests_host simulated_scenarios)
  set_target_properties(${counting} step_counts PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
