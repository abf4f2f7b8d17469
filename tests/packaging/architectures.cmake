# cmake -DMOCKS=FOLDER -P architectures.cmake: the choice of architectures, with mocks for nvcc and
# nvidia-smi.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/Architectures.cmake)
set(ENV{PATH} ${MOCKS}:$ENV{PATH})

function(mock program script)
  file(WRITE ${MOCKS}/${program} "#!/bin/sh\n${script}\n")
  file(CHMOD ${MOCKS}/${program} PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
endfunction()

# expect(NEW|SAME GPUS ARCHITECTURES...) configures a new build folder, or the same one again.
function(expect folder gpus)
  if(folder STREQUAL "NEW")
    unset(ZEROPAR_COVERED_ARCHITECTURES CACHE)
  endif()
  mock(nvidia-smi "printf '%s\\n' ${gpus}")
  if(gpus STREQUAL "none")
    mock(nvidia-smi "echo 'Driver/library version mismatch. NVML library version: 580.9' && exit 18")
  endif()
  zeropar_choose_architectures(chosen ${MOCKS}/nvcc)
  if(NOT chosen STREQUAL "${ARGN}")
    message(SEND_ERROR "For the GPUs ${gpus}, it chose ${chosen} and not ${ARGN}")
  endif()
endfunction()

mock(nvcc "printf 'sm_%s\\n' 75 80 86 87 88 89 90 100 110 103 120 121")  # CUDA 13.0
expect(NEW none 80 90 100 120)
foreach(gpu 8.6 8.9 9.0 10.3 12.1)
  expect(SAME ${gpu} 80 90 100 120)
endforeach()
expect(NEW 7.5 80 90 100 120)
expect(NEW "9.0 9.0" 90)
expect(NEW "12.0 8.9 8.6 7.0" 86 120)
expect(SAME 8.0 80 86 120)
expect(SAME none 80 86 90 100 120)

mock(nvcc "printf 'sm_%s\\n' 50 70 75 80 86 87 89 90")  # CUDA 12.4
expect(NEW none 80 90)
expect(NEW 12.0 80)
mock(nvcc "printf 'sm_%s\\n' 75 80 86 87 89 90 100 101 120")  # CUDA 12.8
expect(NEW 12.1 120)
