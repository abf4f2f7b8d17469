#!/usr/bin/env bash
# phases.sh [PHASE...]: what tests/run.sh --gpu does, as docs/contributing.md describes it. Each phase builds
# only what it needs, goes on after a failure, and writes all output to PHASE.log.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../cmake/setup.sh"

all_phases=(speed tests programs sanitizer profile libtorch)
build=$(realpath -m "${ZEROPAR_GPU_BUILD:-$root/build-gpu}")
logs=$(realpath -m "${OUT:-$build/logs}")
train=$build/examples/train
phase_seconds=470                             # with the build
least_seconds=180                             # what a phase still has after a slow build
step_seconds=${ZEROPAR_GPU_STEP_SECONDS:-150} # for one test or one run
failures=()
skipped=()
export PYTHONUNBUFFERED=1

say() { echo "$*" | tee -a "$log"; }
seconds_left() { echo $((deadline > SECONDS ? deadline - SECONDS : 0)); }

# limited SECONDS COMMAND...: timeout ends the command's children too, by giving them a process group.
# Ctrl-C does not reach that group, so it is passed on.
limited() (
  timeout --kill-after=5 "$@" </dev/null &
  trap 'kill $! 2>/dev/null' INT TERM
  wait $!
)

# step NAME shown|quiet SECONDS COMMAND...: the standard output of a shown step is also printed.
step() {
  local name=$1 console=1 start=$SECONDS limit lines status=0 verdict=passed
  limit=$(($3 < $(seconds_left) ? $3 : $(seconds_left)))
  if ((limit == 0)); then
    say "$name: NOT RUN, since the phase has no time left"
    failures+=("$name")
    return
  fi
  [[ $2 == shown ]] || console=3
  echo "\$ ${*:4}" >>"$log"
  lines=$(wc -l <"$log")
  # shellcheck disable=SC2094 # both append
  { limited "$limit" "${@:4}" 2>>"$log" | tee -a "$log" >&$console; } 3>/dev/null || status=$?
  if ((status == 0)); then
    if grep -q '\*\*\*Skipped' < <(tail -n +"$lines" "$log"); then verdict=skipped skipped+=("$name"); fi
  else
    verdict="FAILED with status $status"
    if ((status == 124 || SECONDS - start > limit)); then verdict="FAILED at its time limit"; fi
    failures+=("$name")
    tail -n +$((lines + 1)) "$log" | tail -n 12 | cut -c 1-200 | sed 's/^/    /'
  fi
  say "$name: $verdict, $((SECONDS - start)) s"
}

configure_for_gpu() {
  local header missing=()
  for header in "${bundled_headers[@]}"; do
    "${CXX:-g++}" -I"$bundle/include" -x c++ -E - &>/dev/null <<END || missing+=("$header")
#if !__has_include(<$header>)
#error
#endif
END
  done
  if ((${#missing[@]})); then
    echo "CMake must download the libraries of ${missing[*]}. If this machine has no network, run"
    echo "tests/run.sh --bundle on one that has, and bring build-deps/ along."
  fi
  use_bundle
  [[ -e $bundle/include/cudnn_frontend.h ]] || try_cudnn_frontend
  configure -DZEROPAR_CUDA=ON -DZEROPAR_{GPUSIM,ONEDNN,MPI,BUILD_BENCHMARKS,JOIN_GPU_TESTS}=OFF
}

# prepare TARGET...: a build has no time limit, but it uses up the phase's time.
prepare() {
  local start=$SECONDS
  say "Building $*"
  if ! build_targets "$@" >>"$log" 2>&1; then
    grep -m 8 -E 'error|FAILED' "$log" | cut -c 1-300 || true
    say "build of $*: FAILED"
    failures+=("build of $*")
    return 1
  fi
  say "build of $*: passed, $((SECONDS - start)) s"
  deadline=$((deadline > SECONDS + least_seconds ? deadline : SECONDS + least_seconds))
}

# each_test CTEST_ARGUMENT...: makes a step of each GPU test that the arguments select.
each_test() {
  local tests test skipped_before=${#skipped[@]}
  tests=$(ctest --test-dir "$build" --show-only --label-regex '^gpu$' "$@" | sed -n 's/^ *Test *#[0-9]*: //p')
  [[ -n $tests ]] || { say "$phase: FAILED, since ctest lists no test" && failures+=("$phase"); }
  for test in $tests; do
    step "$test" quiet "$step_seconds" ctest --test-dir "$build" --verbose --tests-regex "^$test\$"
  done
  if [[ -n $tests ]] && ((${#skipped[@]} - skipped_before == $(wc -w <<<"$tests"))); then
    say "$phase: FAILED, since every test was skipped; $log says why"
    failures+=("$phase")
  fi
}

run_speed() {
  local timing=(python3 "$root/benchmarks/cuda/on_gpu.py" "$train" --cache "$build/torch-cache") built=true
  # The build leaves the GPU and most cores idle, so PyTorch compiles its kernels meanwhile.
  timeout --kill-after=5 "$phase_seconds" "${timing[@]}" --only-compile </dev/null &>"$build/torch-compile.log" &
  compiling=$!
  prepare train || built=false
  stop_compiling
  cat "$build/torch-compile.log" >>"$log"
  $built || return 0
  step "train --check" shown "$step_seconds" "$train" --check --backend cuda
  step timing shown "$phase_seconds" "${timing[@]}" --seconds $(($(seconds_left) - 5)) --run-seconds "$step_seconds"
}

stop_compiling() {
  [[ -n ${compiling-} ]] || return 0
  kill "$compiling" 2>/dev/null || true
  wait "$compiling" || true
  compiling=
}

run_tests() {
  prepare gpu_tests || return 0
  each_test --label-exclude '^train$'
}

run_programs() {
  prepare train || return 0
  each_test --label-regex '^train$'
}

run_sanitizer() {
  local sanitizer toolkit attention tool
  toolkit=$(sed -n 's/^CUDAToolkit_BIN_DIR:PATH=//p' "$build/CMakeCache.txt")
  if ! sanitizer=$(PATH=$toolkit:$PATH command -v compute-sanitizer); then
    say "sanitizer: FAILED, since compute-sanitizer is neither in $toolkit nor on PATH; install that part of the toolkit"
    failures+=(sanitizer)
    return
  fi
  prepare gpu_tests train || return 0
  # Some tests provoke errors of the API on purpose.
  local sanitize=("$sanitizer" --error-exitcode 1 --report-api-errors no)
  local kernels=("$build/tests/gpu_tests" 1 '--source-file=*backend/cuda/*' "--test-suite-exclude=large,nccl")
  for attention in cudnn builtin; do
    step "memcheck of train with $attention attention" quiet "$step_seconds" "${sanitize[@]}" --tool memcheck \
      "$train" --backend cuda --attention "$attention" --steps 2
  done
  step "memcheck of the kernels" quiet "$step_seconds" "${sanitize[@]}" --tool memcheck "${kernels[@]}"
  for tool in synccheck racecheck; do
    step "$tool of the kernels" quiet "$step_seconds" "${sanitize[@]}" --tool $tool --kernel-name kns=zeropar \
      "${kernels[@]}"
  done
}

run_profile() {
  prepare train || return 0
  step profile shown "$phase_seconds" env STEPS="${STEPS:-8}" python3 "$root/benchmarks/cuda/by_kernel.py" \
    "$train" "$logs" --run-seconds "$step_seconds"
}

run_libtorch() {
  local python=${ZEROPAR_PEER_PYTHON:-python3}
  if ! "$python" -c 'import torch; assert torch.version.cuda' 2>>"$log"; then
    say "libtorch: skipped, since $python has no PyTorch with CUDA"
    skipped+=(libtorch)
    return
  fi
  step libtorch shown "$phase_seconds" "$python" "$root/tests/peers/libtorch.py" "$build/libtorch" --cuda
}

(($#)) || set -- "${all_phases[@]}"
for phase; do
  if ! declare -F "run_$phase" >/dev/null; then
    echo "There is no phase $phase. The phases are: ${all_phases[*]}" >&2
    exit 2
  fi
done
if [[ ! $step_seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "ZEROPAR_GPU_STEP_SECONDS must be a whole number of seconds, and not $step_seconds" >&2
  exit 2
fi
if ! gpus=$(nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>&1); then
  echo "--gpu needs an NVIDIA GPU and its driver, but nvidia-smi fails: $gpus" >&2
  exit 1
fi

trap stop_compiling EXIT
trap 'exit 130' INT # Otherwise Ctrl-C would end only the step.
mkdir -p "$logs"
provide_cmake
for phase; do
  log=$logs/$phase.log deadline=$((SECONDS + phase_seconds))
  : >"$log"
  say "== $phase, on $(nproc) cores and $gpus"
  if [[ -z ${configured-} ]]; then
    configure_for_gpu 2>&1 | tee -a "$log"
    configured=true
  fi
  "run_$phase"
done

echo "The logs are in $logs"
if ((${#skipped[@]})); then printf 'Skipped: %s\n' "${skipped[@]}"; fi
if ((${#failures[@]})); then
  printf 'FAILED: %s\n' "${failures[@]}"
  exit 1
fi
echo "Everything that ran has passed"
