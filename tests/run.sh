#!/usr/bin/env bash
# Installs what is missing, builds everything and runs the tests. Arguments go to ctest.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

install_packages "${test_packages[@]}"
configure -DZEROPAR_BUILD_TESTS=ON -DZEROPAR_BUILD_BENCHMARKS=ON
build_targets all
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error "$@"
