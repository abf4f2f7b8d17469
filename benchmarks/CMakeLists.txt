set(BENCHMARK_ENABLE_TESTING OFF)
set(BENCHMARK_ENABLE_INSTALL OFF)
zeropar_development_dependency(benchmark google/benchmark v1.7.1)

zeropar_program(micro_benchmarks kernels.cpp collectives.cpp LIBRARIES benchmark::benchmark_main)
