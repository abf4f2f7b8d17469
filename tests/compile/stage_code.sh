#!/usr/bin/env bash
# stage_code.sh STAGE_1_OBJECT OBJECT_WITH_ALL_STAGES
# Both are built without optimisation, so every function that they use has a symbol.
set -euo pipefail
stage_3_symbols() { nm -C "$1" | grep -cE 'GatheredWeights|GatheringStorage|Gradients<zeropar::Cpu, true>' || true; }

in_1=$(stage_3_symbols "$1") in_3=$(stage_3_symbols "$2")
echo "stage-3 symbols: $in_1 with Zero<1>, $in_3 with all stages"
((in_1 == 0 && in_3 > 0))
