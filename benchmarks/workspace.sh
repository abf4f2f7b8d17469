# shellcheck shell=bash
# Sourced by the benchmarks that run train.

# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

# enter_workspace [TRAIN]: sets `program`, which it builds if none is given, and enters a temporary folder.
enter_workspace() {
  (($#)) || "$root/examples/run.sh" --version
  # shellcheck disable=SC2034 # for the scripts that source this
  program=$(realpath "${1:-$build/examples/train}")
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work" || exit
}

# milliseconds COMMAND...: how long it takes.
milliseconds() {
  local start
  start=$(date +%s%N)
  "$@" >/dev/null || return
  echo $((($(date +%s%N) - start) / 1000000))
}

# Reads lines of "A B", and prints the medians of both and of A / B, with that ratio's range, as cells.
ratio_cells() {
  awk '{ print "[" $1 "," $2 "]" }' | jq -rs 'def median: sort | .[length / 2 | floor];
    map(100 * .[0] / .[1] | round / 100) as $ratios |
    "\(map(.[0]) | median) | \(map(.[1]) | median) | \($ratios | median) (\($ratios | min) to \($ratios | max))"'
}
