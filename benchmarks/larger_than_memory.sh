#!/usr/bin/env bash
# larger_than_memory.sh [TRAIN]: trains a Llama with 12 GiB of state in memory, and then on the disk
# of TMPDIR with 4 GiB of address space. Fails unless the two give the same numbers.
set -euo pipefail
# shellcheck source=benchmarks/workspace.sh
source "$(dirname "${BASH_SOURCE[0]}")/workspace.sh"
enter_workspace "$@"

echo '{"model_type": "llama", "vocab_size": 256, "hidden_size": 2048, "intermediate_size": 8192,
  "num_hidden_layers": 12, "num_attention_heads": 16}' >config.json
job=("$program" --model . --backend cpu --precision fp32 --zero 3 --seq 32 --steps 3 --lr 1e-5)
"${job[@]}" --metrics unlimited
(
  ulimit -v $((4 << 20))
  "${job[@]}" --metrics limited --offload optimizer,param,gradient --offload-path state
)
untimed() { sed 's/"step_ms": [^,]*//' "$1"; }
diff <(untimed unlimited) <(untimed limited)
echo "The losses and gradient norms are the same."
