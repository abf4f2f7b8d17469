#!/usr/bin/env bash
# installed.sh BUILD: installs that build, moves the installation, and uses its four programs.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cmake --install "$1" --prefix "$work/first" >/dev/null
mv "$work/first" "$work/moved here"
cd "$work"
PATH="$work/moved here/bin:$PATH" "$here/use_programs.sh"

# The programs use the installation's files, and not the checkout's.
rm "moved here/share/zeropar/demo.txt"
if "moved here/bin/zeropar-train" --backend cpu --steps 1 2>errors; then exit 1; fi
grep -F "$work/moved here/share/zeropar/demo.txt" errors
