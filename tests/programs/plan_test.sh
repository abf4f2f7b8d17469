#!/usr/bin/env bash
# plan_test.sh PLAN TRAIN FIXTURES
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
plan=$1

# says CONDITION ARGS...: of plan's JSON.
says() {
  "$plan" --json "${@:2}" >answer.json || fail "plan ${*:2}"
  jq -e "$1" answer.json >/dev/null || fail "plan ${*:2} does not give $1"
}

# Llama 3 70B has 70,553,706,496 parameters.
large=(--model llama-70b --seq 4096)
says '.bytes | .parameters == 2 * 70553706496 and .gradients == 4 * 70553706496 and
  .optimizer == 12 * 70553706496 and .peak > 18 * 70553706496' "${large[@]}"
says '.fits and (.ranks | length == 8) and .estimate.idle > 0.1 and .ranks[0].bytes.activations >
  .ranks[6].bytes.activations and (.ranks[3].collectives | any(.axis == "pp" and .kind == "send" and
  .bytes == 4096 * 8192 * 2 / 8 and .calls == 16))' \
  "${large[@]}" --mesh dp=16,tp=8,pp=8 --zero 1 --accum 16 --sequence-parallel
# Qwen3-8B and Qwen3-30B-A3B have 8,190,735,360 and 30,532,122,624.
says '.bytes.gradients == 4 * 8190735360' --model qwen3-8b
says '.bytes.gradients == 4 * 30532122624' --model qwen3-30b-a3b
says '.upper_bound and .fits' --model qwen3-30b-a3b --seq 1024 --mesh dp=4,tp=8,ep=4 --zero 3
for family in "$3"/families/*; do
  [[ $family == */gemma ]] || says '.estimate.step_seconds > 0' --model "$family" --seq 16 --mesh tp=4,cp=2
done
says '.host_bytes.optimizer > 0 and .bytes.optimizer == 0' --zero 2 --offload optimizer
says '.host_bytes.peak == 0 and (has("estimate") | not)' --zero 2 --offload optimizer --backend cpu
says '.upper_bound' --model gpt-tiny --experts 4,capacity=0 --mesh dp=2,ep=2
says '.ranks | length == 1024' --mesh dp=64,tp=4,pp=4 --zero 1 --accum 2 --check
echo '{"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2, "fp16": {"enabled": true}}' >ds.json
says '.policy == "zp::Policy<zp::Zero<0>, zp::Fp16, zp::Accumulate<8>>"' --config ds.json --mesh dp=4
"$plan" "${large[@]}" --mesh dp=64 --zero 1 | grep -q 'Too large: .*--zero 3 would need' || fail "no remedy for stage 1"

# What a search lists fits, and train takes its flags.
write_ids
mkdir '<img src=x>&'
cp "$3/llama_biased/config.json" '<img src=x>&'
small=(--model '<img src=x>&' --seq 8)
echo '{"like": "a100", "name": "</p><script>alert(1)</script>"}' >odd.json
says '.layouts | length == 3 and all(.bytes.peak <= 0.0001 * 1073741824) and . == sort_by(.step_seconds) and all(.step_seconds > 0)' \
  "${small[@]}" --ranks 4 --global-batch 8 --memory 0.0001 --top 3 --hardware odd.json --report page.html
while read -ra layout; do
  "$2" "${small[@]}" "${layout[@]}" --backend cpu --data ids.bin --steps 1 >output || fail "train ${layout[*]}"
  grep -q ' 8 samples of 8 tokens per step' output || fail "${layout[*]} has another global batch"
done < <(jq -r '.layouts[].flags' answer.json)
[[ $(grep -o '<svg' page.html | wc -l) == 2 ]] || fail "the page lacks a chart"
grep -q '&#60;img src=x&#62;&#38;' page.html || fail "the page lacks the model's name"
if grep -E '<img|<script|https?:' page.html; then fail "the page has markup of the user's, or a link"; fi

says '.layouts | any(.flags | test("pp=2.*--chunks 2"))' --ranks 4 --schedule interleaved --chunks 2 --global-batch 16 --top 100
says '.layouts | all(.flags | endswith("--offload optimizer"))' --ranks 4 --offload optimizer
says '.layouts | all(.flags | test("--zero 3"))' --ranks 4 -o zero_optimization.stage=3
says '.layouts | length == 5' --ranks 64 --config ds.json
echo '{"like": "a100", "link_bandwidth": 1e9, "network_bandwidth": 1e9, "ranks_per_host": 1}' >slow.json
tight=(--model llama-1b --seq 2048 --ranks 8 --global-batch 64 --memory 8 --hardware slow.json)
says '.fits' "${tight[@]}" --top 20
says ".flags == $(jq .flags answer.json)" "${tight[@]}" --top 1

refuses "nothing fits: the nearest layout, --mesh" --model llama-1b --ranks 2 --memory 8
[[ $(<error) == *"more than the 8.00 GiB"*"--offload optimizer,param would need"*"(fits)"* ]] || fail "$(<error)"
refuses "would overwrite the input" --hardware odd.json --report odd.json
refuses "neither a100, h100 nor a file" --hardware v100
refuses "--save" --save here
refuses "excludes" --ranks 4 --mesh dp=4
refuses "up to 4096 ranks" --mesh dp=1048576 --check
echo '{"model_type": "llama", "vocab_size": 16000000, "hidden_size": 16000000, "intermediate_size": 16000000,
  "num_hidden_layers": 4096, "num_attention_heads": 1000, "max_position_embeddings": 16777216}' >'<img src=x>&/config.json'
refuses "tokens per rank and step" "${small[@]}" --seq 16777216 --micro-batch 65536 --accum 65536
refuses "2^56" "${small[@]}"
sed -i 's/4096/2/' '<img src=x>&/config.json'
refuses "64 TiB" "${small[@]}"
echo passed
