#pragma once

// A few inline functions have another body if their unit has OpenMP, oneDNN or MPI. The linker
// would silently keep either one, so each of them reads a variable below. That variable is
// thread-local only without the library, and linkers refuse a symbol that is thread-local in some
// units alone. Their error shows its name.

namespace zeropar::detail {

#ifdef _OPENMP
inline volatile char every_unit_or_none_must_have_openmp = 0;
#else
inline thread_local volatile char every_unit_or_none_must_have_openmp = 0;
#endif

#ifdef ZEROPAR_WITH_ONEDNN
inline volatile char every_unit_or_none_must_have_onednn = 0;
#else
inline thread_local volatile char every_unit_or_none_must_have_onednn = 0;
#endif

#ifdef ZEROPAR_WITH_MPI
inline volatile char every_unit_or_none_must_have_mpi = 0;
#else
inline thread_local volatile char every_unit_or_none_must_have_mpi = 0;
#endif

/// Passing a volatile by value reads it, so the reference to it survives optimisation.
inline void depend_on(char /*setting*/) {}

}  // namespace zeropar::detail
