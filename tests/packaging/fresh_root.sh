#!/usr/bin/env bash
# fresh_root.sh [--tests]: runs examples/run.sh in a minimal Debian, and with --tests also tests/run.sh.
# It then makes the Debian package there, and installs and uses that in another minimal Debian.
# It needs root, on a Debian whose release it takes.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
cd "$work"

# inside ROOT COMMAND: the mounts end with the command, since it has a namespace of its own.
inside() {
  # shellcheck disable=SC2016 # for the inner shell
  unshare --mount bash -c 'mount --rbind /proc "$1/proc" && mount --rbind /dev "$1/dev" &&
    mount --rbind /sys "$1/sys" && exec chroot "$1" env -i HOME=/root PATH=/usr/sbin:/usr/bin bash -ec "$2"' \
    bash "$@"
}

# shellcheck source=/dev/null
release=$(source /etc/os-release && echo "$VERSION_CODENAME")
mmdebstrap --quiet --variant=apt "$release" building
cp -a building installing

mkdir building/zeropar
git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -C building/zeropar -x
SECONDS=0
inside building /zeropar/examples/run.sh
echo "examples/run.sh took $SECONDS s"
if [[ ${1-} == --tests ]]; then inside building /zeropar/tests/run.sh; fi

inside building 'apt-get install -qqy --no-install-recommends dpkg-dev file >/dev/null
  cd /zeropar && cmake --preset programs && cmake --build --preset programs && cpack --preset programs'
cp building/zeropar/build-programs/zeropar_*.deb "$root/tests/packaging/use_programs.sh" installing/root
inside installing 'cd /root && apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends ./zeropar_*.deb >/dev/null
  ./use_programs.sh'
echo "The package installs and runs."
