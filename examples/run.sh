#!/usr/bin/env bash
# Installs what is missing, builds the train program and runs it with these arguments. With none, it
# trains a small Llama on real text under ZeRO-3 and tensor parallelism.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

install_packages "${example_packages[@]}"
if [[ ! -e $build/build.ninja && ! -e $build/Makefile ]]; then
  configure -DZEROPAR_BUILD_TESTS=OFF -DZEROPAR_BUILD_BENCHMARKS=OFF
fi
build_targets train

(($#)) || set -- --backend cpu --mesh dp=2,tp=2 --zero 3 --micro-batch 4 --lr 2e-3 --steps 300
exec "$build/examples/train" "$@"
