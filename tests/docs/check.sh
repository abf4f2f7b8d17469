#!/usr/bin/env bash
# check.sh COMPILER [FLAGS...]: the manual's C++ compiles, and its links lead somewhere. A block is
# included by contexts.cpp, or quoted from a file that is built, or is an example of the API
# reference, which api_contexts.cpp includes. See extract.awk.
set -euo pipefail
shopt -s nullglob
here=$(cd "$(dirname "$0")" && pwd)
blocks=$(mktemp -d)
trap 'rm -rf "$blocks"' EXIT
cd "$here/../.."
pages=(README.md docs/*.md docs/api/*.md)
awk -v folder="$blocks" -f "$here/extract.awk" "${pages[@]}"
status=0
fault() { echo "$*"; status=1; }

for block in "$blocks"/*.inc; do
  grep -qF "#include \"${block##*/}\"" "$here/contexts.cpp" || fault "contexts.cpp lacks ${block##*/}"
done
unindented() { sed 's/^ *//' "$1"; }
for block in "$blocks"/*.quote; do
  source=$(basename "${block%.*.quote}" | tr : /)
  [[ $(unindented "$source") == *"$(unindented "$block")"* ]] || fault "$source lacks: $(<"$block")"
done

anchors() { sed -n 's/^##* //p' "$1" | tr -cd '[:alnum:] _\n-' | tr '[:upper:] ' '[:lower:]-'; }
while IFS=: read -r page link; do
  link=${link#"]("} link=${link%")"}
  target=$page
  [[ $link == "#"* ]] || target=$(dirname "$page")/${link%#*}
  if [[ ! -e $target ]] || { [[ $link == *"#"* ]] && ! grep -qxF "${link#*#}" <(anchors "$target"); }; then
    fault "$page: the link $link leads nowhere"
  fi
done < <(grep -oE '\]\([^):, ]+\)' "${pages[@]}")

for unit in contexts api_contexts; do
  "$@" -std=c++20 -fsyntax-only -Iinclude -I"$blocks" "$here/$unit.cpp" || status=1
done
exit $status
