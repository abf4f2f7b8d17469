#!/usr/bin/env bash
# start_up.sh MODEL [TRAIN]: how long train takes to be ready for its first step on a Hugging Face folder,
# against a program that only reads the weights into memory. Each starts with the weights out of the
# page cache. These are medians of seven rounds.
set -euo pipefail
# shellcheck source=benchmarks/workspace.sh
source "$(dirname "${BASH_SOURCE[0]}")/workspace.sh"
model=$(realpath "$1")
install_packages jq
enter_workspace "${@:2}"

forget() { for file in "$model"/*.safetensors; do dd if="$file" iflag=nocache count=0 status=none; done; }
read_weights() {
  for file in "$model"/*.safetensors; do
    dd if="$file" of=/dev/null bs="$(stat -Lc %s "$file")" iflag=fullblock status=none
  done
}

printf '| Run | To the first step, ms | Reading alone, ms | Ratio |\n|---|--:|--:|---|\n'
for job in "--precision bf16" "--precision bf16 --lora r=8"; do
  read -ra flags <<<"$job --backend cpu --steps 0"
  for ((round = 0; round < 7; ++round)); do
    forget
    ready=$(milliseconds "$program" --model "$model" "${flags[@]}")
    forget
    echo "$ready $(milliseconds read_weights)"
  done >rounds
  echo "| \`$job\` | $(ratio_cells <rounds) |"
done
