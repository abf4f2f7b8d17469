#!/usr/bin/env bash
# What can be said of the CUDA back end's speed with no GPU, as tables: memory traffic, bank
# conflicts and calls per step from the simulator, and registers from ptxas. Fails on a missed limit.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

install_packages "${test_packages[@]}" "${simulator_packages[@]}"
configure -DZEROPAR_BUILD_TESTS=ON -DZEROPAR_BUILD_BENCHMARKS=ON -DZEROPAR_CUDA=ON -DZEROPAR_GPUSIM=ON
"$root/benchmarks/cuda/spills.sh" "$(sed -n 's/^CUDAToolkit_NVCC_EXECUTABLE:[A-Z]*=//p' "$build/CMakeCache.txt")" \
  >"$build/spills.md" & # it takes longest, and one core
spills=$!
programs=(kernel_traffic portable_traffic attention_conflicts step_counts)
build_targets "${programs[@]}"
for program in "${programs[@]}"; do
  "$build/benchmarks/$program"
  echo
done
status=0
wait $spills || status=$?
cat "$build/spills.md"
exit $status
