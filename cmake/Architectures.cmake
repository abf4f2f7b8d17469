# Chooses the GPU architectures for which this project's own programs are compiled.

# zeropar_cover(LIST 8.6 KNOWN...) adds machine code for that compute capability to LIST, unless the
# list has some that runs there. Machine code runs on later minor versions of its major version.
function(zeropar_cover list capability)
  string(REPLACE . "" wanted ${capability})
  string(REGEX REPLACE "\\..*" 0 lowest ${capability})
  if(lowest LESS 80)
    return()
  endif()
  set(best "")
  foreach(architecture RANGE ${lowest} ${wanted})
    if(architecture IN_LIST ${list})
      return()
    elseif(architecture IN_LIST ARGN)
      set(best ${architecture})
    endif()
  endforeach()
  set(${list} ${${list}} ${best} PARENT_SCOPE)
endfunction()

# Sets RESULT to a list such as 80;90 that covers this machine's GPUs or, if there are none, every
# desktop and server GPU from sm_80 to sm_120 that NVCC knows. PTX alone would not do, because a driver
# cannot compile the PTX of a newer toolkit. A build folder keeps what it has covered before, so it
# can move between a login node and GPU nodes without being rebuilt each time.
function(zeropar_choose_architectures result nvcc)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present RESULT_VARIABLE failure ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${present}")
  list(FILTER present EXCLUDE REGEX "^[0-7]\\.")
  if(failure OR NOT present)
    set(present 8.0 9.0 10.0 12.0)
  endif()

  set(chosen $CACHE{ZEROPAR_COVERED_ARCHITECTURES})
  list(SORT present COMPARE NATURAL)
  foreach(capability IN LISTS present)
    zeropar_cover(chosen ${capability} ${known})
  endforeach()
  if(NOT chosen)  # The GPU is newer than the toolkit, so its driver will compile the PTX.
    set(chosen 80)
  endif()
  list(SORT chosen COMPARE NATURAL)
  set(ZEROPAR_COVERED_ARCHITECTURES ${chosen} CACHE INTERNAL "")
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# Call this before enable_language(CUDA). It leaves a user's own choice alone. No kernel differs between
# architectures, so the PTX of the oldest is assembled for all of them, which takes half the time of
# compiling for each. Programs also carry that PTX, for GPUs that the toolkit does not know.
function(zeropar_set_architectures nvcc)
  if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
    return()
  endif()
  zeropar_choose_architectures(architectures ${nvcc})
  list(TRANSFORM architectures PREPEND sm_ OUTPUT_VARIABLE names)
  list(JOIN names ", " names)
  message(STATUS "zeropar: the CUDA kernels are compiled for ${names}")
  list(POP_FRONT architectures oldest)
  set(CMAKE_CUDA_ARCHITECTURES ${oldest} PARENT_SCOPE)
  if(architectures)
    list(TRANSFORM architectures PREPEND --generate-code=arch=compute_${oldest},code=sm_)
    add_compile_options("$<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:${architectures};--threads=0>")
  endif()
endfunction()
