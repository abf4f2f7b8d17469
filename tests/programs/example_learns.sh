#!/usr/bin/env bash
# example_learns.sh EXAMPLE [ARGS]: it ends with "loss: from A to B", and B is a tenth lower or more.
set -euo pipefail
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT
output=$("$@")
echo "$output"
awk 'END { exit !($(NF - 3) == "from" && $NF + 0 == $NF && $NF < 0.9 * $(NF - 2)) }' <<<"$output"
