# shellcheck shell=bash
# Sourced by the run scripts: installs what is missing, and configures $ZEROPAR_BUILD or build/.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${ZEROPAR_BUILD:-$root/build}
export CCACHE_BASEDIR=$root # so that checkouts in different folders share the cache
export CCACHE_DEPEND=1      # so that a miss does not preprocess twice

example_packages=(g++ cmake ninja-build ccache libdnnl-dev libboost-json1.81-dev libxxhash-dev libcli11-dev)
# shellcheck disable=SC2034 # for the scripts that source this
test_packages=("${example_packages[@]}" doctest-dev libbenchmark-dev libopenmpi-dev openmpi-bin
  iproute2 libdlpack-dev git jq)
# shellcheck disable=SC2034
simulator_packages=(clang-22 libomp-22-dev)
# For a build whose GPU code will not run, and whose benchmarks will not be timed.
# shellcheck disable=SC2034
unoptimised=(-DZEROPAR_UNTIMED_FLAGS=-O0 -DCMAKE_CUDA_ARCHITECTURES=80-virtual
  "-DCMAKE_CUDA_FLAGS_RELEASE=-O0 -Ofc=max")

# install_packages NAME...: Debian packages. Without the right to install, it says which, and exits.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "Not a Debian system, so assuming that the equivalents of these exist: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    # Debian 12 has Boost.JSON under a versioned name only.
    if [[ $package == libboost-json1.81-dev ]] && ! grep -qs bookworm /etc/os-release; then
      package=libboost-json-dev
    fi
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  if ((EUID != 0)); then as_root=(sudo -n); fi
  if "${as_root[@]}" true 2>/dev/null; then
    echo "Installing ${missing[*]}" >&2
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    "${apt[@]}" update >&2 || true # one broken source need not stop the rest
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null && return
  fi
  echo "Cannot install what is missing. As root, run:" >&2
  echo "  apt-get update && apt-get install -y ${missing[*]}" >&2
  exit 1
}

# configure CMAKE_ARGUMENT...
configure() {
  local generator=()
  if [[ ! -e $build/CMakeCache.txt ]] && command -v ninja >/dev/null; then generator=(-G Ninja); fi
  cmake -S "$root" -B "$build" "${generator[@]}" --log-level=WARNING "$@" >/dev/null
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
