# Finds the CUDA toolkit, and the NVIDIA libraries that are shipped apart from it.

function(zeropar_accept_nvcc result nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT text MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    set(${result} OFF PARENT_SCOPE)
  endif()
endfunction()

# Call this before find_package(CUDAToolkit), whose cache it fills. Left alone, that module ignores
# CUDA_HOME and stops at a distribution's old nvcc. Its newer versions also prefer any libcudart in a
# system folder to the toolkit's own, and then take the other libraries from there too.
function(zeropar_choose_toolkit)
  set(named ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT})
  foreach(compiler "$ENV{CUDACXX}" "${CMAKE_CUDA_COMPILER}")
    if(IS_ABSOLUTE "${compiler}" AND compiler MATCHES "^(.*)/nvcc( |$)")
      list(PREPEND named ${CMAKE_MATCH_1})
    endif()
  endforeach()
  if(named)
    find_program(CUDAToolkit_NVCC_EXECUTABLE nvcc PATHS ${named} PATH_SUFFIXES bin NO_DEFAULT_PATH)
  else()
    find_program(CUDAToolkit_NVCC_EXECUTABLE nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
                 PATH_SUFFIXES bin VALIDATOR zeropar_accept_nvcc)
  endif()
  if(CUDA_CUDART OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    return()
  endif()
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --dryrun -E -x cu /dev/null
                  OUTPUT_QUIET ERROR_VARIABLE settings)
  if(settings MATCHES "#\\$ LIBRARIES=([^\n]*)")
    separate_arguments(folders UNIX_COMMAND "${CMAKE_MATCH_1}")
    list(TRANSFORM folders REPLACE "^-L" "")
    find_library(CUDA_CUDART cudart PATHS ${folders} NO_DEFAULT_PATH)
  endif()
endfunction()

# Sets RESULT to the folders from which the user's Python interpreters import packages.
function(zeropar_python_package_folders result)
  set(interpreters ${Python3_EXECUTABLE} ${Python_EXECUTABLE})
  foreach(environment VIRTUAL_ENV CONDA_PREFIX)
    if(DEFINED ENV{${environment}})
      list(APPEND interpreters $ENV{${environment}}/bin/python)
    endif()
  endforeach()
  set(folders "")
  foreach(python IN LISTS interpreters ITEMS python3)
    execute_process(COMMAND ${python} -c "import sys; print(*sys.path, sep=';', end='')"
                    OUTPUT_VARIABLE path ERROR_QUIET)
    list(APPEND folders ${path})
  endforeach()
  list(REMOVE_DUPLICATES folders)
  set(${result} ${folders} PARENT_SCOPE)
endfunction()

# Sets RESULT to the folders of the wheels nvidia-<WHEEL>-cu<N> that suit the toolkit.
function(zeropar_wheel_folders result wheel)
  set(folders "")
  set(cuda ${CUDAToolkit_VERSION_MAJOR})
  zeropar_python_package_folders(sites)
  foreach(site IN LISTS sites)
    # The wheels for CUDA 12 and 13 unpack into one folder, which holds the one installed last.
    file(GLOB records ${site}/nvidia_${wheel}_cu*.dist-info)
    set(last "")
    foreach(record IN LISTS records)
      if(NOT last OR "${record}" IS_NEWER_THAN "${last}")
        set(last ${record})
      endif()
    endforeach()
    if(last MATCHES "_cu([0-9]+)-[^/]*$" AND NOT CMAKE_MATCH_1 EQUAL cuda)
      message(STATUS "zeropar: ignoring nvidia-${wheel}-cu${CMAKE_MATCH_1} in ${site}, because the toolkit "
                     "is CUDA ${cuda}; the wheel for that is nvidia-${wheel}-cu${cuda}")
    else()
      list(APPEND folders ${site}/nvidia/${wheel})
    endif()
    list(APPEND folders ${site}/nvidia/cu${cuda})
  endforeach()
  set(${result} ${folders} PARENT_SCOPE)
endfunction()

# Sets RESULT to the version that the header, or its companion <header>_version.h, defines in
# <NAME>_MAJOR, <NAME>_MINOR and <NAME>_PATCH or <NAME>_PATCHLEVEL.
function(zeropar_header_version result name header)
  string(REGEX REPLACE "\\.h$" "_version.h" companion ${header})
  if(EXISTS ${companion})
    set(header ${companion})
  endif()
  file(STRINGS ${header} parts REGEX "^#define ${name}_(MAJOR|MINOR|PATCH|PATCHLEVEL) +[0-9]+")
  list(TRANSFORM parts REPLACE "^#define [A-Z_]+ +([0-9]+).*" "\\1")
  list(JOIN parts "." version)
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

# Caches the header's folder and the library from the first of the prefixes that holds both, in a
# version that is not older than LEAST.
function(zeropar_find_together name header library least)
  foreach(prefix IN LISTS ARGN)
    foreach(headers include include/${CMAKE_LIBRARY_ARCHITECTURE})
      foreach(libraries lib lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE})
        if(EXISTS ${prefix}/${headers}/${header} AND EXISTS ${prefix}/${libraries}/${library})
          zeropar_header_version(version ${name} ${prefix}/${headers}/${header})
          if(version AND version VERSION_LESS least)
            message(STATUS "zeropar: ignoring ${library} in ${prefix}, because it is version ${version} "
                           "and zeropar needs ${least}")
            break()
          endif()
          set_property(CACHE ZEROPAR_${name}_HEADERS PROPERTY VALUE ${prefix}/${headers})
          set_property(CACHE ZEROPAR_${name}_LIBRARY PROPERTY VALUE ${prefix}/${libraries}/${library})
          return()
        endif()
      endforeach()
    endforeach()
  endforeach()
endfunction()

# zeropar_find_nvidia(NCCL nccl.h nccl 2.18 nccl) caches ZEROPAR_NCCL_HEADERS and ZEROPAR_NCCL_LIBRARY,
# which are both false if no one place has nccl.h and libnccl.so.2 of version 2.18 or newer. It looks in
# NCCL_HOME, beside the toolkit's headers, in CUDA_HOME, under CMake's prefixes, and then in the wheel's
# folder nvidia/nccl.
function(zeropar_find_nvidia name header library least wheel)
  string(REGEX MATCH "^[0-9]+" major ${least})
  set(ZEROPAR_${name}_HEADERS NOTFOUND CACHE PATH "The folder of ${header}")
  set(ZEROPAR_${name}_LIBRARY NOTFOUND CACHE FILEPATH "The path of lib${library}.so.${major}")
  if(EXISTS "${ZEROPAR_${name}_HEADERS}/${header}" AND EXISTS "${ZEROPAR_${name}_LIBRARY}")
    return()
  endif()
  set_property(CACHE ZEROPAR_${name}_HEADERS ZEROPAR_${name}_LIBRARY PROPERTY VALUE NOTFOUND)
  if(NOT CUDAToolkit_VERSION_MAJOR)
    find_package(CUDAToolkit QUIET)  # for its variables
  endif()

  set(prefixes ${${name}_HOME} $ENV{${name}_HOME})
  foreach(folder IN LISTS CUDAToolkit_INCLUDE_DIRS CUDAToolkit_BIN_DIR)
    cmake_path(GET folder PARENT_PATH parent)
    list(APPEND prefixes ${parent})
  endforeach()
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST from_environment)
  list(APPEND prefixes $ENV{CUDA_HOME} ${CMAKE_PREFIX_PATH} ${from_environment} $ENV{CONDA_PREFIX}
       ${CMAKE_SYSTEM_PREFIX_PATH})
  zeropar_find_together(${name} ${header} lib${library}.so.${major} ${least} ${prefixes})
  if(NOT ZEROPAR_${name}_LIBRARY)
    zeropar_wheel_folders(wheels ${wheel})
    zeropar_find_together(${name} ${header} lib${library}.so.${major} ${least} ${wheels})
  endif()
endfunction()
