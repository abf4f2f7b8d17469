# shellcheck shell=bash
# Sourced by the tests that use the mpirun of Open MPI or of MPICH, which MPIEXEC may name.

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# mpi COUNT [OPTIONS] COMMAND...: on however few cores, and under a time limit. Each job of Open MPI has
# a session folder of its own, since jobs that start together race to create a common one.
mpi() {
  local options=(--oversubscribe --bind-to none --mca orte_tmpdir_base "$(mktemp -d "$PWD/mpi.XXXX")")
  if [[ ${MPIEXEC-} == *mpich ]]; then options=(-disable-auto-cleanup); fi
  timeout -k 5 120 "${MPIEXEC:-mpirun}" "${options[@]}" -np "$@" </dev/null
}
