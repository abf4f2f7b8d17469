#!/usr/bin/env bash
# Format, lint, types and each header alone, all with warnings as errors. .ci/run prepares for it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=cmake/setup.sh
source cmake/setup.sh
python_environment lint .ci/requirements.txt
tools=$build/lint/bin

echo "clang-format"
git ls-files -z '*.hpp' '*.cpp' '*.cu' '*.cuh' | xargs -0 clang-format-22 --dry-run -Werror

echo "scripts"
git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck -x
git ls-files -z '*.py' | xargs -0 "$tools/ruff" format --check
git ls-files -z '*.py' | xargs -0 "$tools/ruff" check
git ls-files -z '*.py' ':!:tests' | xargs -0 -n 1 "$tools/mypy" --strict --ignore-missing-imports

echo "the API reference"
"$tools/python" .ci/public_names.py

echo "each header alone"
"$tools/python" .ci/each_header.py "$build"

echo "clang-tidy"
"$tools/python" .ci/tidy.py "$build"
