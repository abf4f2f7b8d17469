# The targets that consumers link. They carry no warning, optimisation or architecture flags.
#
#   zeropar::headers   the headers, threads and Boost.JSON
#   zeropar::cpu       those, with OpenMP and oneDNN
#   zeropar::zeropar   every back end that was found

include(FetchContent)

function(zeropar_interface name)
  add_library(zeropar_${name} INTERFACE)
  add_library(zeropar::${name} ALIAS zeropar_${name})
  target_link_libraries(zeropar_${name} INTERFACE ${ARGN})
endfunction()

find_package(Threads REQUIRED)
zeropar_interface(headers Threads::Threads)
target_include_directories(zeropar_headers INTERFACE
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(zeropar_headers INTERFACE cxx_std_20)

# Boost.JSON: the installed library, else its sources built once from installed or fetched headers.
if(NOT TARGET Boost::json)
  find_package(Boost 1.81 CONFIG QUIET COMPONENTS json)
endif()
if(TARGET Boost::json)
  target_link_libraries(zeropar_headers INTERFACE Boost::json)
else()
  find_path(ZEROPAR_BOOST_HEADERS boost/json/src.hpp)
  if(NOT ZEROPAR_BOOST_HEADERS)
    message(STATUS "zeropar: downloading Boost; to avoid that, install libboost-json1.81-dev")
    FetchContent_Declare(zeropar_boost
      URL https://archives.boost.io/release/1.81.0/source/boost_1_81_0.tar.bz2
      URL_HASH SHA256=71feeed900fbccca04a3b4f2f84a7c217186f28a940ed8b7ed4725986baf99fa
      DOWNLOAD_EXTRACT_TIMESTAMP ON
      SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(zeropar_boost)
    set(ZEROPAR_BOOST_HEADERS ${zeropar_boost_SOURCE_DIR})
  endif()
  file(CONFIGURE OUTPUT boost_json.cpp CONTENT "#include <boost/json/src.hpp>\n")
  add_library(zeropar_boost_json STATIC ${CMAKE_CURRENT_BINARY_DIR}/boost_json.cpp)
  target_include_directories(zeropar_boost_json SYSTEM PUBLIC ${ZEROPAR_BOOST_HEADERS})
  set_target_properties(zeropar_boost_json PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(zeropar_headers INTERFACE zeropar_boost_json)
endif()

zeropar_interface(cpu zeropar::headers)
find_package(OpenMP QUIET COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(zeropar_cpu INTERFACE OpenMP::OpenMP_CXX)
else()
  message(WARNING "zeropar: no OpenMP, so each CPU rank has one thread and oneDNN is not used")
endif()

# Found by file: Debian's CMake package for oneDNN also demands OpenCL, which the CPU never uses.
if(ZEROPAR_ONEDNN)
  find_path(ZEROPAR_ONEDNN_HEADERS oneapi/dnnl/dnnl.h)
  find_library(ZEROPAR_ONEDNN_LIBRARY dnnl)
  if(ZEROPAR_ONEDNN_HEADERS AND ZEROPAR_ONEDNN_LIBRARY AND OpenMP_CXX_FOUND)
    target_include_directories(zeropar_cpu SYSTEM INTERFACE ${ZEROPAR_ONEDNN_HEADERS})
    target_link_libraries(zeropar_cpu INTERFACE ${ZEROPAR_ONEDNN_LIBRARY})
    target_compile_definitions(zeropar_cpu INTERFACE ZEROPAR_WITH_ONEDNN)
  elseif(ZEROPAR_ONEDNN STREQUAL "AUTO")
    message(WARNING "zeropar: no oneDNN (libdnnl-dev), so the CPU uses the slower built-in GEMM")
  else()
    message(FATAL_ERROR "zeropar: ZEROPAR_ONEDNN is ON, but oneDNN (libdnnl-dev) or OpenMP is missing")
  endif()
endif()

zeropar_interface(zeropar zeropar::cpu)
