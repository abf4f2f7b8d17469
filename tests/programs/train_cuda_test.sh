#!/usr/bin/env bash
# train_cuda_test.sh TRAIN FIXTURES: `train --backend cuda` on two GPUs, as threads and processes.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

for ((i = 0; i < 200; ++i)); do printf '%b\0' "$(printf '\\x%02x' $((i * i % 37)))"; done >ids.bin
job=(--model "$2/llama_biased" --data ids.bin --seq 9 --steps 6 --accum 2 --precision fp32)

if ! "$train" "${job[@]}" --backend cuda --mesh dp=2 --steps 0 >/dev/null 2>error; then
  [[ $(<error) =~ "needs a GPU"|"need 2 GPUs" ]] || fail "$(<error)"
  echo "skipped: $(<error)"
  exit 77
fi

# on_processes METRICS_FILE ARGS...: as torchrun would start it.
on_processes() {
  local pids=() rank
  for rank in 0 1; do
    RANK=$rank LOCAL_RANK=$rank WORLD_SIZE=2 "$train" --rendezvous meet --metrics "$@" >"output.$rank" &
    pids+=($!)
  done
  for rank in 0 1; do wait "${pids[rank]}" || fail "rank $rank of train $*"; done
}

run cpu "${job[@]}" --micro-batch 2 --backend cpu
run default "${job[@]}" --micro-batch 2 --capture
grep -q 'on GPU 0' output || fail "the default back end is not CUDA"
agree cpu default 1e-4

run threads "${job[@]}" --mesh dp=2 --zero 3
agree cpu threads 1e-4
echo "left by a killed run" | tee meet.1.asks >meet.1.gets
on_processes eager "${job[@]}" --mesh dp=2 --zero 3
agree threads eager 0
for stage in 0 1 2 3; do
  on_processes captured "${job[@]}" --mesh dp=2 --zero $stage --capture
  agree cpu captured 1e-4
done
agree eager captured 0
on_processes split "${job[@]}" --mesh tp=2 --micro-batch 2 --capture
agree cpu split 1e-4
[[ -z $(find . -name 'meet*') ]] || fail "the rendezvous left files behind"

refuses "one process per GPU" "${job[@]}" --mesh dp=2 --capture
export RANK=0 LOCAL_RANK=0 WORLD_SIZE=2
refuses "has 4 ranks, but 2 processes" "${job[@]}" --mesh dp=4 --rendezvous meet
refuses "--rendezvous" "${job[@]}" --mesh dp=2
RANK=1 LOCAL_RANK=1 refuses "cannot write the rendezvous file" "${job[@]}" --mesh dp=2 --rendezvous absent/meet
echo passed
