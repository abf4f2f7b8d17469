#!/usr/bin/env bash
# mpich_test.sh TRAIN FIXTURES TESTS_FOLDER: the tests of MPI, for a build with MPICH and under its mpirun.
set -euo pipefail
programs=$(cd "$(dirname "$0")/../programs" && pwd)
export MPIEXEC=mpirun.mpich
for part in collectives failures; do "$programs/processes_test.sh" "$3/mpi_cases" $part; done
"$programs/attach_test.sh" "$3/attach_cases"

# shellcheck source=tests/programs/checks.sh
source "$programs/checks.sh"
# shellcheck source=tests/programs/mpirun.sh
source "$programs/mpirun.sh"
write_ids
job=(--model "$2/llama_biased" --data ids.bin --seq 8 --accum 2 --steps 4 --threads 1)
for layout in "--mesh dp=4 --zero 2 --precision bf16" "--mesh dp=2,tp=2 --zero 3" "--mesh pp=2,cp=2"; do
  read -ra flags <<<"$layout"
  run threads "${job[@]}" "${flags[@]}"
  mpi 4 "$train" --metrics processes "${job[@]}" "${flags[@]}" >output || fail "mpirun -np 4 $layout"
  agree threads processes 0
done

if MPIEXEC=mpirun.openmpi mpi 2 "$train" "${job[@]}" >output 2>error; then fail "it ran under Open MPI"; fi
grep -q 'use the launcher of the MPI that the program was built with' error || fail "Open MPI: $(<error)"
echo "MPICH gives the numbers of threads"
