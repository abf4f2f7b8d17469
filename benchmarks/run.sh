#!/usr/bin/env bash
# Times zeropar beside PyTorch, interleaved, and prints the ratios; --help lists the options.
# Installs PyTorch into build/peers unless ZEROPAR_PEER_PYTHON names a Python that has it.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

install_packages "${test_packages[@]}" libtcmalloc-minimal4 libopenblas0-pthread
configure -DZEROPAR_BUILD_TESTS=ON -DZEROPAR_BUILD_BENCHMARKS=ON
build_targets train
[[ -n ${ZEROPAR_PEER_PYTHON-} ]] || python_environment peers "$root/benchmarks/requirements.txt"
exec "${ZEROPAR_PEER_PYTHON:-$build/peers/bin/python}" "$root/benchmarks/compare.py" \
  --train "$build/examples/train" "$@"
