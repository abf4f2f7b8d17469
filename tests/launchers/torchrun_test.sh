#!/usr/bin/env bash
# torchrun_test.sh SIMULATED_TRAIN FIXTURES TORCHRUN: the real torchrun, on two hosts of the test's own.
set -euo pipefail
programs=$(cd "$(dirname "$0")/../programs" && pwd)
# shellcheck source=tests/programs/checks.sh
source "$programs/checks.sh"
# shellcheck source=tests/programs/two_hosts.sh
source "$programs/two_hosts.sh"

write_ids
job=(--model "$2/llama_biased" --data ids.bin --seq 8 --precision fp32 --zero 3 --threads 1)
torchrun=(timeout 200 "$3" --no-python --master-addr host1)
export TMPDIR=$PWD

for backend in cuda cpu; do
  run threads "${job[@]}" --backend $backend --steps 4 --mesh dp=2
  host 1 "${torchrun[@]}" --nproc-per-node 2 "$train" "${job[@]}" --backend $backend --steps 4 \
    --metrics "on_$backend" >output 2>error || fail "one host: $(<error)"
  agree threads "on_$backend" 0
done
echo "one host needs no --mesh and no --rendezvous"

run threads "${job[@]}" --steps 4 --mesh dp=2,tp=2
agents=()
for node in 1 2; do
  host $node "${torchrun[@]}" --nnodes 2 --node-rank $((node - 1)) --nproc-per-node 2 "$train" "${job[@]}" \
    --steps 4 --mesh tp=2 --save shared --metrics two_hosts >"output.$node" 2>&1 &
  agents+=($!)
done
for agent in "${agents[@]}"; do wait "$agent" || fail "two hosts: $(cat output.?)"; done
agree threads two_hosts 0
echo "two hosts meet in the save folder"

steps=(--steps 40 --save-every 5 --auto-resume)
run unbroken "${job[@]}" "${steps[@]}" --mesh dp=2 --save whole
# shellcheck disable=SC2016 # for the shell of each process
echo 'echo $$ >pid.$RANK; exec "$@"' >note_pid
host 1 "${torchrun[@]}" --nproc-per-node 2 --max-restarts 1 sh note_pid \
  "$train" "${job[@]}" "${steps[@]}" --save restarted --metrics broken >output 2>error &
eventually 100 has_lines 12 broken
kill -9 "$(<pid.1)"
wait $! || fail "the restart: $(<error)"
grep -q 'parameters, resumed' output || fail "the restart did not resume: $(<output)"
agree unbroken broken 0
for folder in whole restarted; do "$train" --resume $folder --steps 0 --export $folder.model >output; done
cmp {whole,restarted}.model/model.safetensors || fail "the restarted run has other weights"
echo "a restart after a killed worker has the bits of an unbroken run"
