#!/usr/bin/env bash
# tests/run.sh [CTEST_ARGUMENTS]  installs what is missing, builds everything and runs the tests
# tests/run.sh --quick [CTEST_ARGUMENTS]  only the library's short suites on the CPU, for everyday work
# tests/run.sh --sanitize address|thread [CTEST_ARGUMENTS]  the tests under ASan and UBSan, or TSan
# tests/run.sh --peers            compares live with transformers, PEFT and LibTorch, all downloaded;
#                                 ZEROPAR_PEER_PYTHON and ZEROPAR_TRAIN may name existing programs
# tests/run.sh --launchers [slurm|torchrun|mpich]...  jobs under those programs, which it installs; as root
# tests/run.sh --fresh [--tests]  the first run and the Debian package, each in a minimal Debian; as root
# tests/run.sh --gpu [PHASE...]   times and tests the CUDA back end on a real GPU, with no network; the
#                                 phases are speed, tests, programs, sanitizer, profile and libtorch
# tests/run.sh --bundle           copies the headers that --gpu needs to build-deps/, to take along
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

# Tests share the cores, so idle OpenMP threads must not spin.
run_ctest() {
  OMP_WAIT_POLICY=passive ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error "$@"
}

test_everything() {
  install_packages "${test_packages[@]}"
  if command -v nvcc >/dev/null || [[ -d /usr/local/cuda ]]; then
    install_packages "${simulator_packages[@]}"
    try_cudnn_frontend
  fi
  configure -DZEROPAR_BUILD_TESTS=ON -DZEROPAR_BUILD_BENCHMARKS=ON
  build_targets all
  run_ctest "$@"
}

test_quickly() {
  install_packages "${test_packages[@]}"
  configure -DZEROPAR_BUILD_TESTS=ON -DZEROPAR_BUILD_BENCHMARKS=ON
  build_targets cpu_tests
  run_ctest --label-regex '^quick$' "$@"
}

# By clang, whose runtime also serves the simulator's CUDA units.
test_sanitized() {
  local options=() targets=(all) tests=(--label-exclude 'compiles|consumer|^gpu$')
  case ${1-} in
    address) options=("-DZEROPAR_SANITIZE=address,undefined") ;;
    thread)
      options=(-DZEROPAR_SANITIZE=thread -DZEROPAR_{CUDA,MPI,ONEDNN}"=OFF" -DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON)
      targets=(cpu_tests checkpoint_tests)
      tests=(--tests-regex '^(comm|zero|pipeline|train|embedding|checkpoints\.(saver|resume))$')
      ;;
    *) echo "Usage: $0 --sanitize address|thread" >&2 && exit 2 ;;
  esac
  install_packages "${test_packages[@]}" "${simulator_packages[@]}" libclang-rt-22-dev llvm-22
  build=$root/build-$1
  configure -DCMAKE_CXX_COMPILER=clang++-22 -DZEROPAR_BUILD_BENCHMARKS=OFF "${options[@]}" "${unoptimised[@]}"
  build_targets "${targets[@]}"
  run_ctest "${tests[@]}" "${@:2}"
}

test_against_peers() {
  if [[ -z ${ZEROPAR_TRAIN-} ]]; then
    install_packages "${test_packages[@]}"
    configure -DZEROPAR_BUILD_TESTS=ON -DZEROPAR_BUILD_BENCHMARKS=ON
    build_targets train example_generate gpt_logits pretrained_gradients
  fi
  [[ -n ${ZEROPAR_PEER_PYTHON-} ]] || python_environment peers "$root/tests/peers/requirements.txt"
  local comparison
  for comparison in round_trip families gpt2 vit_and_whisper token_files chat_files adapters \
    preferences chatting event_files; do
    "${ZEROPAR_PEER_PYTHON:-$build/peers/bin/python}" "$root/tests/peers/$comparison.py" \
      "${ZEROPAR_TRAIN:-$build/examples/train}"
  done
  install_packages "${test_packages[@]}" clang-tidy-22
  "${ZEROPAR_PEER_PYTHON:-$build/peers/bin/python}" "$root/tests/peers/libtorch.py" "$build/libtorch"
  jq -r '.[].file | select(test("/libtorch/[a-z0-9_]+\\.cpp$"))' "$build/libtorch/compile_commands.json" |
    xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy-22 -p "$build/libtorch" --quiet
}

test_under_mpich() {
  install_packages mpich libmpich-dev
  configure -DMPI_EXECUTABLE_SUFFIX=.mpich -DZEROPAR_MPI=ON -DZEROPAR_{CUDA,BUILD_BENCHMARKS}=OFF \
    -DCMAKE_BUILD_TYPE=None -DZEROPAR_UNTIMED_FLAGS=-O0
  build_targets train mpi_cases attach_cases
  "$root/tests/launchers/mpich_test.sh" "$build/examples/train" "$root/tests/fixtures" "$build/tests"
}

# Slurm and torchrun run in network namespaces, and start the simulator's train.
test_under_launchers() {
  (($#)) || set -- slurm torchrun mpich
  local launcher fixtures=$root/tests/fixtures simulated=$build/tests/simulated_train
  install_packages "${test_packages[@]}"
  if [[ $* != mpich ]]; then
    install_packages "${simulator_packages[@]}"
    configure -DZEROPAR_BUILD_TESTS=ON -DZEROPAR_{CUDA,GPUSIM,MPI}=ON
    build_targets simulated_train
  fi
  for launcher; do
    case $launcher in
      slurm)
        install_packages slurm-wlm munge
        "$root/tests/launchers/slurm_test.sh" "$simulated" "$fixtures"
        ;;
      torchrun)
        [[ -n ${ZEROPAR_PEER_PYTHON-} ]] || python_environment peers "$root/tests/peers/requirements.txt"
        "$root/tests/launchers/torchrun_test.sh" "$simulated" "$fixtures" \
          "$(dirname "${ZEROPAR_PEER_PYTHON:-$build/peers/bin/python}")/torchrun"
        ;;
      mpich) build=$build/mpich test_under_mpich ;;
      *) echo "Usage: $0 --launchers [slurm|torchrun|mpich]..." >&2 && exit 2 ;;
    esac
  done
}

make_bundle() {
  install_packages "${test_packages[@]}"
  if [[ ! -e /usr/include/boost/json.hpp ]]; then
    echo "Make the bundle on a system that has a package for Boost.JSON, such as Debian 12" >&2
    exit 1
  fi
  install_cudnn_frontend
  rm -rf "${bundle:?}/include"
  mkdir -p "$bundle/include"
  printf '#include <%s>\n' "${bundled_headers[@]}" |
    g++ -std=c++20 -x c++ -M - | grep -oP '/usr/include/\K((boost|CLI|doctest)/\S+|xxhash\.h)' | sort -u |
    # Boost chooses among its configuration headers by compiler, and nvcc is another one.
    (cd /usr/include && xargs cp -rL --parents -t "$bundle/include" boost/config)
  cp -r "$build/cudnn-frontend/include/." "$bundle/include"
  echo "The headers are in $bundle, which has $(du -sm "$bundle" | cut -f1) MiB"
}

case ${1-} in
  --quick) test_quickly "${@:2}" ;;
  --fresh) install_packages mmdebstrap git && exec "$root/tests/packaging/fresh_root.sh" "${@:2}" ;;
  --sanitize) test_sanitized "${@:2}" ;;
  --peers) test_against_peers ;;
  --launchers) test_under_launchers "${@:2}" ;;
  --gpu) exec "$root/tests/gpu/phases.sh" "${@:2}" ;;
  --bundle) make_bundle ;;
  *) test_everything "$@" ;;
esac
