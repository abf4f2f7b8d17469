#!/usr/bin/env bash
# Times zeropar beside PyTorch and DeepSpeed, interleaved, and prints the ratios; --help lists the options.
# Installs them into build/benchmark_peers unless ZEROPAR_PEER_PYTHON names a Python that has them.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

install_packages "${test_packages[@]}" libtcmalloc-minimal4 libopenblas0-pthread
configure -DZEROPAR_BUILD_TESTS=ON -DZEROPAR_BUILD_BENCHMARKS=ON
build_targets train product_floor window_cost
here=$root/benchmarks/peers
[[ -n ${ZEROPAR_PEER_PYTHON-} ]] || python_environment benchmark_peers "$here/requirements.txt"
exec "${ZEROPAR_PEER_PYTHON:-$build/benchmark_peers/bin/python}" "$here/compare.py" --build "$build" "$@"
