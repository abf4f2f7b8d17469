#!/usr/bin/env bash
# guides.sh TRAIN FIXTURES: runs the commands of the guides, as the pages write them, on a tiny model.
# tests/peers/chatting.py runs those that need transformers. The cluster guide runs if MPIEXEC is set.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
set -- "$(realpath "$1")" "$(realpath "$2")"
# shellcheck source=tests/programs/checks.sh
source "$root/tests/programs/checks.sh"
# shellcheck source=tests/programs/mpirun.sh
source "$root/tests/programs/mpirun.sh"
export root train model=$2/llama_tied

mkdir examples
ln -s "$root/docs" docs
# train takes the last of a repeated flag, so MORE_FLAGS can shrink a command.
cat >examples/run.sh <<'END'
#!/bin/sh
exec "$train" --backend cpu --precision fp32 "$@" $MORE_FLAGS
END
ln -s "$root/tests/docs/byte_tokens.py" examples/make_tokens.py
# This loads the model and the adapter as chat.py does, and drops the prompt, which comes last.
cat >examples/chat.py <<'END'
#!/usr/bin/env bash
echo 9 4 | MORE_FLAGS= examples/run.sh "${@:1:$#-2}" --generate max_new_tokens=3 >answer
END
chmod +x examples/{run.sh,chat.py}

# commands PAGE HEADING [N]: the Nth shell block after that heading.
commands() {
  awk -v heading="$2" -v wanted="${3:-1}" '
    /^```/ { inside = $0 == "```sh" && found && ++blocks == wanted; next }
    inside { print; printed = 1 }
    /^#+ / && substr($0, index($0, " ") + 1) == heading { found = 1 }
    END { exit !printed }' "$root/$1"
}

# follow PAGE HEADING [N]: runs that block, and leaves what it printed in the file `output`.
follow() {
  local block
  block=$(commands "$@") || fail "$1 has no commands under \"$2\""
  bash -ec "$block" >output 2>&1 || fail "$1, \"$2\": $(<output)"
}

exist() { for file; do [[ -s $file ]] || fail "$file was not written: $(<output)"; done; }
printed() { grep -q "$1" output || fail "\"$1\" was not printed: $(<output)"; }
answered() { if [[ $(wc -w <answer) == 3 ]]; then rm answer; else fail "the answer is $(<answer)"; fi; }

# loss_falls SHARE: the last printed loss is below that share of the first.
loss_falls() {
  awk -v share="$1" '$1 == "step" { last = $4; if (!steps++) first = $4 }
    END { exit !(steps > 1 && last > 0 && last < share * first) }' output ||
    fail "the loss did not fall to $1 of its start: $(<output)"
}

# improves METRICS: the last epoch's losses add up to less than the first's, which had the same rows.
improves() {
  paste <(field epoch "$1") <(field loss "$1") |
    awk '{ sum[last = $1] += $2 } END { exit !(sum[last] > 0 && sum[last] < 0.995 * sum[1]) }' ||
    fail "the loss did not fall in $1: $(<output)"
}

pretraining() {
  local page=docs/pretraining.md first status=0
  follow $page "A first run"
  loss_falls 0.65
  printed '^validation at step 100 '
  exist tiny/{config.json,model.safetensors}

  follow $page "Stopping and resuming"
  printed '^resumed at step 100, where the run ends; ask for more steps'

  follow $page "Stopping and resuming" 2
  printed '^resumed at step 100$'
  printed '^mesh dp=2,.*ZeRO-3'
  [[ $(field step log.jsonl) == "$(seq 120)" ]] || fail "the log does not go on to step 120"

  follow $page "Using more ranks"
  printed '^mesh dp=2,tp=2'
  loss_falls 0.9

  # A shorter first run, once whole and once stopped by the file that the page names.
  rm -r run tiny log.jsonl
  MORE_FLAGS="--steps 12 --save whole --export unbroken --metrics whole.jsonl" follow $page "A first run"
  first=$(commands $page "A first run")
  mkdir run
  touch run/STOP
  MORE_FLAGS="--steps 12" bash -ec "$first" >output 2>&1 || status=$?
  [[ $status == 75 && ! -e tiny/model.safetensors ]] || fail "STOP gave the status $status: $(<output)"
  follow $page "Stopping and resuming"
  cmp {tiny,unbroken}/model.safetensors || fail "the resumed run has other weights"

  for _ in $(seq 400); do echo '{"text": "Once upon a time there was a cat."}'; done >corpus.jsonl
  MORE_FLAGS="--seq 16 --warmup 2" follow $page "A real model and a real corpus"
  printed ', random, '
  loss_falls 0.95
  printed '^exported the model to base$'
  exist base/model.safetensors base.jsonl
  MORE_FLAGS="--seq 16 --warmup 2" follow $page "A real model and a real corpus"
  printed '^resumed at step'
}

finetuning() {
  local page=docs/finetuning.md
  [[ $(commands $page "On conversations") == "$(commands README.md "Fine-tuning a model on your conversations")" ]] ||
    fail "the README and $page start with different commands"
  follow $page "Sample conversations"
  MORE_FLAGS="--metrics lora.jsonl" follow $page "On conversations"
  printed '200 examples in'
  printed '^exported the adapter to tuned$'
  improves lora.jsonl
  exist tuned/adapter_{config.json,model.safetensors}
  answered

  MORE_FLAGS="--metrics full.jsonl" follow $page "Training all the weights"
  printed '^validation .* accuracy '
  improves full.jsonl
  exist full/model.safetensors
  answered

  follow $page "On preferences"
  printed '^step 1/.* loss 0.6931 ' # The model starts as its reference, so this is log 2.
  loss_falls 1
  exist aligned/model.safetensors

  follow $page Distillation
  printed ' kl '
  exist student/model.safetensors
}

clusters() {
  local command
  command=$(commands docs/clusters.md "Going to a cluster")
  eval "${command/#mpirun -np 2 --bind-to none/mpi 2}" >output 2>&1 || fail "$command: $(<output)"
  printed '^mesh dp=2,.*ZeRO-3'
  loss_falls 0.9
  examples/run.sh --mesh dp=2 --zero 3 --steps 20 --metrics threads.jsonl >output
  agree {cluster,threads}.jsonl 1e-5
}

for guide in pretraining finetuning ${MPIEXEC:+clusters}; do
  $guide
  echo "$guide: the commands work"
done
