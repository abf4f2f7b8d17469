#!/usr/bin/env bash
# expect_one_error.sh SOURCE N COMPILER [FLAGS...]
# Passes if SOURCE, with MISTAKE=N, gives exactly one error: the comment that follows its #if.
set -euo pipefail
source=$1 mistake=$2
shift 2

expected=$(awk -v start="MISTAKE == $mistake\$" '
  $0 ~ start { on = 1; next }
  on && sub(/^ *\/\/ /, "") { printf "%s%s", gap, $0; gap = " "; next }
  { on = 0 }' "$source")
[[ -n $expected ]] || { echo "mistake $mistake has no expected text"; exit 1; }

output=$(LC_ALL=C "$@" "-DMISTAKE=$mistake" "$source" 2>&1) || true
errors=$(grep ' error: ' <<<"$output" || true)
if [[ $errors == *$'\n'* || $errors != *"zeropar: $expected"* ]]; then
  printf 'expected one error, "zeropar: %s", but got:\n%s\n' "$expected" "$output"
  exit 1
fi
