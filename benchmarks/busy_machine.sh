#!/usr/bin/env bash
# busy_machine.sh [TRAIN]: whole runs with the default threads against runs with one thread, on an idle
# machine and beside two busy processes for each core. These are medians of five rounds.
set -euo pipefail
# shellcheck source=benchmarks/workspace.sh
source "$(dirname "${BASH_SOURCE[0]}")/workspace.sh"
install_packages jq
enter_workspace "$@"
unset OMP_WAIT_POLICY GOMP_SPINCOUNT

compare() {
  local job round default single
  for job in "llama-tiny --steps 60" "llama-small --steps 3 --seq 256"; do
    read -ra flags <<<"--backend cpu --model $job"
    for ((round = 0; round < 5; ++round)); do
      default=$(milliseconds "$program" "${flags[@]}")
      single=$(milliseconds "$program" "${flags[@]}" --threads 1)
      echo "$default $single"
    done >rounds
    echo "| ${job%% *} | $1 | $(ratio_cells <rounds) |"
  done
}

printf '| Model | Machine | Default, ms | One thread, ms | Ratio |\n|---|---|--:|--:|---|\n'
compare idle
for ((i = 0; i < 2 * $(nproc); ++i)); do
  while [[ -d $work ]] && kill -0 $$ 2>/dev/null; do
    for ((spin = 0; spin < 100000; ++spin)); do :; done
  done &
done
compare busy
