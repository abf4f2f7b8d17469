#!/usr/bin/env bash
# nccl_test.sh NCCL_CASES PART: runs cases of tests/gpu/nccl_cases.cu on simulated machines that
# hang, or that have other versions of NCCL. PART is one of the test_ functions below.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/programs/checks.sh
source "$here/../programs/checks.sh"

cases=$1
export GPUSIM_STALL_MS=3600000 # so that what ends a hang is the library
export NCCL_CONF_FILE=$PWD/none
unset NCCL_LAUNCH_ORDER_IMPLICIT NCCL_ENV_PLUGIN

# ends STATUS TEXT... -- COMMAND...: it prints each TEXT, or lacks one that begins with "!".
ends() {
  local wanted=$1 status=0 texts=() said text
  shift
  while [[ $1 != -- ]]; do texts+=("$1") && shift; done
  shift
  said=$(timeout 100 "$@" 2>&1) || status=$?
  ((status != 124)) || fail "$* hangs"
  ((status == wanted)) || fail "$* ended with $status: $said"
  for text in "${texts[@]}" '!gpusim'; do
    if [[ $text == !* ]]; then [[ $said != *"${text#!}"* ]]; else [[ $said == *"$text"* ]]; fi ||
      fail "$* does not fit \"$text\": $said"
  done
}

# processes COUNT STATUS TEXT... -- COMMAND...: the same for each process of a job under srun.
# The last process also gets the assignment in $only_last.
processes() {
  local count=$1 p meeting pids=()
  shift
  meeting=$(mktemp -d -p .)/meet
  for ((p = 0; p < count; ++p)); do
    (
      export SLURM_PROCID=$p SLURM_LOCALID=$p SLURM_STEP_NUM_TASKS=$count
      if ((p == count - 1)) && [[ -v only_last ]]; then export "${only_last?}"; fi
      ends "$@" "$meeting"
    ) &
    pids+=($!)
  done
  await "${pids[@]}"
}

await() {
  local pid status=0
  for pid; do wait "$pid" || status=1; done
  return $status
}

# These jobs mostly sleep until their deadline, so several run at once.
running=()
beside() {
  "$@" &
  running+=($!)
}
await_all() {
  await "${running[@]}"
  running=()
}

test_hangs() {
  local length machine settings stuck=("$cases" fills_the_queue 2 1 3)
  # Each collective takes three places in the queue: the launch and two events. So with these
  # lengths the rank's thread blocks in each of those calls.
  for length in 7 8 9; do
    export GPUSIM_LAUNCH_QUEUE=$length
    beside ends 1 "did not get through" "(apples)" "within 3000 ms" '!ends its' -- "${stuck[@]}"
    beside processes 2 1 "(apples) within 3000 ms" '!ends its' -- "${stuck[@]}"
  done
  await_all

  # A driver that answers no query hides which collective is stuck. NCCL 2.26 blocks in its calls.
  for machine in "GPUSIM_LAUNCH_QUEUE="{7,8} "GPUSIM_LAUNCH_QUEUE=9 GPUSIM_NCCL_VERSION=22602"; do
    read -ra settings <<<"env GPUSIM_DRIVER_LOCK=1 $machine"
    beside ends 1 "within 3000 ms" "answers no queries" '!ends its' -- \
      "${settings[@]}" "${stuck[@]}"
    beside processes 2 1 "within 3000 ms" '!ends its' -- "${settings[@]}" "${stuck[@]}"
  done
  await_all

  export GPUSIM_LAUNCH_QUEUE=9
  beside processes 2 1 "(apples) within 3000 ms" '!ends its' -- \
    "$cases" fills_the_queue_in_a_graph 2 1 3
  GPUSIM_NCCL_VERSION=21805 beside ends 1 "within 3000 ms" "NCCL 2.18.5 does not report" -- \
    "$cases" breaks_a_link 2 1 3
  local ending="ends its process, because ncclCommAbort did not return within 10000 ms"
  GPUSIM_NCCL_ABORT_HANGS=1 beside ends 1 "(apples)" "$ending" '!known to hang' -- "${stuck[@]}"
  GPUSIM_NCCL_ABORT_HANGS=1 beside processes 2 1 "(apples)" "$ending" -- "${stuck[@]}"
  GPUSIM_NCCL_VERSION=22501 beside ends 1 "$ending" "NCCL 2.25.1 is known to hang" -- "${stuck[@]}"
  # The rank is stuck either in its collective, or later, when it frees its memory.
  beside ends 1 "(apples) within 3000 ms" "process" ", because " -- "$cases" outlasts_the_abort 2 1 3
  beside ends 1 "(apples)" "within 3000 ms" '!ends its' -- "$cases" attached_slow_abort
  await_all
}

test_rules() {
  local job=("$cases" two_groups 2 2 3600) overlap="groups overlap" turns="groups take turns"
  GPUSIM_NCCL_VERSION=22809 ends 0 "NCCL 2.28.9, $overlap" -- "${job[@]}"
  GPUSIM_NCCL_VERSION=22602 ends 0 "NCCL 2.26.2, $overlap" -- "${job[@]}"
  GPUSIM_NCCL_VERSION=22501 ends 0 "NCCL 2.25.1, $turns" -- "${job[@]}"
  GPUSIM_NCCL_VERSION=21805 ends 0 "NCCL 2.18.5, $turns" -- "${job[@]}"
  GPUSIM_NCCL_VERSION=22105 NCCL_LAUNCH_ORDER_IMPLICIT=1 ends 0 "$turns" -- "${job[@]}"
  GPUSIM_NCCL_VERSION=21701 ends 1 "2.18 or newer" "loaded NCCL 2.17.1" -- "${job[@]}"
  GPUSIM_NCCL_VERSION=2708 processes 4 1 "loaded NCCL 2.7.8" -- "${job[@]}"
  GPUSIM_NCCL_VERSION=21701 ends 1 "loaded NCCL 2.17.1" -- "$cases" attached_groups
  GPUSIM_NCCL_VERSION=21701 ends 0 threads -- "$cases" transport 1 1 3600

  export GPUSIM_NCCL_VERSION=22809
  GPUSIM_DRIVER_VERSION=12020 ends 0 "$turns" -- "${job[@]}"
  NCCL_LAUNCH_ORDER_IMPLICIT=0 ends 0 "$turns" -- "${job[@]}"
  echo NCCL_LAUNCH_ORDER_IMPLICIT=0 >nccl.conf
  NCCL_CONF_FILE=nccl.conf ends 0 "$turns" -- "${job[@]}"
  NCCL_ENV_PLUGIN=other ends 0 "$turns" -- "${job[@]}"
  USES_A_GPU_FIRST=1 ends 0 "$turns" -- "${job[@]}"
  USES_A_GPU_FIRST=1 NCCL_LAUNCH_ORDER_IMPLICIT=1 ends 0 "$overlap" -- "${job[@]}"
  ends 0 threads -- "${job[@]}" shared
  GPUSIM_LAUNCH_QUEUE=100000 processes 2 0 -- "$cases" replays 2 1 3600
  processes 4 0 "$overlap" -- "${job[@]}"
  only_last=NCCL_LAUNCH_ORDER_IMPLICIT=0 processes 4 0 "$turns" -- "${job[@]}"

  NCCL_LAUNCH_ORDER_IMPLICIT=1 ends 0 "$turns" -- "$cases" attached_groups
  ends 0 "$turns" -- "$cases" attached_per_thread_stream
  local hidden=("see only one GPU each" "--gpus-per-node" -- "$cases" transport 2 1 3600)
  export GPUSIM_DEVICES=1 CUDA_VISIBLE_DEVICES=0
  processes 2 1 "${hidden[@]}"
  only_last=CUDA_VISIBLE_DEVICES=1 SLURM_GPUS_PER_TASK=1 processes 2 1 "${hidden[@]}"
  only_last=CUDA_VISIBLE_DEVICES=1 processes 2 0 NCCL -- "$cases" transport 2 1 3600
}

"test_$2"
echo passed
