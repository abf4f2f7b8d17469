#!/usr/bin/env bash
# check_test.sh TRAIN FIXTURES cpu|cuda: `train --check` passes on a sound machine, with every row.
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

job=(--check --backend "$3")
if [[ $3 == cuda ]]; then
  job+=(--share-device)
  "$train" --backend cuda --steps 0 >/dev/null 2>error || { echo "skipped: $(<error)"; exit 77; }
fi
has_row() { grep -qE "^$1  +$2" output || fail "no row for $1 in: $(<output)"; }

"$train" "${job[@]}" >output || fail "$(<output)"
[[ $(grep -cE '^Kernels: .* ok, [0-9]+% ' output) == 13 ]] || fail "$(<output)"
has_row "Matrix products in bf16" '[0-9.e-]*[1-9][0-9.e-]* TFLOP/s'
has_row Collectives "not tested on one rank"

"$train" "${job[@]}" --mesh dp=2,cp=2 --model gpt-tiny >output || fail "$(<output)"
for group in dp cp "dp and cp"; do
  for collective in all-reduce reduce-scatter all-gather all-to-all "send and receive"; do
    has_row "$group: $collective" "ok, exact"
  done
  has_row "$group: link bandwidth" '[0-9.e-]*[1-9][0-9.e-]* GB/s'
done
[[ $(tail -n 1 output) == "All checks passed." ]] || fail "$(<output)"
echo passed
