#!/usr/bin/env bash
# check_faults_test.sh SIMULATED_TRAIN FIXTURES: `train --check` names what is broken in a machine.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

# finds ROWS ARGS...: the check fails, and names exactly those rows.
finds() {
  local rows=$1
  shift
  if "$train" --check --backend cuda "$@" >output 2>error; then fail "it passed with $rows broken"; fi
  [[ $(<error) == "train: error: these checks failed: $rows" ]] || fail "$(<error)"
  grep -qE "^${rows%%;*} +FAILED on rank [0-9]" output || fail "$(<output)"
}

GPUSIM_BROKEN_KERNEL=rotary_kernel finds "Kernels: rotary positions"
GPUSIM_BROKEN_KERNEL='map_kernel<zeropar::detail::kernels::MapGradients<zeropar::Float16, zeropar::detail::functions::SwiGlu' \
  finds "Kernels: element-wise operations" --mesh dp=2
grep -q "in fp16, element 0 of SwiGLU's gradients is 0" output || fail "$(<output)"
grep -qE '^Transport +NCCL 2\.[0-9.]+, groups' output || fail "$(<output)"

# Ranks that share a GPU sum with this kernel.
GPUSIM_BROKEN_KERNEL=add_many_kernel finds "tp: all-reduce; tp: reduce-scatter" --mesh tp=2 --share-device

# The simulator stands in for a cuDNN that serves both passes, unless a defect is planted.
"$train" --check --backend cuda --attention cudnn >output || fail "$(<output)"
[[ $(grep -cE "^Attention's [a-z]+ pass +ok, on cuDNN" output) == 2 ]] || fail "$(<output)"
both="Attention's forward pass; Attention's backward pass"
GPUSIM_CUDNN_DEFECT=dk GPUSIM_CUDNN_DEFECTIVE_DEVICE=1 finds "$both" --mesh dp=2
grep -q "FAILED on rank 1" output || fail "$(<output)"
finds "$both" --attention cudnn --attention-dropout 0.1
# The job's own size counts: one head of this length needs more workspace than a small GPU allows.
mkdir narrow
echo '{"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 256, "hidden_size": 32,
  "num_attention_heads": 1, "intermediate_size": 32}' >narrow/config.json
GPUSIM_MEMORY_MB=96 finds "Attention's backward pass" --attention cudnn --model narrow --seq 1280 --micro-batch 1
grep -q "MiB of workspace" output || fail "$(<output)"
echo passed
