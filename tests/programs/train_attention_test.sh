#!/usr/bin/env bash
# train_attention_test.sh TRAIN FIXTURES gpusim|gpu: SmolLM2-135M's shape trains on the GPU with
# each kind of attention, and agrees with the CPU. The simulator gets one layer and a small
# vocabulary, and also plants defects in cuDNN.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

# write_model FOLDER LAYERS VOCABULARY HIDDEN HEADS KV_HEADS INTERMEDIATE
write_model() {
  mkdir "$1"
  printf '{"model_type": "llama", "num_hidden_layers": %d, "vocab_size": %d, "hidden_size": %d,
    "num_attention_heads": %d, "num_key_value_heads": %d, "intermediate_size": %d,
    "tie_word_embeddings": true, "rms_norm_eps": 1e-5, "rope_theta": 100000,
    "initializer_range": 0.041666, "max_position_embeddings": 8192}' "${@:2}" >"$1/config.json"
}

says() { grep -q -- "$1" "$2" || fail "$2 lacks '$1': $(<"$2")"; }

if [[ $3 == gpusim ]]; then
  write_model smol 1 256 576 9 3 1536
  size=(--seq 128 --micro-batch 1 --steps 2)
else
  write_model smol 30 49152 576 9 3 1536
  size=(--seq 256 --micro-batch 2 --steps 3)
fi
job=(--model smol "${size[@]}" --lr 1e-4)
write_model tiny 1 256 32 1 1 32
tiny=(--model tiny --seq 128 --micro-batch 1 --steps 1)

refuses "needs --backend cuda" "${tiny[@]}" --backend cpu --attention cudnn
if ! "$train" "${tiny[@]}" --backend cuda --steps 0 >/dev/null 2>error; then
  [[ $(<error) == *"needs a GPU"* ]] || fail "$(<error)"
  echo "skipped: $(<error)"
  exit 77
fi

run cpu "${job[@]}" --backend cpu --precision fp32
run builtin "${job[@]}" --backend cuda --attention builtin
says "^attention: the builtin kernels, because .* asked for" output
agree cpu builtin 0.02
run auto "${job[@]}" --backend cuda 2>error
[[ ! -s error ]] || fail "train said: $(<error)"
agree cpu auto 0.02
# Only what this machine lacks excuses cuDNN. A plan that fails to build is a fault.
if [[ $3 == gpu ]] && grep -E '^attention: .*(has no cuDNN|or newer, but|no deterministic backward)' output; then
  refuses "was to run on cuDNN" "${job[@]}" --backend cuda --attention cudnn
  exit 77
fi
says "^attention: cuDNN 9[0-9.]*$" output
run cudnn "${job[@]}" --backend cuda --attention cudnn
agree auto cudnn 0

tiny+=(--backend cuda)
refuses "fp32" "${tiny[@]}" --attention cudnn --precision fp32
refuses "dropout" "${tiny[@]}" --attention cudnn --attention-dropout 0.1
if [[ $3 == gpusim ]]; then
  GPUSIM_COMPUTE_CAPABILITY=120 run mixed "${tiny[@]}"
  says "^attention: cuDNN 9.19.0, but the builtin kernels for (backward.*sm_120" output

  export GPUSIM_CUDNN_DEFECT=dq GPUSIM_CUDNN_DEFECTIVE_DEVICE=1
  run warned "${tiny[@]}" --mesh dp=2 2>error
  says "^train: warning: rank 1: cuDNN 9.19.0 disagrees .* gradient of q" error
  [[ $(wc -l <error) == 1 ]] || fail "train said: $(<error)"
  refuses "disagrees" "${tiny[@]}" --mesh dp=2 --attention cudnn --metrics none
  [[ ! -s none ]] || fail "a step was taken on a defective cuDNN"
fi
echo passed
