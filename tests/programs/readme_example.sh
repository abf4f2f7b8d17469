#!/usr/bin/env bash
# readme_example.sh ROOT: the README's program is examples/mlp.cpp, which is built and run.
set -euo pipefail
awk '/^```/ { on = /cpp/; next } on' "$1/README.md" | diff - "$1/examples/mlp.cpp"
