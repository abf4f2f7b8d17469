#!/usr/bin/env bash
# train_launchers_test.sh TRAIN FIXTURES cpu|cuda: what `train` makes of launchers' variables, and
# --mesh auto. tests/launchers/ has the same under the real programs.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/programs/checks.sh
source "$here/checks.sh"
# shellcheck source=tests/programs/mpirun.sh
source "$here/mpirun.sh"

write_ids
job=(--model "$2/llama_biased" --data ids.bin --seq 8 --steps 3 --threads 1 --precision fp32 --backend "$3")
export TMPDIR=$PWD
tolerance=1e-4

# ran_on MESH [METRICS_FILE]: one job, and not one for each process, has run, with the numbers of threads.
ran_on() {
  [[ $(grep -c '^mesh ' output) == 1 && $(<output) == *"mesh $1,"* ]] || fail "not on $1: $(<output)"
  if (($# > 1)); then agree threads "$2" $tolerance; fi
}

# by_mpirun COUNT METRICS_FILE ARGS...
by_mpirun() { mpi "$1" "$train" --metrics "${@:2}" >output || fail "mpirun -np $*"; }

# two_with VARIABLE... -- METRICS_FILE ARGS...: two processes, whose numbers replace each @.
two_with() {
  local variables=() pids=() p
  while [[ $1 != -- ]]; do variables+=("$1") && shift; done
  : >output
  for p in 0 1; do
    env "${variables[@]//@/$p}" "$train" --metrics "${@:2}" >>output &
    pids+=($!)
  done
  for p in "${pids[@]}"; do wait "$p" || fail "${variables[*]} train $*"; done
}

run threads "${job[@]}" --mesh dp=2
by_mpirun 2 plain "${job[@]}" --local_rank=0
ran_on dp=2,tp=1 plain
by_mpirun 4 remaining "${job[@]}" --mesh tp=2 --save run
ran_on dp=2,tp=2 remaining
by_mpirun 2 fewer --resume run --steps 4
ran_on dp=1,tp=2
grep -q ' 2 samples of 8 tokens per step' output || fail "the global batch changed: $(<output)"
RANK=0 WORLD_SIZE=3 by_mpirun 2 pod "${job[@]}"
ran_on dp=2,tp=1 pod

# A PMI that tells no local rank, as under Flux.
# shellcheck disable=SC2016 # for the shell of each process
mpi 2 sh -c 'export PMI_RANK=$OMPI_COMM_WORLD_RANK PMI_SIZE=2; unset OMPI_COMM_WORLD_SIZE; exec "$@"' sh \
  "$train" --metrics flux "${job[@]}" >output || fail "a PMI with no local rank"
ran_on dp=2,tp=1 flux

shell=(SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=4242)
env "${shell[@]}" "$train" "${job[@]}" >output
ran_on dp=1,tp=1
env "${shell[@]}" PMI_RANK=0 PMI_SIZE=4 "$train" "${job[@]}" >output
ran_on dp=1,tp=1
# That shell's PMI does not hide a step that is started from it.
SLURM_PROCID=1 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=2 PMI_RANK=0 PMI_SIZE=1 refuses "2 processes" "${job[@]}"
RANK=1 LOCAL_RANK=1 WORLD_SIZE=4 run none "${job[@]}" --launcher none --mesh dp=2
agree threads none 0

torchrun=(RANK=@ WORLD_SIZE=2 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none)
two_with "${torchrun[@]}" LOCAL_RANK=@ LOCAL_WORLD_SIZE=2 -- one_host "${job[@]}"
ran_on dp=2,tp=1 one_host
if [[ $3 == cuda ]]; then
  two_with "${torchrun[@]}" LOCAL_RANK=@ LOCAL_WORLD_SIZE=1 -- two_hosts "${job[@]}" --save shared
  ran_on dp=2,tp=1 two_hosts
  two_with RANK=@ WORLD_SIZE=2 -- pods "${job[@]}" --rendezvous meet
  ran_on dp=2,tp=1 pods
  [[ -z $(find . -name '*.mail' -o -name '*.asks' -o -name '*.gets') ]] || fail "the meetings left files"
fi

# ---- --mesh auto

chosen() { sed -n 's/^--mesh auto chose: //p' output; }
run global "${job[@]}" --micro-batch 8
run auto "${job[@]}" --mesh auto --ranks 4 --accum 2
agree global auto $tolerance
of_threads=$(chosen)
by_mpirun 4 auto_processes "${job[@]}" --mesh auto --accum 2 --save planned --auto-resume
[[ -n $of_threads && $(chosen) == "$of_threads" ]] || fail "threads took $of_threads, and processes $(chosen)"
agree global auto_processes $tolerance

# The same command takes the same layout again. A resume keeps it, and on fewer ranks the global batch.
run auto_processes "${job[@]}" --mesh auto --accum 2 --save planned --auto-resume --ranks 4 --steps 4
[[ $(chosen) == "$of_threads" ]] || fail "the restart took $(chosen)"
run auto_processes --resume planned --mesh auto --ranks 4 --steps 5
[[ $of_threads == "$(chosen) --zero"* && $(grep -c 'changes from' output) == 1 ]] || fail "the resume: $(<output)"
run auto_processes --resume planned --mesh auto --ranks 2 --steps 6 --zero 3 --micro-batch 1 --recompute full
[[ $(chosen) == *"--zero 3 --micro-batch 1 "*"--recompute full"* ]] || fail "the flags gave $(chosen)"
run global "${job[@]}" --micro-batch 8 --steps 6
agree global auto_processes $tolerance

# The state of llama-small takes 256 MiB in fp32, so on four ranks of 200 MiB it must be split.
small=(--model llama-small --precision fp32 --seq 8 --backend "$3" --mesh auto --ranks 4)
"$train" "${small[@]}" --memory 0.2 --print-config >config.json
jq -e '.zero_optimization.stage > 0 or .tensor_parallel.autotp_size > 1' config.json >/dev/null ||
  fail "that cannot fit: $(<config.json)"
refuses "nothing fits" "${small[@]}" --memory 0.01
refuses "-o undoes" "${job[@]}" --mesh auto --ranks 2 --micro-batch 1 -o tensor_parallel.autotp_size=4
refuses "--ranks requires --mesh auto" "${job[@]}" --ranks 2
RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 refuses "--ranks is 4, but 2 processes" "${small[@]}"
echo passed
