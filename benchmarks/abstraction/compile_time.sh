#!/usr/bin/env bash
# Times the README's program through g++ -O2, and the build of a consumer of two files, with no cache.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
export CCACHE_DISABLE=1

timed() {
  local TIMEFORMAT="| $1 | %1R s |"
  time "${@:2}" >/dev/null
}

compile=(g++ -std=c++20 -O2 -fopenmp -DZEROPAR_WITH_ONEDNN "-I$root/include" -c "$root/examples/mlp.cpp")
timed "The README's program, from the headers alone" "${compile[@]}"
timed "The same with zeropar::precompiled" "${compile[@]}" -DZEROPAR_PRECOMPILED

consume() {
  cmake -S "$root/tests/packaging/consumer" -B build -DWAY=archive "-DFROM=$root" -DWITH_CUDA=OFF \
    -DTRAINS=ON -DCMAKE_CXX_FLAGS=-O2
  cmake --build build --parallel "$(nproc)"
}
timed "A consumer of two files, configured and built from the headers alone" consume
timed "zeropar::precompiled, once" cmake --build build --parallel "$(nproc)" --target zeropar_precompiled
