#!/usr/bin/env bash
# train_mpi_test.sh TRAIN FIXTURES cpu|cuda: `train` under mpirun, against ranks that are threads.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/programs/checks.sh
source "$here/checks.sh"
# shellcheck source=tests/programs/mpirun.sh
source "$here/mpirun.sh"

# The number of processes, and their flags.
cpu_layouts=(
  "2 --mesh dp=2 --zero 0"
  "2 --mesh tp=2"
  "4 --mesh dp=4 --zero 2"
  "4 --mesh dp=2,tp=2 --zero 3"
  "4 --mesh dp=2,tp=2 --zero 1 --precision bf16"
  "4 --mesh dp=2,pp=2 --zero 3 --schedule zero-bubble"
  "4 --mesh tp=2,cp=2 --sequence-parallel"
  "4 --mesh pp=2,cp=2 --context all2all"
)
cuda_layouts=(
  "2 --mesh dp=2 --zero 3"
  "4 --mesh dp=2,tp=2 --zero 2"
  "4 --mesh pp=2,cp=2 --zero 1"
)

write_ids
job=(--model "$2/llama_biased" --data ids.bin --seq 8 --accum 2 --threads 1)

# MPI sums in the order that threads do, so the CPU's numbers are equal.
layouts=("${cpu_layouts[@]}") tolerance=0
if [[ $3 == cuda ]]; then layouts=("${cuda_layouts[@]}") tolerance=1e-4; fi
for layout in "${layouts[@]}"; do
  read -r -a flags <<<"$layout"
  [[ $layout == *--precision* ]] || flags+=(--precision fp32)
  run threads "${job[@]}" --steps 6 --backend cpu "${flags[@]:1}"
  mpi "${flags[0]}" "$train" --metrics processes "${job[@]}" --steps 6 --backend "$3" "${flags[@]:1}" \
    >output || fail "mpirun -np $layout"
  [[ $(grep -c '^Llama of' output) == 1 ]] || fail "each process of $layout ran a job of its own"
  agree threads processes $tolerance
done

# A signal to one process makes all save at the same step. Threads go on from there.
: >endless
# shellcheck disable=SC2016 # for the shell of each process
TERM=xterm mpi 4 sh -c 'echo $$ >pid.$OMPI_COMM_WORLD_RANK; exec "$@"' sh "$train" --metrics endless "${job[@]}" \
  --backend "$3" --precision fp32 --mesh dp=2,tp=2 --zero 3 --steps 100000000 --save saved >output 2>error &
while (($(wc -l <endless) < 3)) && kill -0 $!; do sleep 0.1; done
kill -TERM "$(<pid.3)"
status=0
wait $! || status=$?
((status == 143)) || fail "SIGTERM gave the status $status: $(<error)"
if grep -q $'\e' output; then fail "the log has a terminal's escape codes"; fi
steps=$(wc -l <endless)
[[ $(ls saved) == "000001-step-$steps" ]] || fail "after $steps steps it saved $(ls saved)"
run endless "${job[@]}" --backend cpu --micro-batch 2 --steps $((steps + 2)) --resume saved
[[ $(field step endless | tail -1) == $((steps + 2)) ]] || fail "the resumed run has other steps"

# A process that is killed in the middle of training ends the job, well before the deadline.
: >endless
# shellcheck disable=SC2016 # for the shell of each process
mpi 4 sh -c 'echo $$ >pid.$OMPI_COMM_WORLD_RANK; exec "$@"' sh "$train" --metrics endless "${job[@]}" \
  --backend "$3" --mesh dp=2,tp=2 --zero 3 --steps 100000000 --deadline 60 >/dev/null 2>error &
while (($(wc -l <endless) < 3)) && kill -0 $!; do sleep 0.1; done
kill -9 "$(<pid.2)"
killed=$SECONDS
if wait $!; then fail "the job succeeded without rank 2"; fi
((SECONDS - killed < 60)) || fail "the job outlived its deadline"
grep -q 'rank 2' error || fail "nothing named rank 2: $(<error)"
# mpirun returns once it has signalled the others, which may take a moment more to go.
for file in pid.*; do
  while state=$(cut -d' ' -f3 "/proc/$(<"$file")/stat" 2>/dev/null) && [[ $state != [ZX] ]]; do
    ((SECONDS - killed < 60)) || fail "process ${file#pid.} outlived the deadline"
    sleep 0.1
  done
done
echo passed
