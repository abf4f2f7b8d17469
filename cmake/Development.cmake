# Settings for this project's own programs. None of them reaches a consumer.

option(ZEROPAR_WARNINGS_AS_ERRORS "Fail the project's own programs on a warning" OFF)

if(PROJECT_IS_TOP_LEVEL)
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
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)

add_library(zeropar_warnings INTERFACE)
target_compile_options(zeropar_warnings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wpedantic -Wconversion -Wshadow
    $<$<BOOL:${ZEROPAR_WARNINGS_AS_ERRORS}>:-Werror>>)

# zeropar_program(NAME SOURCES... [LIBRARIES ...])
function(zeropar_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LIBRARIES)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE zeropar::cpu zeropar_warnings ${arg_LIBRARIES})
endfunction()

# An installed package, or else a pinned download.
macro(zeropar_development_dependency package repository tag)
  FetchContent_Declare(${package} GIT_REPOSITORY https://github.com/${repository}.git
                       GIT_TAG ${tag} GIT_SHALLOW ON SYSTEM FIND_PACKAGE_ARGS CONFIG)
  FetchContent_MakeAvailable(${package})
endmacro()
