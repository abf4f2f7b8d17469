#!/usr/bin/env bash
# unit_settings.sh COMPILER SETTING FLAG...: two units link if both have the flags, or if neither has.
# If only one has them, the link must fail and name the setting, unless the other uses nothing that differs.
set -euo pipefail
include=$(cd "$(dirname "$0")/../../include" && pwd)
compiler=$1 setting=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

case $setting in
  openmp) header=backend/cpu/workers.hpp use='cpu::Workers(1, cpu::widest_isa()).threads() == 1' ;;
  onednn) header=backend/cpu/device.hpp use='cpu::has_bf16_instructions()' ;;
  mpi) header=comm/launch.hpp use='why_no_mpi({}) != nullptr' ;;
esac
echo "#include <zeropar/$header>
using namespace zeropar::detail;
bool NAME() { return $use; }" >unit.cpp
"$compiler" -std=c++20 -O2 -fPIC -I"$include" -c unit.cpp -DNAME=first -o with.o "${@:3}"
"$compiler" -std=c++20 -O2 -fPIC -I"$include" -c unit.cpp -DNAME=second -o without.o

echo "#include <zeropar/$header>" | "$compiler" -std=c++20 -fPIC -I"$include" -x c++ -c - -o unused.o
"$compiler" -shared with.o unused.o

for unit in with without; do
  objcopy --redefine-sym _Z5firstv=other_first --redefine-sym _Z6secondv=other_second $unit.o other.o
  "$compiler" -shared $unit.o other.o
done
for order in "with.o without.o" "without.o with.o"; do
  read -ra units <<<"$order"
  if "$compiler" -shared "${units[@]}" 2>errors; then echo "$order linked" && exit 1; fi
  grep "every_unit_or_none_must_have_$setting" errors
done
