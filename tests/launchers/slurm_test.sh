#!/usr/bin/env bash
# slurm_test.sh SIMULATED_TRAIN FIXTURES: the real Slurm, as a cluster of two hosts of the test's own.
set -euo pipefail
manual=$(cd "$(dirname "$0")/../../docs" && pwd)/clusters.md
programs=$(cd "$(dirname "$0")/../programs" && pwd)
# shellcheck source=tests/programs/checks.sh
source "$programs/checks.sh"
# shellcheck source=tests/programs/two_hosts.sh
source "$programs/two_hosts.sh"

export SLURM_CONF=$PWD/slurm.conf TMPDIR=$PWD PATH=$PWD/bin:$PATH:/usr/sbin
mkdir bin state {spool,tmp}.host{1,2}
ln -s "$train" bin/train
cat >slurm.conf <<EOF
ClusterName=test
SlurmctldHost=host1
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool.%n
TmpFS=$PWD/tmp.%n
SlurmctldPidFile=$PWD/controller.pid
SlurmdPidFile=$PWD/%n.pid
SlurmctldLogFile=$PWD/controller.log
SlurmdLogFile=$PWD/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
GresTypes=gpu
NodeName=host[1-2] CPUs=16 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
EOF
# Slurm wants a device for each GPU, and never opens it.
echo 'Name=gpu File=/dev/null,/dev/zero Flags=nvidia_gpu_env' >gres.conf
echo CgroupPlugin=cgroup/v1 >cgroup.conf
mungekey --create --keyfile munge.key
host 1 munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" --pid-file "$PWD/munge.pid" \
  --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed" 2>error || fail "munged: $(<error)"
host 1 slurmctld
for node in 1 2; do host $node slurmd -N host$node; done
is_up() { [[ $(host 1 sinfo --noheader --format '%D %T' 2>&1) == "2 idle" ]]; }
(eventually 40 is_up) || fail "Slurm did not start: $(tail ./*.log)"

write_ids
job=(--model "$2/llama_biased" --data ids.bin --seq 8 --precision fp32 --zero 3 --threads 1)
srun() { host 1 timeout 100 srun "$@"; }
run threads "${job[@]}" --steps 3 --mesh dp=2
srun -N1 -n2 --gpus-per-node 2 train "${job[@]}" --steps 3 --metrics one_host >output || fail "one host"
agree threads one_host 0
run threads "${job[@]}" --steps 3 --mesh dp=2,tp=2 --backend cpu
srun -N2 -n4 --mpi=pmix train "${job[@]}" --steps 3 --mesh tp=2 --backend cpu --metrics pmix >output ||
  fail "srun --mpi=pmix: $(tail ./host?.log)"
agree threads pmix 0
echo "srun gives the numbers of threads, with and without a PMI"

if GPUSIM_DEVICES=1 srun -N1 -n2 --gpus-per-task 1 train "${job[@]}" >output 2>error; then
  fail "--gpus-per-task ran"
fi
grep -q 'use --gpus-per-node in place of --gpus-per-task' error || fail "--gpus-per-task: $(<error)"
echo "--gpus-per-task is refused"

# What is typed into srun's shell runs alone, and the steps that it starts are jobs.
cat >typed <<EOF
((SLURM_PROCID == 0)) || exit 0
train ${job[*]@Q} --steps 1 >alone
srun --overlap -n2 bash -c 'train "\$@"; exit \$?' train ${job[*]@Q} --steps 1 >nested
EOF
host 1 timeout 100 python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' srun -N1 -n2 --pty bash typed \
  >output </dev/null || fail "--pty: $(<output)"
grep -q '^mesh dp=1,' alone || fail "in the shell: $(cat alone output)"
[[ $(grep -c '^mesh dp=2,' nested) == 1 ]] || fail "a step from the shell: $(cat nested output)"
echo "a shell of srun --pty is no job, but can start one"

# The manual's script, with a limit that ends its first run.
# shellcheck disable=SC2016 # for sed
sed -n '/^#!\/bin\/bash$/,/^```$/p' "$manual" | sed '$d' >train.sbatch
id=$(host 1 sbatch --parsable --ntasks-per-node 1 --gpus-per-node 1 --time 1 --signal USR1@20 --output batch.log \
  train.sbatch "${job[@]}" --steps 100000 --metrics requeued)
has() { [[ $(host 1 scontrol show job "$id") == *"$1"* ]]; }
(eventually 90 has 'Restarts=1') || fail "it was not requeued: $(<batch.log)"
eventually 30 has 'JobState=PENDING'
before=$(wc -l <requeued)
host 1 scontrol update "JobId=$id" StartTime=now # Slurm would wait two minutes.
(eventually 60 has_lines $((before + 3)) requeued) || fail "it did not go on: $(<batch.log)"
touch run/STOP
eventually 60 has 'ExitCode=75:0'
steps=$(wc -l <requeued)
run unbroken "${job[@]}" --mesh dp=2 --steps "$steps" --export whole
agree unbroken requeued 0
rm -f run/STOP
"$train" --resume run --steps 0 --export resumed >output
cmp {whole,resumed}/model.safetensors || fail "the requeued run has other weights"
echo "a job that was requeued after step $before has the bits of an unbroken run at step $steps"
