#!/usr/bin/env bash
# consume.sh fetch|package|archive CMAKE_ARGUMENT...: builds and runs a project that takes zeropar in
# that way, outside the checkout. All three start from the source archive.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

only_library=(-DZEROPAR_BUILD_{EXAMPLES,TESTS,BENCHMARKS}"=OFF" -DZEROPAR_{MPI,CUDA}"=OFF")
cmake -S "$here/../.." -B packing "${only_library[@]}" >/dev/null
cmake --build packing --target package_source >/dev/null
tar xf packing/zeropar-*.tar.gz
source=$(echo "$work"/zeropar-*)
[[ ! -e $source/build && ! -e $source/.git ]] || { echo "the archive holds more than sources"; exit 1; }

case $1 in
  archive) from=$source ;;
  fetch)
    git -C "$source" init -q -b main
    git -C "$source" add .
    git -C "$source" -c user.name=test -c user.email=test@example.com commit -qm "The sources"
    from=file://$source
    ;;
  package)
    cmake -S "$source" -B installing "${only_library[@]}" >/dev/null
    cmake --install installing --prefix installed >/dev/null
    rm -r "$source" installing
    from="$work/moved here"
    mv installed "$from"
    ;;
esac

cp -r "$here/consumer" .
cmake -S consumer -B build -DWAY="$1" -DFROM="$from" "${@:2}"
cmake --build build
build/consumer "$here/../fixtures/llama_biased"
