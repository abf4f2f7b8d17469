#!/usr/bin/env bash
# processes_test.sh CASES PART: runs the cases of tests/comm/cases.hpp as processes, and reads what
# each of them says. PART is one of the test_ functions below.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/programs/checks.sh
source "$here/checks.sh"
# shellcheck source=tests/programs/mpirun.sh
source "$here/mpirun.sh"

cases=$1
launcher=mpirun
never=3600 # a deadline that a test cannot wait for, so its error must be prompt
short=3

# The launcher ends no process and sees no failure, so that what ends a job is the library.
cat >process <<'EOF'
#!/bin/bash
me=${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}
trap "" USR1 # MPICH tells of an ended process with it.
"$@" >"output.$me" 2>"error.$me" &
echo $! >"pid.$me"
wait $! 2>/dev/null
echo $? >"ending.$me"
mv "ending.$me" "status.$me"
EOF
chmod +x process
export OMPI_MCA_orte_allowed_exit_without_sync=1 PRTE_MCA_prte_allowed_exit_without_sync=1

end_processes() {
  local file
  for file in pid.*; do
    if [[ -e $file && ! -e status.${file#pid.} ]]; then kill -9 "$(<"$file")" 2>/dev/null || true; fi
  done
  wait
}
trap 'end_processes; rm -rf "$PWD"' EXIT

# start CASE DP TP DEADLINE
start() {
  local p
  end_processes
  rm -f status.* pid.* error.*
  what=$* count=$(($2 * $3))
  if [[ $launcher == mpirun ]]; then
    mpi $count ./process "$cases" "$@" >launcher.log 2>&1 &
    return
  fi
  for ((p = 0; p < count; ++p)); do
    SLURM_PROCID=$p SLURM_LOCALID=$p SLURM_STEP_NUM_TASKS=$count ./process "$cases" "$@" meet &
  done
}

# ends PROCESS STATUS TEXT...
ends() {
  local p=$1 status=$2 limit=$((SECONDS + 100)) text
  shift 2
  until [[ -e status.$p ]]; do
    ((SECONDS < limit)) || fail "$what: process $p hangs"
    sleep 0.02
  done
  [[ $(<"status.$p") == "$status" ]] || fail "$what: process $p: $(cat "status.$p" "error.$p")"
  for text; do
    [[ $(<"error.$p") == *"$text"* ]] || fail "$what: process $p lacks \"$text\": $(<"error.$p")"
  done
}

all_end() {
  local p
  for ((p = 0; p < count; ++p)); do ends $p "$@"; done
  echo "$what: $(<error.0)"
}

succeeds() {
  start "$@"
  all_end 0
  [[ -z $(cat error.*) ]] || fail "$what printed: $(cat error.*)"
}

prompt_failures() {
  start throws 2 2 $never
  all_end 1 planted
  ends 2 1 "rank 1 reports: planted"
  start returns 2 1 $never
  all_end 1 "rank 0 waits in all-gather of 4 fp32 elements (layer 1)" "rank 1 has already returned"
  start gathers_another_layer 4 1 $never
  all_end 1 "ranks disagree" "rank 1 issued all-gather of 4 fp32 elements (layer 18)" "(layer 17)"
  start sends_something_else 3 1 $never
  all_end 1 "rank 0 issued receive of 4 fp32 elements (apples), but rank 1 issued send" "(pears)"
  start has_another_mesh 2 1 $never
  all_end 1 "rank 0 has the mesh dp=2,tp=1" "rank 1 has the mesh dp=1,tp=2"
}

deadlines() {
  local p chain="rank 2 waits in receive of 4 fp32 elements (pears) for rank 1, but rank 1"
  succeeds works_on_alone 2 1 $short
  start stalls 4 1 $short
  all_end 1 "$chain did not join it within ${short}000 ms"
  start stops 3 1 $short
  for p in 0 2; do ends $p 1 "$chain (process 1 on $HOSTNAME) does not answer"; done
  start dies 2 1 $short
  ends 0 1 "rank 1 (process 1 on $HOSTNAME) does not answer"
}

test_collectives() {
  succeeds definitions 2 1 $never
  succeeds definitions 2 2 $never
  succeeds definitions 4 1 $never
  succeeds sums 3 1 $never
  succeeds transport 2 1 $never
  [[ $(<output.0) == MPI ]] || fail "the transport is $(<output.0)"
  for name in long_messages groups_of_one allocates_nothing; do succeeds $name 2 1 $never; done
  OWN_MPI=multiple succeeds definitions 2 1 $never
  "$cases" allocates_nothing 2 1 $never || fail "threads allocate, or start MPI"
}

# shares_of COUNT MPIRUN_OPTIONS...: how many threads each rank takes, and its MiB.
shares_of() {
  mpi "$@" "$cases" hosts "$1" 1 $never | sed -E 's/.* ([0-9]+) threads? and ([0-9]+) MiB.*/\1 \2/' | uniq
}

test_launchers() {
  local cores memory
  read -r cores memory < <(shares_of 1)
  [[ $(shares_of 2) == "$((cores > 1 ? cores / 2 : 1)) $((memory / 2))" ]] || fail "unbound: $(shares_of 2)"

  OWN_MPI=single start hosts 2 1 $never
  all_end 1 MPI_THREAD_SERIALIZED
  LATE=1 start hosts 2 1 $never
  ends 0 1 "process 0 waited 2000 ms for all 2 processes to start MPI"

  local job=(hosts 2 1 "$never")
  RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 refuses "does not serve MPI" "${job[@]}"
  PMIX_RANK=1 TORCHELASTIC_RUN_ID=1 RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 refuses "does not serve" "${job[@]}"
  SLURM_PROCID=0 SLURM_NTASKS=2 "$cases" "${job[@]}" >output # a batch script, not a step of srun
  [[ $(wc -l <output) == 2 ]] || fail "a batch script's program did not run both ranks"
  export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2
  refuses "srun --mpi=pmix" "${job[@]}"
  PMI_RANK=0 refuses "process 0 of 2, but to MPI it is 0 of 1" "${job[@]}"
  PMI_RANK=0 refuses "has 4 ranks, but 2 processes were started" hosts 2 2 $never
  SLURM_PROCID=2 refuses "SLURM_PROCID is 2, but SLURM_STEP_NUM_TASKS is 2" "${job[@]}"
}

test_failures() {
  prompt_failures
  start gathers_less 2 1 $never
  all_end 1 "rank 0 issued all-gather of 4" "rank 1 issued all-gather of 3"
  start sends_instead 2 1 $never
  all_end 1 "wait for each other" "rank 0 waits in all-gather" "rank 1 waits in send"
  start all_send 2 1 $never
  all_end 1 "wait for each other" "rank 0 waits in send" "rank 1 waits in send"
  start wait_in_a_ring 2 2 $never
  all_end 1 "wait for each other" "rank "{0,1,2,3}" waits in all-gather"
}

test_deadlines() { deadlines; }

test_nccl_threads() {
  "$cases" definitions 3 2 $never || fail "threads through NCCL"
  for seed in 1 2; do
    GPUSIM_SEED=$seed "$cases" definitions 3 2 $never shared || fail "threads on one GPU"
  done
  refuses "rank 1 issued send of 4 fp32 elements (pears)" sends_something_else 3 1 $never
  refuses "rank 1 issued all-gather of 4 fp32 elements (layer 18)" gathers_another_layer 2 1 $never
}

test_nccl_mpi() {
  succeeds definitions 2 2 $never
  succeeds replays 2 1 $never
  start replays_another_graph 2 1 $never
  all_end 1 "ranks disagree" "(apples)" "(pears)"
  start loses_a_link 2 1 $never
  ends 0 1 "rank 0: NCCL failed" "rank 1 (process 1 on $HOSTNAME) does not answer"
  prompt_failures
  deadlines
}

test_nccl_files() {
  launcher=srun
  succeeds definitions 3 1 $never
  [[ -z $(find . -name 'meet*') ]] || fail "the rendezvous left files behind"
  prompt_failures
  deadlines
}

"test_$2"
echo passed
