# The targets that consumers link, for a checkout and for an installed package alike. They carry no
# warning, optimisation or architecture flags. Each function looks only for what its target needs,
# and defines it if that is there.
#
#   zeropar::headers      the headers and threads, and zeropar::files if that exists
#   zeropar::files        Boost.JSON and xxHash, for configs, safetensors and checkpoints
#   zeropar::cpu          the headers, with OpenMP and oneDNN
#   zeropar::cuda         the headers, with the CUDA runtime, cuBLAS and NCCL
#   zeropar::mpi          the headers, with MPI; all units of a program link it, or none does
#   zeropar::zeropar      all of these that exist
#   zeropar::precompiled  cpu and mpi, with what no model changes built once in the consumer's tree
#   zeropar::prebuilt_cuda  the sharded optimizer on CUDA, for a host that has no CUDA files itself

include(${CMAKE_CURRENT_LIST_DIR}/Nvidia.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Cudnn.cmake)

# Imported, so that a consumer can export its own targets that link them.
function(zeropar_interface name)
  add_library(zeropar::${name} INTERFACE IMPORTED GLOBAL)
  target_link_libraries(zeropar::${name} INTERFACE ${ARGN})
endfunction()

function(zeropar_compiled name kind)
  add_library(${name} ${kind} EXCLUDE_FROM_ALL ${ARGN})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()

function(zeropar_add_headers folder)
  find_package(Threads REQUIRED)
  zeropar_interface(headers Threads::Threads)
  target_include_directories(zeropar::headers INTERFACE ${folder})
  target_compile_features(zeropar::headers INTERFACE cxx_std_20)
  zeropar_interface(zeropar zeropar::headers)
endfunction()

# The host's Boost.JSON, else the installed library, else its sources built once.
function(zeropar_find_json result)
  if(NOT TARGET Boost::json)
    find_package(Boost 1.81 CONFIG QUIET COMPONENTS json)
  endif()
  if(TARGET Boost::json)
    set(${result} Boost::json PARENT_SCOPE)
    return()
  endif()
  find_path(ZEROPAR_BOOST_HEADERS boost/json/src.hpp)
  if(NOT ZEROPAR_BOOST_HEADERS)
    message(STATUS "zeropar: no Boost.JSON 1.81 or newer is installed, so the build uses a download of Boost")
    include(FetchContent)
    FetchContent_Declare(zeropar_boost
      URL https://archives.boost.io/release/1.81.0/source/boost_1_81_0.tar.bz2
      URL_HASH SHA256=71feeed900fbccca04a3b4f2f84a7c217186f28a940ed8b7ed4725986baf99fa
      DOWNLOAD_EXTRACT_TIMESTAMP ON
      SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(zeropar_boost)
    set(ZEROPAR_BOOST_HEADERS ${zeropar_boost_SOURCE_DIR})
  endif()
  # An archive, so that a host which compiles that file itself never gets a second copy.
  file(CONFIGURE OUTPUT zeropar_boost_json.cpp CONTENT "#include <boost/json/src.hpp>\n")
  zeropar_compiled(zeropar_boost_json STATIC ${CMAKE_CURRENT_BINARY_DIR}/zeropar_boost_json.cpp)
  target_include_directories(zeropar_boost_json SYSTEM PUBLIC ${ZEROPAR_BOOST_HEADERS})
  set(${result} zeropar_boost_json PARENT_SCOPE)
endfunction()

function(zeropar_add_files)
  zeropar_find_json(json)
  find_path(ZEROPAR_XXHASH_HEADERS xxhash.h)
  if(NOT ZEROPAR_XXHASH_HEADERS)
    message(STATUS "zeropar: no xxHash (libxxhash-dev) is installed, so the build uses a download of it")
    include(FetchContent)
    FetchContent_Declare(zeropar_xxhash GIT_REPOSITORY https://github.com/Cyan4973/xxHash.git
                         GIT_TAG v0.8.2 GIT_SHALLOW ON SOURCE_SUBDIR header-only)
    FetchContent_MakeAvailable(zeropar_xxhash)
    set(ZEROPAR_XXHASH_HEADERS ${zeropar_xxhash_SOURCE_DIR})
  endif()
  zeropar_interface(files ${json})
  target_include_directories(zeropar::files INTERFACE ${ZEROPAR_XXHASH_HEADERS})
  target_link_libraries(zeropar::headers INTERFACE zeropar::files)
endfunction()

function(zeropar_add_cpu)
  zeropar_interface(cpu zeropar::headers)
  target_link_libraries(zeropar::zeropar INTERFACE zeropar::cpu)
  find_package(OpenMP QUIET COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(zeropar::cpu INTERFACE OpenMP::OpenMP_CXX)
    # CUDA units must see the same CPU back end as the others.
    target_compile_options(zeropar::cpu INTERFACE
                           $<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-Xcompiler=${OpenMP_CXX_FLAGS}>)
  else()
    message(STATUS "zeropar: no OpenMP, so each CPU rank has one thread")
  endif()

  if(DEFINED ZEROPAR_ONEDNN AND NOT ZEROPAR_ONEDNN)
    return()
  endif()
  # Found by file: Debian's CMake package for oneDNN also demands OpenCL, which the CPU never uses.
  find_path(ZEROPAR_ONEDNN_HEADERS oneapi/dnnl/dnnl.h)
  find_library(ZEROPAR_ONEDNN_LIBRARY dnnl)
  if(ZEROPAR_ONEDNN_HEADERS AND ZEROPAR_ONEDNN_LIBRARY AND OpenMP_CXX_FOUND)
    target_include_directories(zeropar::cpu INTERFACE ${ZEROPAR_ONEDNN_HEADERS})
    target_link_libraries(zeropar::cpu INTERFACE ${ZEROPAR_ONEDNN_LIBRARY})
    target_compile_definitions(zeropar::cpu INTERFACE ZEROPAR_WITH_ONEDNN)
  elseif(ZEROPAR_ONEDNN AND NOT ZEROPAR_ONEDNN STREQUAL "AUTO")
    message(FATAL_ERROR "zeropar: ZEROPAR_ONEDNN is ON, but oneDNN (libdnnl-dev) or OpenMP is missing")
  else()
    message(STATUS "zeropar: no oneDNN (libdnnl-dev), so the CPU uses the built-in GEMM, which has no bf16 instructions")
  endif()
endfunction()

set(zeropar_mpi_needs "MPI 3 (libopenmpi-dev)")
function(zeropar_add_mpi)
  find_package(MPI 3.0 QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND)
    zeropar_interface(mpi zeropar::headers MPI::MPI_CXX)
    target_compile_definitions(zeropar::mpi INTERFACE ZEROPAR_WITH_MPI)
    target_link_libraries(zeropar::zeropar INTERFACE zeropar::mpi)
  endif()
endfunction()

set(zeropar_cuda_needs "the CUDA toolkit 12 or newer (CUDA_HOME) and NCCL (NCCL_HOME, or its Python wheel)")
function(zeropar_add_cuda)
  zeropar_choose_toolkit()
  find_package(CUDAToolkit 12 QUIET)
  if(NOT CUDAToolkit_FOUND)
    message(STATUS "zeropar: no CUDA toolkit 12 or newer, so there is no CUDA back end; "
                   "put its nvcc on PATH, or set CUDA_HOME")
    return()
  endif()
  zeropar_find_nvidia(NCCL nccl.h nccl 2.18 nccl)
  if(NOT ZEROPAR_NCCL_LIBRARY)
    message(STATUS "zeropar: found CUDA ${CUDAToolkit_VERSION} but no NCCL, so there is no CUDA back end; "
                   "run `pip install nvidia-nccl-cu${CUDAToolkit_VERSION_MAJOR}`, or set NCCL_HOME to the "
                   "folder that has include/nccl.h and lib/libnccl.so.2")
    return()
  endif()
  # The static runtime opens the driver on first use, so a program still starts without one. A host
  # that has chosen the shared one must not get both.
  set(runtime CUDA::cudart_static)
  string(TOLOWER "${CMAKE_CUDA_RUNTIME_LIBRARY}" chosen)
  if(chosen STREQUAL "shared")
    set(runtime CUDA::cudart)
  endif()
  zeropar_interface(cuda zeropar::headers ${runtime} CUDA::cublas CUDA::cublasLt
                    ${ZEROPAR_NCCL_LIBRARY} ${CMAKE_DL_LIBS})
  target_include_directories(zeropar::cuda INTERFACE ${ZEROPAR_NCCL_HEADERS})
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know that nvcc has C++20
    target_compile_options(zeropar::cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  else()
    target_compile_features(zeropar::cuda INTERFACE cuda_std_20)
  endif()
  target_link_libraries(zeropar::zeropar INTERFACE zeropar::cuda)
  zeropar_add_cudnn()
endfunction()

# After the others. Nothing is built unless something links it.
function(zeropar_add_precompiled)
  set(sources ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/precompiled)
  zeropar_compiled(zeropar_kernels OBJECT ${sources}/kernels.cpp)
  target_link_libraries(zeropar_kernels PRIVATE zeropar::cpu)
  zeropar_compiled(zeropar_precompiled STATIC ${sources}/core.cpp $<TARGET_OBJECTS:zeropar_kernels>)
  target_link_libraries(zeropar_precompiled PUBLIC zeropar::cpu $<TARGET_NAME_IF_EXISTS:zeropar::mpi>)
  zeropar_interface(precompiled zeropar_precompiled)
  target_compile_definitions(zeropar::precompiled INTERFACE ZEROPAR_PRECOMPILED)
endfunction()

# After the others. It needs CUDA among the project's languages.
set(zeropar_prebuilt_cuda_needs "the components files and cuda, and CUDA among the project's languages")
function(zeropar_add_prebuilt_cuda)
  if(NOT TARGET zeropar::cuda OR NOT TARGET zeropar::files OR NOT CMAKE_CUDA_COMPILER_LOADED)
    return()
  endif()
  zeropar_compiled(zeropar_prebuilt_cuda STATIC ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/precompiled/cuda_optimizer.cu)
  target_link_libraries(zeropar_prebuilt_cuda PUBLIC zeropar::cuda $<TARGET_NAME_IF_EXISTS:zeropar::cpu>)
  zeropar_interface(prebuilt_cuda zeropar_prebuilt_cuda)
  target_compile_definitions(zeropar::prebuilt_cuda INTERFACE ZEROPAR_PREBUILT_CUDA)
endfunction()
