#!/usr/bin/env bash
# two_hosts_test.sh TRAIN FIXTURES CASES: one job under mpirun on two hosts.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=tests/programs/checks.sh
source "$here/checks.sh"
# shellcheck source=tests/programs/mpirun.sh
source "$here/mpirun.sh"
# shellcheck source=tests/programs/two_hosts.sh
source "$here/two_hosts.sh"

cat >mpirun_on_host <<EOF
#!/bin/bash
exec $PWD/on_host 192.0.2.1 exec ${MPIEXEC:-mpirun} "\$@"
EOF
chmod +x mpirun_on_host

# Processes are dealt round-robin, the worst order for tp.
on_two_hosts() {
  MPIEXEC=$PWD/mpirun_on_host mpi 4 --host 192.0.2.1:2,192.0.2.2:2 --map-by node --wdir "$PWD" \
    --mca plm_rsh_agent "$PWD/on_host" --mca btl self,vader,tcp --mca btl_tcp_if_include wire \
    --mca oob_tcp_if_include wire "$@"
}
bytes_received() { ip netns exec $space-2 cat /sys/class/net/wire/statistics/rx_bytes; }

order=$(on_two_hosts "$3" hosts 2 2 600 | sort | cut -d: -f1 | paste -sd,)
[[ $order == "rank 0 on host1,rank 1 on host1,rank 2 on host2,rank 3 on host2" ]] || fail "$order"

job=(--model "$2/llama_biased" --data ids.bin --seq 8 --backend cpu --precision fp32 --threads 1 --zero 0)
write_ids

# bytes_of STEPS: what crossed the wire to the second host in a run that agrees with threads.
bytes_of() {
  local before
  before=$(bytes_received)
  run threads "${job[@]}" --mesh dp=2,tp=2 --steps "$1"
  on_two_hosts "$train" --metrics hosts "${job[@]}" --mesh dp=2,tp=2 --steps "$1" >output ||
    fail "train on two hosts"
  agree threads hosts 0
  bytes=$(($(bytes_received) - before))
}

# The difference leaves out the launcher's own traffic. Every gradient must cross in every step.
bytes_of 2
few=$bytes
bytes_of 22
per_step=$(((bytes - few) / 20))
parameters=$(sed -nE 's/^Llama of ([0-9]+) parameters.*/\1/p' output)
echo "$per_step bytes a step crossed the wire one way, for $parameters parameters"
((per_step >= 4 * parameters)) || fail "the gradients took another way"
echo passed
