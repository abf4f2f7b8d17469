# shellcheck shell=bash
# Sourced by the tests of a train program, whose path is their first argument.

train=$1
cd "$(mktemp -d)" || exit
trap 'rm -rf "$PWD"' EXIT

fail() { echo "FAILED: $*"; exit 1; }
field() { sed -E "s/.*\"$1\": ([^,}]*).*/\1/" "$2"; }

# run METRICS_FILE ARGS...
run() { "$train" --metrics "$@" >output || fail "train $*"; }

# refuses TEXT ARGS...: a non-zero status, and one line on standard error that has TEXT.
refuses() {
  local text=$1
  shift
  if "$train" "$@" >/dev/null 2>error; then fail "train $* succeeded"; fi
  [[ $(wc -l <error) == 1 && $(<error) == *"$text"* ]] || fail "train $* said: $(<error)"
}

# agree A B TOLERANCE: the same steps, with losses and gradient norms that close.
agree() {
  for name in loss grad_norm; do
    paste <(field $name "$1") <(field $name "$2") |
      awk -v t="$3" 'NF != 2 || !(($1 - $2)^2 <= (t * $1)^2) { bad = 1 } END { exit bad || !NR }' ||
      fail "$name differs between $1 and $2"
  done
}

# eventually SECONDS COMMAND...: the command comes to succeed within that time.
eventually() {
  local limit=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < limit)) || fail "after $1 seconds, still not: ${*:2}"
    sleep 0.1
  done
}

has_lines() { [[ -e $2 ]] && (($(wc -l <"$2") >= $1)); }

# Token ids below 37, in ids.bin.
write_ids() {
  local i
  for ((i = 0; i < 200; ++i)); do printf '%b\0' "$(printf '\\x%02x' $((i * i % 37)))"; done >ids.bin
}
