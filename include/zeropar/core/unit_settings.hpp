#pragma once

// A few inline functions have another body if their unit has OpenMP, oneDNN or MPI. The linker
// would silently keep either one, so each of them reads a variable below. That variable is
// thread-local only without the library, and linkers refuse a symbol that is thread-local in some
// units alone. Their error shows its name.

namespace zeropar::detail {

#ifdef _OPENMP
inline char every_unit_or_none_must_have_openmp = 0;
#else
inline thread_local char every_unit_or_none_must_have_openmp = 0;
#endif

#ifdef ZEROPAR_WITH_ONEDNN
inline char every_unit_or_none_must_have_onednn = 0;
#else
inline thread_local char every_unit_or_none_must_have_onednn = 0;
#endif

#ifdef ZEROPAR_WITH_MPI
inline char every_unit_or_none_must_have_mpi = 0;
#else
inline thread_local char every_unit_or_none_must_have_mpi = 0;
#endif

// A CUDA compiler's `attach(ncclComm_t)` returns another type than a plain compiler's.
#ifdef __CUDACC__
inline char every_unit_or_none_that_attaches_to_nccl_must_be_cuda = 0;
#else
inline thread_local char every_unit_or_none_that_attaches_to_nccl_must_be_cuda = 0;
#endif

/// The read is volatile, so that optimisation keeps it. A volatile variable would not do, since g++
/// emits one even into a unit that has no such function.
inline char depend_on(const volatile char& setting) { return setting; }

}  // namespace zeropar::detail
