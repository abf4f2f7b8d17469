#!/usr/bin/env bash
# flags.sh FOLDER: the programs there still have each flag that a release had.
set -euo pipefail
cat "$(dirname "$0")"/*/flags.txt | while read -r program flags; do
  help=$("$1/$program" --help)
  for flag in $flags; do
    grep -qE -- "(^ +|,)$flag([ ,]|\$)" <<<"$help" || { echo "$program has lost $flag"; exit 1; }
  done
done
