#!/usr/bin/env bash
# layering.sh INCLUDE_FOLDER: a folder of headers includes only itself and those before it.
set -euo pipefail
cd "$1"
allowed=() status=0
for folder in core backend comm tensor ops nn optim zero pipeline io engine data hosted finetuning \
  train models huggingface interop; do
  allowed+=(-e "include \"zeropar/$folder/")
  if grep -rn '#include "' "$folder" | grep -vF "${allowed[@]}"; then status=1; fi
done
for folder in */; do
  [[ ${allowed[*]} == *"zeropar/$folder"* ]] || { echo "$folder has no place in the order"; status=1; }
done
exit $status
