#!/usr/bin/env bash
# train_long_run_test.sh TRAIN FIXTURES cpu|cuda: epochs, validation, checkpoints, signals and export.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

ids() { for ((i = 0; i < $1; ++i)); do printf '%b\0' "$(printf '\\x%02x' $(((i * i + $2) % 37)))"; done; }
ids 81 0 >ids.bin # 10 samples
ids 41 5 >other.bin
model=(--model "$2/llama_biased" --seq 8 --threads 1 --backend "$3")
[[ $3 == cpu ]] || model+=(--share-device)
job=("${model[@]}" --data ids.bin)
if ! "$train" "${job[@]}" --steps 0 >/dev/null 2>error; then
  [[ $(<error) == *"needs a GPU"* ]] || fail "$(<error)"
  echo "skipped: $(<error)"
  exit 77
fi
figures() { sed -E 's/"step_ms": [^,]*//' "$1"; }
four=("${job[@]}" --micro-batch 2 --accum 2)

# An epoch's last two samples
for case in "keep 32 32 16 32 32 16" "drop 32 32 32 32" "fill 32 32 32 32 32"; do
  run epochs "${four[@]}" --epochs 2 --last-batch "${case%% *}"
  [[ $(field tokens epochs | xargs) == "${case#* }" ]] || fail "$case: got $(field tokens epochs | xargs)"
done

# A resumed run has the bits of an unbroken one, and its metrics file the same lines.
noisy=("${job[@]}" --mesh dp=2 --zero 3 --accum 2 --precision bf16 --dropout 0.1 --warmup 8 --epochs 4)
run unbroken "${noisy[@]}" --steps 10 --eval-data other.bin --eval-every 4
run broken "${noisy[@]}" --steps 8 --eval-data other.bin --eval-every 4 --save saved --save-every 2 \
  --keep 3 --copy-to copies
[[ $(echo copies/*) == *-step-2\ *-step-4\ *-step-6\ *-step-8 && $(echo saved/*) != *-step-2\ * ]] ||
  fail "kept $(echo saved/*), and copied $(echo copies/*)"
run broken "${noisy[@]}" --steps 10 --eval-data other.bin --eval-every 4 --resume copies/*-step-6 2>error
[[ $(figures unbroken) == "$(figures broken)" && ! -s error ]] || fail "the resumed run differs"
[[ $(grep eval_loss unbroken | field step /dev/stdin | xargs) == "4 8 10" ]] || fail "--eval-every"

# Another layout, on the CPU. Validation is the loss that a step on that data would have.
run unbroken "${four[@]}" --precision fp32 --steps 5
run broken "${job[@]}" --precision fp32 --steps 3 --mesh dp=2,tp=2 --accum 2 --zero 2 --save first \
  --eval-data other.bin --export exported
validation=$(grep eval_loss broken | field eval_loss /dev/stdin)
run broken "${four[@]}" --precision fp32 --steps 5 --mesh pp=2 --resume first --backend cpu --zero 0 \
  --save second
agree unbroken broken 1e-4
for source in "--resume first --weights-only" "--model exported"; do
  # shellcheck disable=SC2086 # two or three words
  run anew "${model[@]}" --precision fp32 $source --data other.bin --micro-batch 5 --steps 1
  awk -v a="$validation" -v b="$(field loss anew)" 'BEGIN { exit !((a - b)^2 < 1e-10 * a^2) }' ||
    fail "$source: the loss is $(field loss anew), but validation gave $validation"
  [[ $(field step anew) == 1 ]] || fail "$source did not start a new run"
done

refuses "of other data: 10 samples" "${model[@]}" --steps 4 --resume first --data other.bin
run reset "${model[@]}" --steps 4 --resume first --data other.bin --reset-data 2>error
[[ ! -s error && $(field step reset) == 4 && $(field epoch reset) == 1 ]] || fail "--reset-data"

# Three steps took 12 samples. The other 8 of two epochs take four steps of 2, so the decay has 7.
run halved "${job[@]}" --micro-batch 1 --accum 1 --epochs 2 --decay linear --lr 0.7 --resume first --save halves \
  --save-every 4 --save-foreground 2>error
rates=$(field lr halved | xargs printf '%.2f ')
[[ $rates == "0.40 0.30 0.20 0.10 " ]] || fail "the rates after a change of batch were $rates"

if [[ $3 == cuda ]]; then # short steps between replayed ones
  run eager "${job[@]}" --micro-batch 3 --epochs 2
  run captured "${job[@]}" --micro-batch 3 --epochs 2 --capture --save graphs --save-every-epochs 1
  agree eager captured 0
fi

# The same command is stopped again and again, and loses no step. Its status says that it is not done.
: >endless
for how in TERM:143 INT:130 USR1:138 file:75 time:75; do
  before=$(wc -l <endless) signal=${how%:*} limit=1h status=0
  [[ $signal != time ]] || limit=0.2s
  "$train" --metrics endless "${four[@]}" --mesh tp=2 --steps 100000000 --save stopped --auto-resume \
    --stop-after $limit --export never >output &
  while (($(wc -l <endless) < before + 2)) && kill -0 $! 2>/dev/null; do sleep 0.02; done
  case $signal in
    file) touch stopped/STOP ;;
    time) ;;
    *) kill "-$signal" $! ;;
  esac
  wait $! || status=$?
  ((status == ${how#*:})) || fail "$signal gave the status $status"
  steps=$(wc -l <endless)
  grep -q "^stopped at step $steps, saved as stopped/.*-step-$steps$" output || fail "$signal: $(<output)"
done
[[ $(field step endless) == "$(seq "$steps")" && ! -e never ]] || fail "steps were lost or repeated"

# Saving by time changes no bit.
run unbroken "${four[@]}" --steps 4
run timed "${four[@]}" --steps 4 --save timed.saves --save-interval 0.001s
agree unbroken timed 0
(($(find timed.saves -name manifest.json | wc -l) > 1)) || fail "--save-interval saved only at the end"

run board "${four[@]}" --steps 1 -o 'tensorboard={enabled: true, output_path: "logs", job_name: "a"}'
[[ $(echo logs/a/*) == logs/a/events.out.tfevents.[0-9]* ]] || fail "the config's TensorBoard folder"

mkdir empty
refuses "empty has no complete checkpoint" "${job[@]}" --resume empty
refuses "another model's checkpoint" --backend "$3" --resume first --model llama-tiny
refuses "already at step 3" "${job[@]}" --resume first --reset-data --steps 2 --export never
refuses "ids.bin" "${job[@]}" --save ids.bin
refuses "the same folder" "${job[@]}" --save a --copy-to ./a/
refuses "would overwrite the source model" "${job[@]}" --model exported --export exported
refuses "would overwrite the input other.bin" "${job[@]}" --eval-data other.bin --metrics other.bin
refuses "leaves none" "${job[@]}" --micro-batch 11 --last-batch drop
refuses "--eval-data" "${job[@]}" --eval-every 2
refuses "--save" "${job[@]}" --keep 2
echo passed
