#!/usr/bin/env bash
# spills.sh [NVCC]: what ptxas reports for each kernel, as a table. Fails if one spills.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# One PTX serves both targets, since no kernel differs between them.
"${1:-nvcc}" -std=c++20 -O2 -fatbin -arch=compute_80 -code=sm_80,sm_90 -Xptxas -v \
  -I"$here/../../include" "$here/all_kernels.cu" -o /dev/null 2>&1 | c++filt | awk '
  /error|fatal/ { print; failed = 1 }
  /Compiling entry function/ {
    name = $0; sub(/.*(per_item|per_row|serial)_kernel</, "", name); sub(/[<,>].*/, "", name); sub(/.*::/, "", name)
    target = $NF ~ /90/ ? 90 : 80
    if (!(name in spilled)) { names[++count] = name; spilled[name] = 0 }
  }
  /spill stores/ { spilled[name] += $5 + $9; failed = failed || $5 + $9 > 0 }
  /Used [0-9]+ registers/ { if ($5 > most[name, target]) most[name, target] = $5 }
  END {
    print "| Kernel, all its variants | Most registers, sm_80 | sm_90 | Spilled bytes |\n|---|--:|--:|--:|"
    for (i = 1; i <= count; ++i) {
      n = names[i]
      printf "| %s | %d | %d | %d |\n", n, most[n, 80], most[n, 90], spilled[n]
    }
    exit failed || count == 0
  }'
