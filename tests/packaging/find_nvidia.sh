#!/usr/bin/env bash
# find_nvidia.sh CMAKE: the search for the toolkit and for NVIDIA's libraries, in mock folders. Each
# step adds a place that must win over those before it.
set -euo pipefail
cmake=$1 project=$(cd "$(dirname "$0")" && pwd)/find_nvidia
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mocks="$work/with space"
mkdir "$mocks" && cd "$mocks"
unset CUDACXX CUDAToolkit_ROOT CUDA_PATH
export CUDA_HOME=$mocks/cuda_home MOCK_HOME=$mocks/home PYTHONPATH=$mocks/site

create() { for file; do install -D /dev/null "$file"; done; }
afresh() { rm -rf build; }

# expect library|runtime PATHS [CMAKE_ARGUMENT...]
expect() {
  "$cmake" -S "$project" -B build -DMOCKS="$mocks" -DCMAKE_PREFIX_PATH="$mocks/system" "${@:3}" >log
  local found
  found=$(<"$1")
  [[ ${found//"$mocks/"/} == "$2" ]] || { echo "line ${BASH_LINENO[0]}: found $found, and not $2" && exit 1; }
}

# A header without its library, a library without its header and another major version are no use.
create home/include/mock.h cuda_home/lib64/libmock.so.9 toolkit/include/mock.h toolkit/lib64/libmock.so{,.8}
expect library "NOTFOUND NOTFOUND"

create site/nvidia/mock/{include/mock.h,lib/libmock.so.9}
mkdir site/nvidia_mock_cu12-9.1.dist-info
expect library "NOTFOUND NOTFOUND"
grep -q "ignoring nvidia-mock-cu12 .* nvidia-mock-cu13" log
mkdir site/nvidia_mock_cu13-9.1.dist-info
touch -d yesterday site/nvidia_mock_cu13-9.1.dist-info
expect library "NOTFOUND NOTFOUND"
touch -d "last week" site/nvidia_mock_cu12-9.1.dist-info
expect library "site/nvidia/mock/include site/nvidia/mock/lib/libmock.so.9"

# A version that is too old does not hide the wheel.
create system/{include/some-linux-gnu/mock.h,lib/some-linux-gnu/libmock.so.9} && afresh
printf '#define MOCK_%s\n' "MAJOR 9" "MINOR 9" "PATCHLEVEL 7" >system/include/some-linux-gnu/mock_version.h
expect library "site/nvidia/mock/include site/nvidia/mock/lib/libmock.so.9"
grep -q "version 9.9.7 and zeropar needs 9.10.2" log
sed -i 's/MINOR 9/MINOR 10/' system/include/some-linux-gnu/mock_version.h && afresh
expect library "system/include/some-linux-gnu system/lib/some-linux-gnu/libmock.so.9"
create cuda_home/include/mock.h && afresh
expect library "cuda_home/include cuda_home/lib64/libmock.so.9"
create toolkit/targets/some-linux/{include/mock.h,lib/libmock.so.9} && afresh
expect library "toolkit/targets/some-linux/include toolkit/targets/some-linux/lib/libmock.so.9"
create home/lib/libmock.so.9 && afresh
expect library "home/include home/lib/libmock.so.9"

# A cached answer is dropped once its files are gone, and the user's own answer is kept.
rm home/lib/libmock.so.9
expect library "toolkit/targets/some-linux/include toolkit/targets/some-linux/lib/libmock.so.9"
expect library "home/include toolkit/lib64/libmock.so" \
  -DZEROPAR_MOCK_HEADERS="$mocks/home/include" -DZEROPAR_MOCK_LIBRARY="$mocks/toolkit/lib64/libmock.so"

# toolkit FOLDER VERSION
toolkit() {
  create "$1"/{bin/nvcc,lib/libcudart.so}
  cat >"$1/bin/nvcc" <<END
#!/bin/sh
echo 'Cuda compilation tools, release $2'
echo '#$ LIBRARIES=  "-L$mocks/$1/lib/stubs" "-L$mocks/$1/lib"' >&2
END
}

# The system's old toolkit comes first in CMake's search, but must supply neither nvcc nor the runtime.
toolkit system 11.5 && toolkit cuda_home 12.4 && toolkit named 13.0
no_real_nvcc=(-DCMAKE_FIND_USE_{SYSTEM_ENVIRONMENT,CMAKE_SYSTEM}_PATH"=OFF" -DCMAKE_MAKE_PROGRAM=/bin/true
  -G "Unix Makefiles")
afresh
expect runtime "cuda_home/bin/nvcc cuda_home/lib/libcudart.so" "${no_real_nvcc[@]}"
afresh
expect runtime "named/bin/nvcc named/lib/libcudart.so" -DCUDAToolkit_ROOT="$mocks/named"
afresh
CUDACXX=$mocks/named/bin/nvcc expect runtime "named/bin/nvcc named/lib/libcudart.so"
