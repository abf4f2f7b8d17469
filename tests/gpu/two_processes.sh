#!/usr/bin/env bash
# two_processes.sh GPU_TESTS
# Runs the suite `processes` as two ranks that are processes, which capture needs. With one GPU,
# each poses as a host of its own, which NCCL accepts and serves over the loopback interface.
set -euo pipefail
program=$(realpath "$1")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

pids=()
for rank in 0 1; do
  place=("LOCAL_RANK=$rank")
  "$program" 2 --count >/dev/null || place=(LOCAL_RANK=0 "NCCL_HOSTID=host$rank" NCCL_SOCKET_IFNAME=lo)
  env RANK=$rank "${place[@]}" "$program" 1 --test-suite=processes --no-skip >"output.$rank" 2>&1 &
  pids+=($!)
done
status=0
for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
grep -v 'never launched' output.0 output.1
((status == 0)) || exit "$status"
if grep -q 'test cases: *0 ' output.0; then exit 1; fi
