#!/usr/bin/env bash
# first_run.sh CMAKE NVCC: examples/run.sh on machines that mocks imitate, one of them with CMake 3.22
# and no package for Boost.JSON. CMake really configures, but the build only writes a train that
# prints its arguments.
set -euo pipefail
real_cmake=$1 run=$(cd "$(dirname "$0")/../.." && pwd)/examples/run.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/bin" && cd "$work"
export PATH=$work/bin:$PATH ZEROPAR_BUILD=$work/build CMAKE_TOOLCHAIN_FILE=$work/machine.cmake CUDACXX=$2
unset CUDA_VISIBLE_DEVICES CUDAARCHS

fail() { echo "FAILED at line ${BASH_LINENO[-2]}: $*" && cat errors && exit 1; }
mock() { printf '#!/usr/bin/env bash\n%s\n' "$2" >"$1" && chmod +x "$1"; }
gpus() { mock bin/nvidia-smi "printf '%s\n' $*"; }
machine() { printf 'set(%s)\n' "ZEROPAR_MPI OFF CACHE STRING mock" "ZEROPAR_CUDNN OFF" "$@" >machine.cmake; }
says() { grep -q -- "$1" errors || fail "it did not say $1"; }

# runs PATTERN ARGUMENT...: train must get arguments that match the pattern.
runs() {
  local got
  got=$("$run" "${@:2}" 2>errors) || fail "examples/run.sh ${*:2}"
  # shellcheck disable=SC2053 # it is a pattern
  [[ $got == $1 ]] || fail "train got $got"
}

# shellcheck disable=SC2016 # the mocks expand their own arguments
{
  mock bin/cmake 'echo cmake version 3.22.1'
  mock train 'echo "$*"'
  mock wheel_cmake "[[ \$1 == --build ]] || exec '$real_cmake' \"\$@\"; echo >>builds; sleep \${BUILD_SECONDS:-0}
    install $work/train build/examples"
  mock bin/python3 '[[ $* == *install* ]] || exit 0
    [[ $* == *requirements-cmake.txt ]] || { echo "no network" >&2; exit 1; }
    [[ $* =~ --target\ ([^ ]*) ]] && install -D wheel_cmake "${BASH_REMATCH[1]}/cmake/data/bin/cmake"'
  mock bin/dpkg-query '[[ $* =~ boost|libdnnl ]] || echo installed'
  mock bin/apt-cache '[[ $* == *boost* ]] || echo "  Candidate: 2.5"'
  mock bin/apt-get 'echo "$*" >>apt.log; [[ $* != *boost* ]]'
  mock bin/sudo 'shift; exec "$@"'
  mock bin/lspci 'echo "17:00.0 3D controller: NVIDIA Corporation"'
}

# The first run has a GPU, but no toolkit.
gpus 9.0 && machine "CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit ON"
runs "--backend cpu --mesh dp=2,tp=2 --micro-batch 4 --zero 3 *"
says "has a GPU, but train cannot use it: no CUDA toolkit 12 or newer.*CUDA_HOME"
grep -q "install .* libdnnl-dev$" apt.log || fail "apt-get was asked: $(<apt.log)"
rm build/examples/train
if "$run" --backend cuda 2>errors || [[ -e build/examples/train ]]; then fail "it built without CUDA"; fi
says "backend cuda cannot work: no CUDA toolkit"

# The same folder takes up the toolkit once that is there.
machine
runs "--backend cuda --micro-batch 8 --zero 3 *"
says "compiled for sm_90$"
gpus 9.0 9.0 9.0 9.0
runs "--backend cuda --mesh dp=2,tp=2 --micro-batch 4 *"
CUDA_VISIBLE_DEVICES=1,3 runs "--backend cuda --mesh dp=2 --micro-batch 4 *"
CUDA_VISIBLE_DEVICES=GPU-1a-1b,GPU-2c,-1,3 runs "--backend cuda --mesh dp=2 --micro-batch 4 *"
CUDA_VISIBLE_DEVICES=-1 runs "--backend cpu --steps 1" --steps 1
says "CUDA_VISIBLE_DEVICES hides it"

# Under a launcher, one process builds and all run.
: >builds
for _ in 1 2 3; do BUILD_SECONDS=1 OMPI_COMM_WORLD_SIZE=3 runs "--backend cuda --micro-batch 3 --zero 3 *" & done
for job in $(jobs -p); do wait "$job"; done
[[ $(wc -l <builds) == 1 ]] || fail "three processes made $(wc -l <builds) builds"

gpus 7.5
runs "--backend cpu *"
says "compute capability 8.0 or more, and it has 7.5"

mock bin/nvidia-smi 'echo "cannot reach the driver"; exit 9'
runs "--backend cpu *"
says "driver is missing.*cannot reach the driver"
grep 'nvcc.*train/cuda\.cu' build/compile_commands.json | grep 'compute_80,sm_80' |
  grep -q 'arch=compute_80,code=sm_90' || fail "a build with no GPU does not cover sm_80 and sm_90"
if grep -q 'nvcc.* -O[1-3]' build/compile_commands.json; then fail "nvcc's own -O would undo the tests' -O0"; fi
echo passed
