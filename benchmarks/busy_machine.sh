#!/usr/bin/env bash
# busy_machine.sh [TRAIN]: the steps' time with the default threads against that with one thread, beside
# none, two and five busy processes for each core. These are medians of five rounds.
set -euo pipefail
# shellcheck source=benchmarks/workspace.sh
source "$(dirname "${BASH_SOURCE[0]}")/workspace.sh"
install_packages jq
enter_workspace "$@"
unset OMP_WAIT_POLICY GOMP_SPINCOUNT

steps_ms() {
  rm -f metrics
  "$program" "$@" --metrics metrics >/dev/null && jq -s 'map(.step_ms) | add | round' metrics
}

compare() {
  local job round default single
  for job in "llama-tiny --steps 40" "llama-small --steps 3 --seq 128"; do
    read -ra flags <<<"--backend cpu --model $job"
    for ((round = 0; round < 5; ++round)); do
      default=$(steps_ms "${flags[@]}")
      single=$(steps_ms "${flags[@]}" --threads 1)
      echo "$default $single"
    done >rounds
    echo "| ${job%% *} | $1 | $(ratio_cells <rounds) |"
  done
}

printf '| Model | Busy processes | Default, ms | One thread, ms | Ratio |\n|---|--:|--:|--:|---|\n'
busy=0
for per_core in 0 2 5; do
  for (( ; busy < per_core * $(nproc); ++busy)); do
    while kill -0 $$ 2>/dev/null; do :; done & # Each ends with this script.
  done
  compare $busy
done
