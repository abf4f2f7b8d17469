#!/usr/bin/env bash
# train_test.sh TRAIN FIXTURES: the train program, as a user runs it.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"
fixtures=$2
export CUDA_VISIBLE_DEVICES="" # with no GPU in sight, the default back end is the CPU

[[ $("$train" --help) == *--micro-batch*--mesh* ]] || fail "--help lists no flags"

common=(--seq 32 --steps 5 --precision fp32 --weight-decay 0.1)
run one "${common[@]}" --micro-batch 8
run many "${common[@]}" --micro-batch 2 --accum 2 --mesh dp=2,tp=2 --zero 3
grep -qE 'step 5/5 +loss [0-9.]+ +lr 0.001 +grad norm [0-9.]+ .* tokens/s +[0-9]+s left' output || fail "no progress line"
agree one many 1e-4
[[ $(field step many | xargs) == "1 2 3 4 5" && $(field tokens many | sort -u) == 256 ]] || fail "metrics"
run again "${common[@]}" --micro-batch 2 --accum 2 --mesh "tp = 2, dp=2" --zero 3
agree many again 0
run narrow "${common[@]}" --micro-batch 4 --mesh dp=2 --zero 2 --precision bf16
agree one narrow 0.05
run other "${common[@]}" --micro-batch 8 --seed 1
[[ $(field loss one) != "$(field loss other)" ]] || fail "--seed changes nothing"

noisy=("${common[@]}" --dropout 0.1 --attention-dropout 0.2)
run dropped "${noisy[@]}" --micro-batch 8
[[ $(field loss one) != "$(field loss dropped)" ]] || fail "--dropout changes nothing"
run all "${noisy[@]}" --micro-batch 2 --accum 2 --mesh dp=2,tp=2,pp=2,cp=2 --zero 3 --sequence-parallel \
  --schedule zero-bubble --recompute full --recompute-exempt 0,3 --secondary-size 2 --split-after 2
agree dropped all 1e-4
run all "${noisy[@]}" --accum 4 --mesh dp=2,pp=2,cp=2 --zero 2 --schedule interleaved --context all2all \
  --recompute full_attn --shard-size 2 --axis-order cp,pp
agree dropped all 1e-4

run packed "${noisy[@]}" --micro-batch 8 --eod 32
[[ $(field loss packed) != "$(field loss dropped)" ]] || fail "--eod changes nothing"
run all "${noisy[@]}" --micro-batch 4 --accum 2 --mesh tp=2,pp=2,cp=2 --eod 32
agree packed all 1e-4

run learning --seq 32 --steps 40 --micro-batch 4 --lr 3e-3
field loss learning | awk 'NR == 1 { first = $1 } END { exit !($1 < 0.65 * first) }' || fail "the loss does not fall"

# The same 41 tokens as text and as u16 ids are 10 samples: an epoch is steps of 4, 4 and 2.
for ((i = 0; i < 41; ++i)); do
  token=$(printf '\\x%02x' $((i * 7 % 37)))
  printf '%b' "$token" >>ids.txt
  printf '%b\0' "$token" >>ids.bin
done
loaded=(--model "$fixtures/llama_biased" --seq 4 --precision fp32 --no-shuffle)
run text "${loaded[@]}" --data ids.txt --epochs 1 --micro-batch 4
run ids "${loaded[@]}" --data ids.bin --epochs 1 --mesh dp=4,tp=2 --zero 3 --seed 5
agree text ids 1e-4
[[ $(field tokens ids | xargs) == "16 16 8" ]] || fail "an epoch has other steps"
run none "${loaded[@]}" --steps 0
[[ ! -s none ]] || fail "--steps 0 trained"

# With no label, there is no loss to report and no model to export.
cp ids.bin masked.bin
head -c 41 /dev/zero >masked.mask
refuses "nothing counted towards the loss" "${loaded[@]}" --data masked.bin --steps 3 --export unmade
refuses "in steps 1 to 20;" "${loaded[@]}" --data masked.bin --steps 100000000
refuses "nothing in the validation data" "${loaded[@]}" --data ids.bin --eval-data masked.bin --steps 3 \
  --save rescued --export rescued/model
[[ ! -e unmade && -d rescued/000001-step-3 && -e rescued/model/config.json ]] ||
  fail "a failed run exported, or empty validation data cost a run its weights"

# Validation scores every label. Of 12, it takes 8 as one sample and 4 as another, as steps would.
head -c 26 ids.bin >all.bin
head -c 18 all.bin >first.bin
tail -c 10 all.bin >rest.bin
still=("${loaded[@]}" --steps 1 --lr 0)
run first "${still[@]}" --seq 8 --data first.bin --eval-data all.bin
run rest "${still[@]}" --seq 4 --data rest.bin
run short "${still[@]}" --seq 8 --data first.bin --eval-data rest.bin
awk -v first="$(field loss first)" -v rest="$(field loss rest)" -v all="$(field eval_loss first)" \
  -v short="$(field eval_loss short)" 'BEGIN { exit !((all - (2 * first + rest) / 3)^2 + (short - rest)^2 < 1e-10) }' ||
  fail "validation left labels out"

mkdir model
cp "$fixtures"/llama_biased/{config.json,model.safetensors} model
refuses "would overwrite the input ids.bin" --data ids.bin --seq 4 --metrics ./ids.bin
refuses "cannot write the metrics file absent/m.jsonl" --metrics absent/m.jsonl --mesh dp=2
"$train" --metrics /dev/full --steps 2 --seq 4 >output 2>error || fail "a full disk for the metrics ended the run"
[[ $(<error) == "train: warning: "*"No space left"* && $(<output) == *"step 2/2"* ]] || fail "$(<error)"
refuses "no update was applied" --precision fp16 --seq 4 --steps 2 -o fp16.initial_scale_power=30
refuses "write a duration" --save unused --stop-after 10
refuses "absent.txt: No such file" --data absent.txt
refuses "outside the model's vocabulary of 37" --model model
refuses "41 tokens, but one sample of length 128" --data ids.txt
refuses "not been finite since step 2" --lr 1e20 --seq 4 --precision fp32
refuses "--model: it is empty" --model ""
refuses "neither a folder" --model llama-huge
refuses "hf download" --model HuggingFaceTB/SmolLM2-135M
refuses "no flag --micro_batch; did you mean --micro-batch?" --micro_batch 2
refuses "no flag --step; did you mean --steps?" --step=2
refuses "no flag --wandb-project (see --help)" --wandb-project name
refuses '"3" belongs to no flag' --steps 2 3
refuses "4 heads cannot be split over tp=3" --mesh tp=3
refuses "use the mesh dp=2,tp=1,pp=3" --mesh pp=6
refuses "8 chunks" --mesh pp=2 --schedule interleaved --chunks 4
refuses "model.layers.7" --mesh pp=2 --split-after 7
refuses "use a length of 8" --mesh cp=2 --seq 6 --steps 0
refuses "use the ring" --mesh cp=8 --context all2all --steps 0
refuses "256" --eod 256
refuses "--axis-order" --axis-order tp,tp
refuses "--schedule" --schedule 2f2b
refuses "dropout rate" --dropout 1
refuses "there is no axis xp" --mesh xp=2
refuses "dp must be a positive integer" --mesh dp=0
refuses "has no graphs" --capture
refuses CUDA --backend cuda
refuses "--zero" --zero 4
refuses "--lr" --lr nan
refuses "--steps" --steps 99999999999999999999
refuses "--frobnicate" --frobnicate
truncate -s -1 model/model.safetensors
refuses "model.safetensors is truncated" --model model --data ids.bin --seq 4
mv model/model.safetensors model/pytorch_model.bin
refuses "pytorch_model.bin" --model model --data ids.bin --seq 4
rm model/pytorch_model.bin
run random --model model --data ids.bin --seq 4 --steps 1
echo '{}' >model/tokenizer.json
refuses "--from-scratch" --model model --data ids.bin --seq 4
refuses "download it again" --teacher model --from-scratch --data ids.bin --seq 4
refuses "has its own tokenizer" --model model --from-scratch --data ids.txt --seq 4
cp "$fixtures/llama_biased/model.safetensors" model
run scratch --model model --from-scratch --data ids.bin --seq 4 --steps 1
agree random scratch 0
echo passed
