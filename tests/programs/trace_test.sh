#!/usr/bin/env bash
# trace_test.sh TRAIN FIXTURES cpu|cuda
set -euo pipefail
# shellcheck source=tests/programs/checks.sh
source "$(dirname "$0")/checks.sh"

write_ids
job=(--model "$2/llama_biased" --data ids.bin --seq 8 --threads 1 --steps 4 --backend "$3" --zero 3
  -o zero_optimization.overlap_comm=true)
holds() { jq -e ".traceEvents | $1" trace.json >/dev/null || fail "the trace lacks: $1"; }

run plain "${job[@]}" --mesh dp=2
run traced "${job[@]}" --mesh dp=2 --trace trace.json
agree plain traced 0
holds 'map(select(.ph == "M").args.name) == ["rank 0 dp=0", "compute", "side", "rank 1 dp=1", "compute", "side"]'
holds 'map(select(.name == "zeropar step").tid) == [1, 1, 1, 1, 3, 3, 3, 3]'
holds 'any(.tid == 4 and (.name | startswith("dp: reduce-scatter")))'
holds 'all(.ph == "M" or (.ts >= 0 and .dur >= 0))'
# shellcheck disable=SC2016 # jq's variables
holds 'map(select(.tid == 1)) | map(select(.name == "zeropar step")) as $steps | map(select(.name == "Gemm")) |
  length > 0 and all(. as $k | $steps | any(.ts <= $k.ts + 1 and $k.ts + $k.dur <= .ts + .dur + 1))'
refuses "missing/trace.json" "${job[@]}" --trace missing/trace.json --steps 100000000
refuses "would overwrite the input" "${job[@]}" --trace ids.bin
if [[ $3 == cuda ]]; then
  run captured "${job[@]}" --capture --trace trace.json
  holds 'map(select(.name == "a captured step")) | length == 2'
fi
echo passed
