#!/usr/bin/env bash
# long_run.sh [TRAIN]: the resident memory of 10,000 steps with background saves, validation and
# logs. Fails if it grows by more than 1 MiB after the first fifth.
set -euo pipefail
# shellcheck source=benchmarks/workspace.sh
source "$(dirname "${BASH_SOURCE[0]}")/workspace.sh"
enter_workspace "$@"

echo '{"model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 64,
  "num_hidden_layers": 2, "num_attention_heads": 2}' >config.json
: >metrics
"$program" --model . --backend cpu --mesh dp=2,pp=2 --zero 3 --accum 2 --seq 16 \
  --dropout 0.1 --steps 10000 --save run --save-every 100 --keep 2 --metrics metrics \
  --tensorboard logs --{,eval-}data="$root/LICENSE" --eval-every 500 --eval-batches 2 >/dev/null &
train=$!
while status=$(grep RssAnon "/proc/$train/status" 2>/dev/null); do
  echo "$(wc -l <metrics) $status"
  sleep 0.1
done >samples
wait $train

# Each sample is "STEP RssAnon: KIB kB".
awk '{ fifth = $1 < 10000 ? int($1 / 2000) : 4; if ($3 > most[fifth]) most[fifth] = $3 }
  END {
    print "| Up to step | Most KiB |\n|--:|--:|"
    for (i = 0; i < 5; ++i) {
      printf "| %d | %d |\n", 2000 * (i + 1), most[i]
      failed = failed || most[i] == 0 || most[i] > most[0] + 1024
    }
    exit failed
  }' samples
