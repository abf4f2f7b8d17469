# Settings for this project's own programs. None of them reaches a consumer.

option(ZEROPAR_WARNINGS_AS_ERRORS "Fail the project's own programs on a warning" OFF)
set(ZEROPAR_UNTIMED_FLAGS "" CACHE STRING "For plan and the benchmarks; -O0 if nobody will time them")
set(ZEROPAR_SANITIZE "" CACHE STRING "Build everything with -fsanitize=<this>")

include(FetchContent)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  # The kernels are vectorized by hand, so -O3 only compiles more slowly.
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(ZEROPAR_CCACHE ccache)
if(ZEROPAR_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${ZEROPAR_CCACHE})
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)

add_library(zeropar_warnings INTERFACE)
target_compile_options(zeropar_warnings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic -Wconversion -Wshadow
    $<$<BOOL:${ZEROPAR_WARNINGS_AS_ERRORS}>:-Werror>>
  $<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-unknown-warning-option -Wno-c2y-extensions>)  # doctest's __COUNTER__

function(zeropar_sanitizer_flags result kinds)
  set(${result} -fsanitize=${kinds} -fno-sanitize-recover=all -g1 -D_GLIBCXX_ASSERTIONS PARENT_SCOPE)
endfunction()
if(ZEROPAR_SANITIZE)
  zeropar_sanitizer_flags(zeropar_sanitizer ${ZEROPAR_SANITIZE})
  target_compile_options(zeropar::headers INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${zeropar_sanitizer}>")
  add_link_options(-fsanitize=${ZEROPAR_SANITIZE})
endif()

# Here the headers are no system headers, so that their warnings show.
set_target_properties(zeropar::headers PROPERTIES SYSTEM OFF)
foreach(target zeropar_kernels zeropar_precompiled)
  target_link_libraries(${target} PRIVATE zeropar_warnings)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 20 CXX_EXTENSIONS OFF EXPORT_COMPILE_COMMANDS ON
                        CXX_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
endforeach()

if(TARGET zeropar::cuda)
  find_package(CUDAToolkit QUIET)  # for its variables
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  include(${CMAKE_CURRENT_LIST_DIR}/Architectures.cmake)
  zeropar_set_architectures(${CUDAToolkit_NVCC_EXECUTABLE})
  # nvcc's own -O2 would come last on the host compiler's command line, and undo a target's -O0.
  # Device code is optimised either way.
  set(CMAKE_CUDA_FLAGS_RELEASE "-Xcompiler=-O2 -DNDEBUG" CACHE STRING "")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  enable_language(CUDA)
  target_compile_options(zeropar_warnings INTERFACE
    $<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-Xcompiler=-Wall
      $<$<BOOL:${ZEROPAR_WARNINGS_AS_ERRORS}>:--Werror=all-warnings>>)

  if(TARGET zeropar_cudnn)
    target_link_libraries(zeropar_cudnn PRIVATE zeropar_warnings)
    set_target_properties(zeropar_cudnn PROPERTIES CXX_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
  endif()

  set(zeropar_attention ${PROJECT_SOURCE_DIR}/cmake/attention_instances)
  add_library(cuda_with_attention STATIC EXCLUDE_FROM_ALL ${zeropar_attention}.cu)
  target_link_libraries(cuda_with_attention PUBLIC zeropar::cuda PRIVATE zeropar_warnings)
  target_compile_options(cuda_with_attention INTERFACE
                         "$<$<COMPILE_LANGUAGE:CUDA>:SHELL:-include \"${zeropar_attention}.hpp\">")
endif()

if(TARGET zeropar::mpi)
  set(zeropar_mpi_if_found zeropar::mpi)
endif()

# zeropar_program(NAME SOURCES... [LIBRARIES ...])
function(zeropar_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LIBRARIES)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE zeropar::cpu zeropar_warnings ${arg_LIBRARIES})
endfunction()

# zeropar_joined(FILE SOURCES...) writes a unit that includes the sources, which then share the parsing
# of the library and the instances of its templates. That is most of their compile time.
function(zeropar_joined file)
  list(TRANSFORM ARGN REPLACE "^.+$" "#include \"${CMAKE_CURRENT_SOURCE_DIR}/\\0\"\n" OUTPUT_VARIABLE lines)
  string(CONCAT lines ${lines})
  file(CONFIGURE OUTPUT ${file} CONTENT "${lines}" @ONLY)
endfunction()

# An installed package, or else a pinned download.
macro(zeropar_development_dependency package repository tag)
  FetchContent_Declare(${package} GIT_REPOSITORY https://github.com/${repository}.git
                       GIT_TAG ${tag} GIT_SHALLOW ON SYSTEM FIND_PACKAGE_ARGS CONFIG)
  FetchContent_MakeAvailable(${package})
endmacro()

# The same for a library of headers only, where loose headers on the search path will do too.
macro(zeropar_header_dependency package header repository tag)
  find_path(ZEROPAR_${package}_HEADERS ${header})
  if(NOT ZEROPAR_${package}_HEADERS)
    zeropar_development_dependency(${package} ${repository} ${tag})
  elseif(NOT TARGET ${package}::${package})
    add_library(${package}::${package} INTERFACE IMPORTED GLOBAL)
    target_include_directories(${package}::${package} INTERFACE ${ZEROPAR_${package}_HEADERS})
  endif()
endmacro()
