# shellcheck shell=bash
# Sourced after checks.sh. It makes host1 and host2, at 192.0.2.1 and 192.0.2.2: network namespaces with
# names of their own and only a veth pair between them. Without the right to, it skips the test.

space=zeropar-$$
remove_hosts() {
  set +e
  for host in 1 2; do
    # Only what this test has started is in these namespaces.
    ip netns pids $space-$host 2>/dev/null | xargs -r kill -9 2>/dev/null
    ip netns delete $space-$host 2>/dev/null
  done
  rm -rf "$PWD"
}
trap remove_hosts EXIT
if ! { ip netns add $space-1 && ip netns add $space-2 && unshare --uts true &&
  ip -n $space-1 link add wire type veth peer name wire netns $space-2; } 2>error; then
  echo "skipped: $(<error)"
  exit 77
fi
for host in 1 2; do
  ip -n $space-$host address add 192.0.2.$host/24 dev wire
  ip -n $space-$host link set wire up
  ip -n $space-$host link set lo up
done

# Stands in for ssh: on_host ADDRESS COMMAND...
cat >on_host <<EOF
#!/bin/bash
host=\${1##*.}
shift
exec ip netns exec $space-\$host unshare --uts sh -c "hostname host\$host; \$*"
EOF
chmod +x on_host

# host NUMBER COMMAND...: the same with the arguments as they are. The hosts know each other's names.
printf '127.0.0.1 localhost\n192.0.2.1 host1\n192.0.2.2 host2\n' >hosts
host() {
  # shellcheck disable=SC2016 # for the host's shell
  ip netns exec "$space-$1" unshare --uts --mount sh -c \
    'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"' sh "host$1" "$PWD/hosts" "${@:2}"
}
