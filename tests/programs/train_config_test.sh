#!/usr/bin/env bash
# train_config_test.sh TRAIN FIXTURES cpu|cuda: train under DeepSpeed configs, and the flags that
# stand for their keys.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

write_ids
job=(--model "$2/llama_biased" --data ids.bin --seq 8 --steps 4 --backend cpu)

# One file as it is written by hand, and one as for Hugging Face's trainer.
cat >plain.json <<'END'
{
  "train_micro_batch_size_per_gpu": 2,  // per rank
  "steps_per_print": 2,
  "gradient_clipping": 5
  "fp16": {"enabled": false, "loss_scale": 0, "hysteresis": 2},
  "bf16": {"enabled": true},
  "zero_optimization": {
    "stage": 1, "offload_optimizer": {"device": "none", "pin_memory": true},
    "allgather_bucket_size": 5e8, "reduce_bucket_size": 5e8, "contiguous_gradients": true,
  }
}
END
cat >auto.json <<'END'
{
  "train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto",
  "gradient_accumulation_steps": "auto", "gradient_clipping": "auto",
  "fp16": {"enabled": "auto", "initial_scale_power": 8}, "bf16": {"enabled": "auto"},
  "zero_optimization": {
    "stage": 3, "sub_group_size": 1e9, "round_robin_gradients": true,
    "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"},
    "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto", "stage3_max_reuse_distance": 1e9
  }
}
END

# quiet METRICS_FILE ARGS...: a run of the job, with no warning.
quiet() {
  run "$1" "${job[@]}" "${@:2}" 2>error
  [[ ! -s error ]] || fail "train ${*:2} said: $(<error)"
}

# prints PATTERN ARGS...: the resolved settings, without spaces and quotes, match.
prints() {
  local printed
  printed=$("$train" "${job[@]}" --print-config "${@:2}" | tr -d ' \n"')
  # shellcheck disable=SC2053 # a pattern
  [[ $printed == *$1* ]] || fail "train ${*:2} printed $printed"
}

has() { [[ $(field "$1" "$2" | xargs) == "$3" ]] || fail "$1 is $(field "$1" "$2" | xargs), not $3"; }
differ() { [[ $(field loss "$1") != "$(field loss "$2")" ]] || fail "$1 and $2 are the same"; }

test_precedence() {
  prints 'per_gpu:2,*clipping:5,*stage:1,' --config plain.json
  prints 'train_batch_size:6,*clipping:2,*stage:3,' -o zero_optimization.stage=3 --zero 2 --clip 2 \
    --config plain.json --accum 3
  prints 'train_batch_size:1,*clipping:1,*lr:0.001,*reduce_bucket_size:65536,' --config auto.json \
    --model "$PWD/wide"
  prints 'fp16:{enabled:true*bf16:{enabled:false' --config plain.json --precision fp16
  prints 'bf16:{enabled:false},torch_autocast:{enabled:true,dtype:bfloat16' --config plain.json --amp O1
  prints 'offload_optimizer:{device:cpu*offload_param:{device:none' --config auto.json --offload optimizer

  echo '{"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4, "tensor_parallel": {"autotp_size": 2},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.5, "total_num_steps": "auto"}}}' >own.json
  prints 'steps:4,*autotp_size:2' --config own.json --mesh dp=2
  prints 'autotp_size:4' --config own.json --mesh tp=4
  prints 'train_batch_size:6,' --config own.json --micro-batch 2 --accum 3
  prints 'WarmupDecayLR*warmup_num_steps:7,*warmup_max_lr:0.25,total_num_steps:3}' --config own.json \
    --lr 0.25 --warmup 7 --epochs 3 --steps 50
  prints 'LinearWarmup*decay:cosine' --config own.json --decay cosine
  refuses "(--accum) x 2 data-parallel ranks is 24" "${job[@]}" --config own.json --mesh dp=2 --accum 3
}

test_messages() {
  run warned "${job[@]}" --config plain.json -o stgae=2 2>error
  [[ $(<error) == "train: warning: "*stgae*zero_optimization.stage ]] || fail "it warned: $(<error)"
  refuses "nearest valid key, zero_optimization.stage" "${job[@]}" -o zero_optimization.stgae=2
  refuses "nvme_path" "${job[@]}" --config auto.json -o zero_optimization.offload_param.device=nvme
  refuses "(--offload) has no effect: it needs ZeRO stage 3" "${job[@]}" --zero 2 --offload optimizer,param
  refuses "(--momentum) has no effect" "${job[@]}" --momentum 0.9
  refuses "(--end-lr) has no effect" "${job[@]}" --end-lr 1e-4
  refuses "--amp needs" "${job[@]}" --amp O1 --precision fp32
  refuses "key.path=value" "${job[@]}" -o stage
  refuses "absent.json: No such file" "${job[@]}" --config absent.json
  refuses "would overwrite the input plain.json" "${job[@]}" --config plain.json --metrics plain.json
}

test_optimizers() {
  local flags rule=(--precision fp32 --mesh dp=2 --lr 0.5 --weight-decay 0.1)
  quiet previous "${rule[@]}" --optimizer sgd
  for flags in "--optimizer sgd --momentum 0.9" "--optimizer lamb --lr 0.01" "--lr 0.01" \
    "--lr 0.01 --warmup 2 --decay cosine --zero 3"; do
    read -ra flags <<<"$flags"
    quiet flagged "${rule[@]}" "${flags[@]}"
    differ flagged previous
    "$train" "${job[@]}" "${rule[@]}" "${flags[@]}" --print-config >printed.json
    quiet previous --config printed.json --mesh dp=2
    agree flagged previous 0
  done
  quiet all --config printed.json --mesh dp=2 --weight-decay-all
  differ all previous

  quiet rates --lr 0.5 --warmup 2 --decay linear --end-lr 0.25 --accum 4 --optimizer sgd
  has lr rates "0 0.25 0.5 0.375"
  quiet rates --lr 0.5 --accum 4 --optimizer sgd \
    -o 'scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 2, "warmup_type": "linear"}}'
  has lr rates "0 0 0.25 0.5"
}

test_loss_scale() {
  quiet falling --precision fp16 -o fp16.initial_scale_power=32 --steps 30
  [[ $(field loss_scale falling | head -3 | xargs) == "4294967296 4294967296 2147483648" ]] ||
    fail "the scale does not fall from 2^32"
  [[ $(field skipped falling | head -11 | sort -u) == true && $(field skipped falling | tail -1) == false ]] ||
    fail "a falling scale did not recover from more than ten skipped steps"
  local stuck=("${job[@]}" --precision fp16 --steps 30)
  refuses "since step 1, and the loss scale is at its minimum of 1073741824" "${stuck[@]}" --mesh dp=2 \
    -o fp16.initial_scale_power=32 -o fp16.min_loss_scale=1073741824
  refuses "since step 1; check the weights and the data, or lower the learning rate or the loss scale" "${stuck[@]}" -o fp16.loss_scale=4e9
}

# test_files ARGS...: each precision, with and without offload, against fp32 on one CPU rank.
test_files() {
  quiet exact --precision fp32 --micro-batch 4 --clip 5
  quiet plain --config plain.json --mesh dp=2 "$@"
  [[ $(grep -o '^step [0-9]*' output | xargs) == "step 2 step 4" ]] || fail "steps_per_print is ignored"
  agree exact plain 0.05
  differ exact plain
  has loss_scale plain "1 1 1 1"

  local offloaded=(--config auto.json --mesh dp=2 --accum 2 --clip 5 "$@")
  quiet full "${offloaded[@]}" --precision fp32
  grep -q 'ZeRO-3 with offload' output || fail "the summary is: $(<output)"
  agree exact full 1e-4
  quiet half "${offloaded[@]}" --precision fp16
  agree exact half 0.02
  has loss_scale half "256 256 256 256"
  quiet mixed --micro-batch 2 --mesh dp=2 --clip 5 --zero 2 --offload optimizer --amp O1 "$@"
  agree exact mixed 0.05
  differ exact mixed
}

if [[ $3 == cuda ]]; then
  if ! "$train" "${job[@]}" --backend cuda --steps 0 >/dev/null 2>error; then
    [[ $(<error) == *"needs a GPU"* ]] || fail "$(<error)"
    echo "skipped: $(<error)"
    exit 77
  fi
  test_files --backend cuda --share-device
else
  mkdir wide
  echo '{"model_type": "llama", "vocab_size": 37, "hidden_size": 256, "intermediate_size": 8,
    "num_hidden_layers": 1, "num_attention_heads": 2}' >wide/config.json
  test_precedence
  test_messages
  test_optimizers
  test_loss_scale
  test_files
fi
echo passed
