#!/usr/bin/env bash
# tests/fuzz/run.sh [SECONDS [TARGET...]]  fuzzes each reader in turn, by default for 60 seconds.
# build/fuzz/TARGET keeps its corpus, its log, and any input that fails.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

known=(safetensors checkpoint token_files configs npy)
seconds=${1:-60}
targets=("${@:2}")
((${#targets[@]})) || targets=("${known[@]}")
for target in "${targets[@]}"; do
  if [[ ! $seconds =~ ^[1-9][0-9]*$ || " ${known[*]} " != *" $target "* ]]; then
    echo "Usage: $0 [SECONDS [TARGET...]], where the targets are ${known[*]}" >&2
    exit 2
  fi
done

install_packages clang-22 libclang-rt-22-dev llvm-22 ccache libboost-json-dev libxxhash-dev
sources=$root/tests/fuzz
sanitize=("-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all)

# compile SOURCE OBJECT
compile() {
  ccache clang++-22 -std=c++20 -O1 -gline-tables-only "${sanitize[@]}" -D_GLIBCXX_ASSERTIONS \
    -fsanitize-coverage-ignorelist="$sources/untraced.txt" -I"$root/include" -I"$root/tests" \
    -DZEROPAR_FIXTURES="\"$root/tests/fixtures\"" -c "$1" -o "$2"
}

mkdir -p "$build/fuzz"
cd "$build/fuzz"
echo '#include <boost/json/src.hpp>' >json.cpp # from source, so that it is sanitized too
compile json.cpp json.o
compile "$sources/libfuzzer.cpp" libfuzzer.o
if [[ -w /dev/shm ]]; then export TMPDIR=/dev/shm; fi # every input is written to files

for target in "${targets[@]}"; do
  mkdir -p "$build/fuzz/$target"
  cd "$build/fuzz/$target"
  compile "$sources/$target.cpp" target.o
  clang++-22 "${sanitize[@]}" target.o ../libfuzzer.o ../json.o -o fuzzer
  if ! ./fuzzer -max_total_time="$seconds" -max_len=16384 -timeout=10 -malloc_limit_mb=512 \
    -entropic_scale_per_exec_time=1 -dict=words.dict corpus &>log; then
    grep -v '^#[0-9]' log | tail -n 60
    echo "$target failed. To repeat it: cd $PWD && ./fuzzer INPUT" >&2
    exit 1
  fi
  echo "$target: $(grep -P '^#\d+\s+DONE' log)"
done
