#!/usr/bin/env bash
# convergence.sh demo|seeds [TRAIN]: validation losses of llama-tiny after 2,000 steps.
#   demo   Several epochs of the demonstration's text, with Muon too.
#   seeds  Part of one epoch of Python's standard library, from three seeds. It fails unless the mean
#          losses of FP8 and of bf16 moments are within 1% of bf16's.
set -euo pipefail
# shellcheck source=benchmarks/workspace.sh
source "$(dirname "${BASH_SOURCE[0]}")/workspace.sh"
enter_workspace "${@:2}"

# Each run leaves lines of "STEP LOSS" in a file of its name.
run() {
  "$program" --backend cpu --threads 1 --precision bf16 --steps 2000 --seq 128 --micro-batch 4 \
    --lr 1e-3 --warmup 100 --decay cosine --weight-decay 0.1 "${@:2}" |
    awk '$1 == "validation" { print $4, $6 }' >"$1"
}
last() { awk 'END { print $2 }' "$1"; }

demo() {
  local validate=(--eval-split 0.1 --eval-every 100) name target
  run AdamW "${validate[@]}"
  run FP8 "${validate[@]}" --precision fp8
  run bf16-moments "${validate[@]}" --state-dtype bf16
  run another-seed "${validate[@]}" --seed 1
  run AdamW-3e-3 "${validate[@]}" --lr 3e-3
  run Muon "${validate[@]}" --optimizer muon
  run Muon-3e-3 "${validate[@]}" --optimizer muon --lr 3e-3
  target=$(sort -g <(last AdamW) <(last AdamW-3e-3) | sed -n 1p)
  printf '| Run | Last loss | Steps to %s |\n|---|--:|--:|\n' "$target"
  for name in AdamW FP8 bf16-moments another-seed AdamW-3e-3 Muon Muon-3e-3; do
    awk -v name=$name -v target="$target" '$2 <= target && !reached { reached = $1 }
      END { printf "| %s | %.4f | %s |\n", name, $2, reached }' $name
  done
}

seeds() {
  cat "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"/[a-z]*.py >python.txt
  local seed
  for seed in 0 1 2; do
    local job=(--data python.txt --eval-split 0.05 --seed "$seed")
    run wide "${job[@]}"
    run fp8 "${job[@]}" --precision fp8
    run moments "${job[@]}" --state-dtype bf16
    echo "$seed $(last wide) $(last fp8) $(last moments)"
  done | awk 'BEGIN { print "| Seed | bf16 | FP8 | bf16 moments |\n|---|--:|--:|--:|" }
    { printf "| %s | %s | %s | %s |\n", $1, $2, $3, $4; wide += $2; fp8 += $3; moments += $4 }
    END {
      printf "| The mean, against bf16 | | %+.2f%% | %+.2f%% |\n", 100 * (fp8 / wide - 1), 100 * (moments / wide - 1)
      exit (fp8 / wide - 1) ^ 2 > 1e-4 || (moments / wide - 1) ^ 2 > 1e-4
    }'
}

case ${1-} in
  demo) demo ;;
  seeds) seeds ;;
  *) echo "usage: convergence.sh demo|seeds [TRAIN]" >&2 && exit 2 ;;
esac
