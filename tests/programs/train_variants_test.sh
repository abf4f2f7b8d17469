#!/usr/bin/env bash
# train_variants_test.sh TRAIN FIXTURES cpu|cuda: GPT, PanGu, experts, adapters and teachers.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

models=$2/gpt
for ((i = 0; i < 200; ++i)); do printf '%b\0' "$(printf '\\x%02x' $(((i * i + i / 3) % 19)))"; done >ids.bin
common=(--data ids.bin --seq 8 --threads 1 --steps 2 --optimizer sgd --lr 0.1)
job=("${common[@]}" --backend "$3" --precision fp32)
[[ $3 == cpu ]] || job+=(--share-device)
if ! "$train" "${job[@]}" --steps 0 >/dev/null 2>error; then
  [[ $(<error) == *"needs a GPU"* ]] || fail "$(<error)"
  echo "skipped: $(<error)"
  exit 77
fi

# spread LAYOUT ARGS...: that layout agrees with one rank on the CPU.
spread() {
  local layout
  read -ra layout <<<"$1"
  shift
  run alone "${common[@]}" --backend cpu --precision fp32 --micro-batch 4 "$@"
  run many "${job[@]}" --micro-batch 2 --zero 3 "${layout[@]}" "$@"
  agree alone many 1e-4
}

# spread_and_round LAYOUT ARGS...: so does bf16.
spread_and_round() {
  spread "$@"
  shift
  run narrow "${job[@]}" --micro-batch 4 --precision bf16 "$@"
  agree alone narrow 0.05
}

mkdir bare
cp "$models/student/config.json" bare/
spread_and_round "--mesh dp=2,tp=2 --sequence-parallel" --model "$models/gpt2" --dropout 0.1
spread_and_round "--mesh dp=2,pp=2 --split-after 0" --model "$models/pangu"
# Rounding can send a token to another expert, so bf16 is compared where each goes to all.
spread "--mesh dp=2,ep=2,cp=2" --model "$models/experts"
spread_and_round "--mesh dp=2,ep=2" --model bare --experts 4,gate=naive,top_k=4
spread_and_round "--mesh dp=2,ep=2" --model bare --experts "4, gate=switch, capacity=0"
spread_and_round "--mesh dp=2,tp=2" --model "$models/gpt2" --lora r=2,pissa,quick
spread_and_round "--mesh dp=2,tp=2" --model "$models/gpt2" --lora r=2,mora,dropout=0.1,targets=c_attn+c_proj
spread_and_round "--mesh dp=2,pp=2 --split-after 3" --model "$models/student" --teacher "$models/gpt2" \
  --distill kl=1,hidden=1,attention=1,temperature=2,layers=0+3 --lora r=2,mixer

spread_and_round "--mesh dp=2,tp=2" --model "$2/families/gemma3_text/with_images" --lora r=2
spread "--mesh dp=2,ep=2,tp=2 --sequence-parallel" --model "$2/families/mixtral" --experts balance=0.1
grep -q '"balance": .*"load": ' many || fail "the metrics lack the experts' load"
refuses "only balance" "${job[@]}" --model "$2/families/mixtral" --experts top_k=1

# An exported adapter, and the merged model, go on from where the run stood.
tune=("${job[@]}" --model "$models/gpt2" --micro-batch 24 --no-shuffle)
run tuned "${tune[@]}" --lora r=2,rslora,bias=lora --steps 3
run part "${tune[@]}" --lora r=2,rslora,bias=lora --export adapter
run part "${tune[@]}" --lora r=2,rslora,bias=lora --export merged --export-merged
for source in "--adapter adapter" "--model merged"; do
  # shellcheck disable=SC2086 # two words
  run next "${tune[@]}" $source --steps 1
  awk -v a="$(field loss tuned | tail -n 1)" -v b="$(field loss next)" \
    'BEGIN { exit !((a - b)^2 < 1e-10 * a^2) }' || fail "$source gives the loss $(field loss next)"
done

run part "${job[@]}" --model "$models/pangu" --lora r=2 --export of_pangu
run next "${job[@]}" --model "$models/pangu" --adapter of_pangu

# A student is exported without its teacher. A table of zeros makes every token equally likely.
run taught "${job[@]}" --model "$models/student" --teacher "$models/gpt2" --export student
grep -q '"kl": ' taught || fail "the metrics lack the losses' parts"
run again "${job[@]}" --model student
run zeros "${job[@]}" --model "$models/pangu" --steps 1 --tensor "transformer.wte.weight=$models/table.npy"
[[ $(field loss zeros) == 2.9444* ]] || fail "--tensor gives the loss $(field loss zeros), not ln 19"

gpt2=("${job[@]}" --model "$models/gpt2")
refuses '"q_proj" matches no Linear' "${gpt2[@]}" --lora targets=q_proj
refuses "there is no key rank, only r, alpha" "${gpt2[@]}" --lora rank=2
refuses "Join the items of a list with +" "${gpt2[@]}" --lora targets=c_attn,c_proj
refuses "r must be a whole number" "${gpt2[@]}" --lora r=2.5
refuses "cannot untie" "${gpt2[@]}" --lora targets=lm_head,trainable=lm_head,tying=none --export never \
  --steps 100000000
refuses "no MoRA" "${gpt2[@]}" --lora mora --export never
refuses "4 experts cannot be shared out over ep=3" "${job[@]}" --model "$models/experts" --mesh dp=3,ep=3
refuses "or a GPT" "${job[@]}" --experts 4
refuses "vocabulary of 37" "${gpt2[@]}" --teacher "$2/llama_biased"
refuses "would overwrite the input student" "${gpt2[@]}" --teacher student --export student
refuses "table of 16 positions" "${gpt2[@]}" --seq 17
refuses "[2, 3, 4]" "${gpt2[@]}" --tensor "transformer.wte.weight=$models/float32.npy"
echo '{"model_type": "bert"}' >bare/config.json
refuses '"bert"' "${job[@]}" --model bare
echo passed
