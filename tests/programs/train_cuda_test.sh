#!/usr/bin/env bash
# train_cuda_test.sh TRAIN FIXTURES threads|processes: `train --backend cuda` through NCCL, against
# the CPU. Threads need two GPUs, and processes one.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

write_ids
job=(--model "$2/llama_biased" --data ids.bin --seq 9 --steps 6 --accum 2 --precision fp32)

has_gpus() {
  "$train" "${job[@]}" --backend cuda --mesh "dp=$1" --steps 0 >/dev/null 2>error && return
  [[ $(<error) =~ "needs a GPU"|"need $1 GPUs" ]] || fail "$(<error)"
  return 1
}

skip() { echo "skipped: $(<error)"; exit 77; }

# start COUNT METRICS_FILE ARGS...: as torchrun would. With too few GPUs, each process poses as a
# host of its own on the first one, which NCCL accepts and serves over the loopback interface.
start() {
  local count=$1 rank place
  shift
  pids=()
  for ((rank = 0; rank < count; ++rank)); do
    place=("LOCAL_RANK=$rank")
    $four_gpus || place=(LOCAL_RANK=0 "NCCL_HOSTID=host$rank" NCCL_SOCKET_IFNAME=lo)
    env RANK=$rank "WORLD_SIZE=$count" "${place[@]}" "$train" --rendezvous meet --metrics "$@" \
      >"output.$rank" 2>"error.$rank" &
    pids+=($!)
  done
}

on_processes() {
  local rank
  start "$@"
  for rank in "${!pids[@]}"; do wait "${pids[rank]}" || fail "rank $rank of train $*: $(<"error.$rank")"; done
}

test_threads() {
  has_gpus 2 || skip
  run cpu "${job[@]}" --micro-batch 2 --backend cpu
  run threads "${job[@]}" --mesh dp=2 --zero 3
  agree cpu threads 1e-4
  refuses "one process per GPU" "${job[@]}" --mesh dp=2 --capture
}

test_processes() {
  has_gpus 1 || skip
  four_gpus=true
  has_gpus 4 || four_gpus=false
  run cpu "${job[@]}" --micro-batch 2 --backend cpu
  run alone "${job[@]}" --micro-batch 2 --capture
  grep -q 'on GPU 0' output || fail "the default back end is not CUDA"
  agree cpu alone 1e-4

  echo "left by a killed run" | tee meet.1.asks >meet.1.gets
  on_processes 2 eager "${job[@]}" --mesh dp=2 --zero 3
  for stage in 0 1 2 3; do
    on_processes 2 captured "${job[@]}" --mesh dp=2 --zero $stage --capture
    agree cpu captured 1e-4
  done
  agree eager captured 0
  on_processes 4 both "${job[@]}" --mesh dp=2,tp=2 --zero 3 --capture
  agree cpu both 1e-4

  # Graphs of pipelines and rings, which draw new masks in each replay.
  noisy=("${job[@]}" --seq 8 --dropout 0.1 --attention-dropout 0.1)
  run cpu "${noisy[@]}" --micro-batch 2 --backend cpu
  on_processes 4 piped "${noisy[@]}" --mesh dp=2,pp=2 --zero 3 --schedule zero-bubble --recompute full --capture
  agree cpu piped 1e-4
  on_processes 4 piped "${noisy[@]}" --micro-batch 2 --mesh pp=2,cp=2 --zero 1 --capture
  agree cpu piped 1e-4
  [[ -z $(find . -name 'meet*') ]] || fail "the rendezvous left files behind"

  # A process that is killed, in plain or in replayed steps, ends the other.
  for mode in --no-shuffle --capture; do
    : >endless
    start 2 endless "${job[@]}" --mesh dp=2 --zero 3 --steps 1000000 --deadline 10 $mode
    while (($(wc -l <endless) < 4)) && kill -0 "${pids[0]}"; do sleep 0.1; done
    kill -9 "${pids[1]}"
    if wait "${pids[0]}"; then fail "rank 0 succeeded without its peer"; fi
    [[ $(<error.0) == "train: error: rank 0"*"rank 1 (process 1"*"does not answer"* ]] ||
      fail "rank 0 said: $(<error.0)"
  done

  export RANK=0 LOCAL_RANK=0 WORLD_SIZE=2
  refuses "has 4 ranks, but 2 processes" "${job[@]}" --mesh dp=4 --rendezvous meet
  refuses "--rendezvous" "${job[@]}" --mesh dp=2
  refuses "waited 1000 ms for process 1" "${job[@]}" --mesh dp=2 --rendezvous meet --deadline 1
  RANK=1 refuses "cannot write the rendezvous file" "${job[@]}" --mesh dp=2 --rendezvous absent/meet
}

"test_$3"
echo passed
