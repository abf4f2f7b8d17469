# zeropar_gpusim_executable(<name> SOURCES <a.cu> <b.cpp>...
#                           [LIBRARIES <target>...] [HOST_OPTIONS <flag>...] [OPTIONS <flag>...])
#
# A program whose CUDA, cuBLAS and NCCL calls go to the simulator. clang compiles each .cu file
# twice: to PTX, then to a host object that embeds the PTX. Both passes get OPTIONS and the include
# directories and definitions of the target <name>, those from LIBRARIES included; only the second
# gets HOST_OPTIONS. Other sources go to the project's compiler. LIBRARIES must not bring the real
# cudart, cuBLAS or NCCL.
#
# zeropar_gpusim_library takes the same arguments and makes a static library, for CUDA units that
# several programs share.

function(zeropar_gpusim_executable name)
  add_executable(${name})
  _zeropar_gpusim_populate(${name} PRIVATE ${ARGN})
endfunction()

function(zeropar_gpusim_library name)
  add_library(${name} STATIC)
  _zeropar_gpusim_populate(${name} PUBLIC ${ARGN})
endfunction()

function(_zeropar_gpusim_populate name visibility)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;LIBRARIES;HOST_OPTIONS;OPTIONS")
  target_link_libraries(${name} ${visibility} ${arg_LIBRARIES} zeropar_gpusim)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  if("-fopenmp" IN_LIST arg_HOST_OPTIONS)
    # clang's OpenMP code calls LLVM's runtime. That also serves g++'s calls, so it goes first and
    # the program has one thread pool.
    execute_process(COMMAND ${ZEROPAR_GPUSIM_CLANG} -print-resource-dir
      OUTPUT_VARIABLE resources OUTPUT_STRIP_TRAILING_WHITESPACE)
    find_library(ZEROPAR_GPUSIM_LIBOMP NAMES omp libomp.so.5 HINTS ${resources}/../.. REQUIRED)
    target_link_options(${name} ${visibility}
      "LINKER:--push-state,--no-as-needed,${ZEROPAR_GPUSIM_LIBOMP},--pop-state")
  endif()

  set(cuda ${ZEROPAR_GPUSIM_CUDA_ROOT})
  set(includes "$<FILTER:$<TARGET_PROPERTY:${name},INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/include/?$>")
  set(definitions "$<FILTER:$<TARGET_PROPERTY:${name},COMPILE_DEFINITIONS>,INCLUDE,.>")
  set(compile ${ZEROPAR_GPUSIM_CLANG} -std=c++20 -O2 -x cuda --cuda-gpu-arch=sm_80
    --cuda-path=${cuda} -Wno-unknown-cuda-version
    -isystem ${cuda}/include -isystem ${cuda}/include/cccl
    "-I$<JOIN:${includes},$<SEMICOLON>-I>" "-D$<JOIN:${definitions},$<SEMICOLON>-D>" ${arg_OPTIONS})

  foreach(source IN LISTS arg_SOURCES)
    if(NOT source MATCHES "\\.cu$")
      target_sources(${name} PRIVATE ${source})
      continue()
    endif()
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${CMAKE_SOURCE_DIR} OUTPUT_VARIABLE relative)
    string(MAKE_C_IDENTIFIER ${relative} stem)
    file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${name}.gpusim)
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.gpusim/${stem})
    set(device_launcher "")
    set(host_launcher "")
    if(ZEROPAR_GPUSIM_CCACHE)
      set(device_launcher ${ZEROPAR_GPUSIM_CCACHE})
      # ccache cannot see that the object embeds the PTX, and would serve one with stale kernels.
      set(host_launcher
        ${CMAKE_COMMAND} -E env CCACHE_EXTRAFILES=${output}.ptx ${ZEROPAR_GPUSIM_CCACHE})
    endif()
    # The passes must agree on the identifier from which clang names file-local kernels.
    add_custom_command(OUTPUT ${output}.ptx
      COMMAND ${device_launcher} ${compile} -cuid=${stem} --cuda-device-only
        -MD -MF ${output}.ptx.d -S ${source} -o ${output}.ptx
      DEPENDS ${source} DEPFILE ${output}.ptx.d
      COMMENT "Compiling ${relative} to PTX" COMMAND_EXPAND_LISTS VERBATIM)
    # clang embeds the file with no length, so a copy that ends in a zero byte is embedded instead.
    add_custom_command(OUTPUT ${output}.o BYPRODUCTS ${output}.image
      COMMAND ${CMAKE_COMMAND} -E copy ${output}.ptx ${output}.image
      COMMAND truncate --size=+1 ${output}.image
      COMMAND ${host_launcher} ${compile} -cuid=${stem} --cuda-host-only -fPIC ${arg_HOST_OPTIONS}
        ${zeropar_sanitizer}
        -Xclang -fcuda-include-gpubinary -Xclang ${output}.image
        -MD -MF ${output}.o.d -c ${source} -o ${output}.o
      DEPENDS ${source} ${output}.ptx DEPFILE ${output}.o.d
      COMMENT "Compiling the host side of ${relative}" COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(${name} PRIVATE ${output}.o)
  endforeach()
endfunction()
