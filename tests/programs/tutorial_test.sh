#!/usr/bin/env bash
# tutorial_test.sh TUTORIAL: a run that changes its mesh on the way ends where one rank does.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
loss_at() { awk -v step="$1" '$1 == "step" && $2 ~ "^" step "/" { print $4 }'; }

"$1" 1 1 1 20 "$work/alone" | tee "$work/log"
first=$(loss_at 1 <"$work/log") alone=$(loss_at 20 <"$work/log")
"$1" 2 2 2 10 "$work/spread"
"$1" 1 2 4 20 "$work/spread" | tee "$work/log"
[[ -z $(loss_at 10 <"$work/log") ]] || { echo "the run started anew"; exit 1; }
awk -v first="$first" -v a="$alone" -v b="$(loss_at 20 <"$work/log")" \
  'BEGIN { exit !(a + 0 > 0 && a < 0.5 * first && a - b < 2e-4 && b - a < 2e-4) }'
