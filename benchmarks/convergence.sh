#!/usr/bin/env bash
# convergence.sh [TRAIN]: validation losses of llama-tiny after 2,000 steps on the demonstration's
# text. Fails unless FP8 and bf16 moments end within 1% of bf16.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"
(($#)) || "$root/examples/run.sh" --version
program=$(realpath "${1:-$build/examples/train}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Each run leaves lines of "STEP LOSS" in a file of its name.
run() {
  "$program" --backend cpu --threads 1 --precision bf16 --steps 2000 --seq 128 --micro-batch 4 \
    --lr 1e-3 --warmup 100 --decay cosine --weight-decay 0.1 --eval-split 0.1 --eval-every 100 \
    "${@:2}" | awk '$1 == "validation" { print $4, $6 }' >"$1"
}
run AdamW
run FP8 --precision fp8
run bf16-moments --state-dtype bf16
run another-seed --seed 1
run AdamW-3e-3 --lr 3e-3
run Muon --optimizer muon
run Muon-3e-3 --optimizer muon --lr 3e-3

last() { awk 'END { print $2 }' "$1"; }
target=$(sort -g <(last AdamW) <(last AdamW-3e-3) | head -1)
printf '| Run | Last loss | Against the first | Steps to %s |\n|---|--:|--:|--:|\n' "$target"
failed=0
for name in AdamW FP8 bf16-moments another-seed AdamW-3e-3 Muon Muon-3e-3; do
  awk -v name=$name -v first="$(last AdamW)" -v target="$target" '
    $2 <= target && !reached { reached = $1 }
    END {
      share = 100 * ($2 / first - 1)
      printf "| %s | %.4f | %+.2f%% | %s |\n", name, $2, share, reached
      exit name ~ /FP8|moments/ && (share > 1 || share < -1)
    }' $name || failed=1
done
exit $failed
