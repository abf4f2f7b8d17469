#!/usr/bin/env bash
# Installs what is missing, builds the train program and runs it with these arguments. With none, it
# trains a small Llama on real text under ZeRO-3. It uses this machine's GPUs, or says why it cannot.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

gpus=0    # how many of them train can use
obstacle= # why it cannot use those that are there

look_for_gpus() {
  local listed visible
  if ! listed=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>&1); then
    if [[ $(lspci -d 10de: 2>/dev/null) =~ (VGA|3D).*controller ]]; then
      obstacle="NVIDIA's driver is missing, too old or not loaded, since nvidia-smi fails: ${listed%%$'\n'*}"
    fi
    return
  fi
  gpus=$(grep -cE '^([89]|[1-9][0-9])\.' <<<"$listed") ||
    obstacle="zeropar needs compute capability 8.0 or more, and it has ${listed%%$'\n'*}"
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then # which nvidia-smi ignores
    local before_none=,$CUDA_VISIBLE_DEVICES, # CUDA stops reading at an entry of -1.
    before_none=${before_none%%,-1,*}
    IFS=, read -ra visible <<<"${before_none#,}"
    if ((${#visible[@]} < gpus)); then gpus=${#visible[@]}; fi
    ((${#visible[@]})) || obstacle="CUDA_VISIBLE_DEVICES hides it"
  fi
}

configure_train() {
  local first_time=()
  if [[ ! -e $build/build.ninja && ! -e $build/Makefile ]]; then
    first_time=(-DZEROPAR_BUILD_TESTS=OFF -DZEROPAR_BUILD_BENCHMARKS=OFF)
    command -v "${CXX:-g++}" >/dev/null || install_packages g++
    command -v ninja >/dev/null || command -v make >/dev/null || install_packages ninja-build
    try_packages cmake ninja-build "${optional_packages[@]}" || echo "Going on without them" >&2
  fi
  use_bundle
  if ((gpus)) && [[ ! -e $bundle/include/cudnn_frontend.h ]]; then try_cudnn_frontend; fi
  # This runs every time, so that it finds what has been installed since, and the GPUs of this node.
  configure "${first_time[@]}"
}

# A launcher starts this script once for each process. One of them builds, while the others wait.
mkdir -p "$build"
started=$(date +%s%N)
exec {lock}>>"$build/run.lock"
flock "$lock" || echo "Going on without a lock on $build" >&2
last_built=$(<"$build/run.lock")
needs_build=$((${last_built:-0} < started || ${last_built:-0} > $(date +%s%N)))

look_for_gpus
if ((needs_build)); then configure_train; fi
if ! grep -q 'examples/train/cuda\.cu' "$build/compile_commands.json"; then
  lack=$(sed -n 's/^-- zeropar: \(.*no CUDA back end.*\)/\1/p' "$build/configure.log")
  lack=${lack:-"the CUDA back end is turned off; run cmake -DZEROPAR_CUDA=AUTO $build"}
  if [[ " $* " =~ \ --backend[\ =]cuda\  ]]; then
    echo "--backend cuda cannot work: $lack" >&2
    exit 1
  fi
  if ((gpus)); then gpus=0 obstacle=$lack; fi
fi
if ((needs_build)); then
  build_targets train
  date +%s%N >"$build/run.lock"
fi
exec {lock}>&-

# train takes the last of a repeated flag, so the user's own --backend wins. Naming CUDA here turns a
# driver that is too old into an error, where train alone would choose the CPU.
backend=()
if ((gpus)); then
  backend=(--backend cuda)
elif [[ -n $obstacle ]] || (($# == 0)); then
  backend=(--backend cpu)
fi
[[ -z $obstacle ]] || echo "This machine has a GPU, but train cannot use it: $obstacle" >&2

if (($# == 0)); then # Each layout takes about 8 samples in a step.
  tasks=${PMI_SIZE:-${SLURM_STEP_NUM_TASKS:-1}}
  if [[ -v SLURM_PTY_PORT && -t 0 ]]; then tasks=1; fi # It was typed into srun's shell.
  processes=${OMPI_COMM_WORLD_SIZE:-${WORLD_SIZE:-$tasks}}
  case $processes,$gpus in
    [2-9],* | [1-9][0-9]*,*) set -- --micro-batch $(((processes + 7) / processes)) ;;
    *,1) set -- --micro-batch 8 ;;
    *,2 | *,3) set -- --mesh dp=2 --micro-batch 4 ;;
    *) set -- --mesh dp=2,tp=2 --micro-batch 4 ;;
  esac
  set -- "$@" --zero 3 --lr 2e-3 --steps 300
fi
exec "$build/examples/train" "${backend[@]}" "$@"
