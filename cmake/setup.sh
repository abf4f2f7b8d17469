# shellcheck shell=bash
# Sourced by the run scripts: installs what is missing, and configures $ZEROPAR_BUILD or build/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${ZEROPAR_BUILD:-$root/build}
bundle=$root/build-deps     # headers for a machine with no network, from tests/run.sh --bundle
export CCACHE_BASEDIR=$root # so that checkouts in different folders share the cache
export CCACHE_DEPEND=1      # so that a miss does not preprocess twice

# train can be built without these, or with copies that CMake downloads.
optional_packages=(ccache libdnnl-dev libboost-json-dev libxxhash-dev libcli11-dev)
example_packages=(g++ cmake ninja-build "${optional_packages[@]}")
# shellcheck disable=SC2034 # for the scripts that source this
test_packages=("${example_packages[@]}" doctest-dev libbenchmark-dev libopenmpi-dev openmpi-bin
  iproute2 libdlpack-dev git jq make python3)
# shellcheck disable=SC2034
simulator_packages=(clang-22 libomp-22-dev)
# shellcheck disable=SC2034
bundled_headers=(doctest/doctest.h CLI/CLI.hpp boost/json/src.hpp boost/crc.hpp boost/describe.hpp
  boost/mp11/algorithm.hpp xxhash.h)
# For a build whose GPU code will not run, and whose benchmarks will not be timed.
# shellcheck disable=SC2034
unoptimised=(-DZEROPAR_UNTIMED_FLAGS=-O0 -DCMAKE_CUDA_ARCHITECTURES=80-virtual
  "-DCMAKE_CUDA_FLAGS_RELEASE=-O0 -Ofc=max")

is_installed() { [[ $(dpkg-query -W -f='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }
is_offered() { [[ $(LC_ALL=C apt-cache policy "$1" 2>/dev/null) == *"Candidate: "[0-9]* ]]; }

# try_packages NAME...: installs Debian packages. If it cannot, it prints the command that would, and
# returns 1. Boost.JSON is left to CMake on a distribution that has no package for it.
try_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "Not a Debian system, so assuming that the equivalents of these exist: $*" >&2
    return
  fi
  local package absent=() missing=() as_root=() allowed=false
  local versioned_json=libboost-json1.81-dev # Debian 12 has it under this name only
  for package; do
    if [[ $package == libboost-json-dev ]] && is_installed $versioned_json; then continue; fi
    is_installed "$package" || absent+=("$package")
  done
  ((${#absent[@]})) || return 0

  if ((EUID != 0)); then as_root=(sudo -n); fi
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  if "${as_root[@]}" true 2>/dev/null; then
    allowed=true
    "${apt[@]}" update >&2 || true # one broken source need not stop the rest
  fi
  for package in "${absent[@]}"; do
    if [[ $package != libboost-json-dev ]] || is_offered "$package"; then
      missing+=("$package")
    elif is_offered $versioned_json; then
      missing+=("$versioned_json")
    fi
  done
  ((${#missing[@]})) || return 0

  if $allowed; then
    echo "Installing ${missing[*]}" >&2
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null && return
  fi
  echo "Cannot install what is missing. As root, run:" >&2
  echo "  apt-get update && apt-get install -y ${missing[*]}" >&2
  return 1
}

install_packages() { try_packages "$@" || exit 1; }

# try_wheel NAME REQUIREMENTS: unpacks Python wheels, without their dependencies, into build/NAME.
try_wheel() {
  local folder=$build/$1
  cmp -s "$2" "$folder/requirements.txt" && return
  python3 -m pip --version &>/dev/null || try_packages python3-pip || return
  echo "Installing $(<"$2") into $folder" >&2
  rm -rf "$folder.new"
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install -q --disable-pip-version-check --retries 1 \
    --only-binary :all: --no-deps --no-compile --target "$folder.new" -r "$2" >&2 || return
  cp "$2" "$folder.new/requirements.txt"
  rm -rf "$folder" # only now, so that a failure keeps what was there
  mv "$folder.new" "$folder"
}

# CMake looks for cuDNN's C++ headers in this folder.
install_cudnn_frontend() { try_wheel cudnn-frontend "$root/cmake/requirements-cudnn.txt"; }

try_cudnn_frontend() {
  install_cudnn_frontend || echo "pip could not install cudnn-frontend, so CMake will look for it" >&2
}

# Lets CMake find the bundle's headers, if there is a bundle.
use_bundle() {
  if [[ -d $bundle ]]; then export CMAKE_PREFIX_PATH=$bundle${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}; fi
}

has_recent_cmake() {
  [[ $(cmake --version 2>/dev/null) =~ ([0-9]+)\.([0-9]+) ]] &&
    ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 325))
}

# Where the system's CMake is too old, the wheel's comes first on PATH.
provide_cmake() {
  has_recent_cmake && return
  try_wheel cmake-wheel "$root/cmake/requirements-cmake.txt" &&
    PATH=$build/cmake-wheel/cmake/data/bin:$PATH && has_recent_cmake && return
  echo "zeropar needs CMake 3.25 or newer, and could not install it with pip. Put one on PATH." >&2
  exit 1
}

# configure CMAKE_ARGUMENT...: shows zeropar's notices, and keeps the rest in build/configure.log.
configure() {
  provide_cmake
  local generator=()
  if [[ ! -e $build/CMakeCache.txt ]] && command -v ninja >/dev/null; then generator=(-G Ninja); fi
  mkdir -p "$build"
  cmake -S "$root" -B "$build" "${generator[@]}" "$@" | tee "$build/configure.log" |
    sed -un 's/^-- \(zeropar: \)/\1/p' >&2
}

build_targets() {
  cmake --build "$build" --parallel "$(nproc)" --target "$@" >&2
}

# python_environment NAME REQUIREMENTS: makes build/NAME a virtual environment that has them.
python_environment() {
  local folder=$build/$1
  cmp -s "$2" "$folder/requirements.txt" && return
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  echo "Installing the Python packages of $2" >&2
  python3 -m venv "$folder"
  "$folder/bin/pip" install -q -r "$2" >&2
  cp "$2" "$folder/requirements.txt"
}
