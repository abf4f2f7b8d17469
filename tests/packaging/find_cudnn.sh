#!/usr/bin/env bash
# find_cudnn.sh CMAKE_ARGUMENT...: how the build gets cudnn-frontend, and what it does without it.
# The arguments say where the toolkit and its libraries are. Downloads come from local files.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export PYTHONHOME=$work/absent # so that no Python offers a frontend
unset CMAKE_PREFIX_PATH
given=("$@")

fail() { echo "FAILED: $1: $(<log)"; exit 1; }
says() { [[ $(tr -s ' \n' ' ' <log) == *"$1"* ]] || fail "CMake did not say '$1'"; }
has_cudnn() { grep -q zeropar_cudnn build/CMakeFiles/TargetDirectories.txt; }
configure() {
  cmake -S "$root" -B build -DZEROPAR_{BUILD_{EXAMPLES,TESTS,BENCHMARKS},FILES,MPI}"=OFF" \
    -DZEROPAR_CUDA=ON "${given[@]}" "$@" >log 2>&1
}

# write_frontend FOLDER MINOR_VERSION
write_frontend() {
  mkdir -p "$1/include"
  touch "$1/include/cudnn_frontend.h"
  printf '#define CUDNN_FRONTEND_%s_VERSION %d\n' MAJOR 1 MINOR "$2" PATCH 0 >"$1/include/cudnn_frontend_version.h"
}

write_frontend old 2
configure "-DZEROPAR_CUDNN_FRONTEND_URL=file://$work/frontend.tar.gz" "-DCMAKE_PREFIX_PATH=$work/old" ||
  fail "a failed download ended the build"
says "ignoring cudnn-frontend 1.2.0"
says "will not use cuDNN"
says "pip install --no-deps"
if has_cudnn; then fail "the unit is built without a frontend"; fi

write_frontend source 999
tar czf frontend.tar.gz source
configure || fail "the second run failed"
says "an earlier download"
if configure -DZEROPAR_CUDNN=ON -DFETCHCONTENT_FULLY_DISCONNECTED=ON; then fail "ON needs no frontend"; fi
says "FETCHCONTENT_FULLY_DISCONNECTED forbids"

configure -DFETCHCONTENT_FULLY_DISCONNECTED=OFF || fail "the download failed"
has_cudnn || fail "the downloaded frontend is not used"
configure -DZEROPAR_CUDNN=OFF || fail "OFF failed"
if has_cudnn; then fail "OFF is ignored"; fi
echo passed
