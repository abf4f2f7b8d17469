#!/usr/bin/env bash
# on_gpu.sh TRAIN: one table of a 1B-parameter Llama's speed in bf16 on one GPU, beside PyTorch if
# python3 has it. MODEL (six sizes, as below), SEQ, MICRO_BATCH and PEAK_TFLOPS override defaults.
set -euo pipefail
train=$1 here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

read -r vocabulary hidden inner layers heads kv_heads <<<"${MODEL:-128256 2048 8192 16 32 8}"
seq=${SEQ:-2048} steps=16 warmup=4
printf '{"vocab_size": %d, "hidden_size": %d, "intermediate_size": %d, "num_hidden_layers": %d,
  "num_attention_heads": %d, "num_key_value_heads": %d, "max_position_embeddings": %d,
  "tie_word_embeddings": true}' \
  "$vocabulary" "$hidden" "$inner" "$layers" "$heads" "$kv_heads" "$seq" >"$scratch/config.json"

"$train" --backend cuda --steps 0 >"$scratch/summary"
gpu=$(sed -n 's/.* on GPU [0-9]* (\(.*\))$/\1/p' "$scratch/summary")
mebibytes=$(awk '{ print $(NF - 1) }' <<<"$gpu")
micro_batch=${MICRO_BATCH:-$((mebibytes > 70000 ? 8 : 2))}

# Dense bf16 peaks from NVIDIA's data sheets.
case $gpu in
  *H100*PCIe*) peak=756 ;;
  *H[12]00*NVL*) peak=835 ;;
  *H[12]00*) peak=989 ;;
  *A100*) peak=312 ;;
  *) peak=0 ;;
esac
peak=${PEAK_TFLOPS:-$peak}

# Useful work only: 6 per weight in a product, and causal attention's six half products.
weights=$((layers * hidden * (2 * hidden + 2 * hidden * kv_heads / heads + 3 * inner) + vocabulary * hidden))
flops_per_token=$((6 * weights + 6 * layers * hidden * seq))

row() {
  awk -v name="$1" -v ms="$2" -v tokens=$((micro_batch * seq)) -v flops=$flops_per_token -v peak="$peak" 'BEGIN {
    rate = 1000 * tokens / ms; tera = rate * flops / 1e12
    share = peak > 0 ? sprintf("%.1f%%", 100 * tera / peak) : "unknown: set PEAK_TFLOPS"
    printf "| %s | %.1f | %.0f | %.1f | %s |\n", name, ms, rate, tera, share
  }'
}

median_step() {
  "$train" --backend cuda --precision bf16 --model "$scratch" --seq "$seq" --micro-batch "$micro_batch" \
    --lr 1e-4 --steps $steps --metrics "$scratch/metrics" "$@" >/dev/null || return
  sed 's/.*"loss": \([^,]*\),.*/\1/' "$scratch/metrics" |
    awk 'NR == 1 { first = $1 } END { exit !($1 + 0 > 0 && $1 + 0 < first) }' ||
    { echo "the loss does not fall, so the time means nothing" >&2; return 1; }
  sed 's/.*"step_ms": \([^}]*\)}/\1/' "$scratch/metrics" | tail -n +$((warmup + 1)) | sort -g |
    sed -n "$(((steps - warmup) / 2))p"
}

echo "$gpu; $weights weights, $micro_batch x $seq tokens per step"
echo "| Trainer | Step, ms | Tokens/s | TFLOP/s | Share of peak |"
echo "|---|--:|--:|--:|--:|"
plain=$(median_step)
row "zeropar" "$plain"
captured=$(median_step --capture)
row "zeropar, captured" "$captured"
if ! python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
  echo "| PyTorch, torch.compile | not installed for CUDA | | | |"
elif peer=$(timeout 200 python3 "$here/peer.py" "$vocabulary" "$hidden" "$inner" "$layers" "$heads" \
  "$kv_heads" "$seq" "$micro_batch" $steps 2>"$scratch/error"); then
  row "PyTorch, torch.compile" "$peer"
  awk -v a="$plain" -v b="$captured" -v peer="$peer" \
    'BEGIN { printf "\nzeropar is %.2f times as fast as PyTorch.", peer / (a < b ? a : b) }'
else
  echo "| PyTorch, torch.compile | failed or timed out | | | |"
  tail -n 5 "$scratch/error" >&2
fi
printf '\n%s\n' "The aim on an H100: faster than PyTorch, and 50% of peak."
