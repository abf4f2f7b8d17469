# Projects outside the checkout that take zeropar in each way. Compiling a training step takes most
# of their time, and does not depend on the way, so only those that fetch it train.

function(zeropar_consumer_test name)
  zeropar_test(consumer.${name} ${CMAKE_CURRENT_SOURCE_DIR}/packaging/consume.sh ${ARGN})
  set_tests_properties(consumer.${name} PROPERTIES LABELS consumer
                       ENVIRONMENT "CMAKE_GENERATOR=${CMAKE_GENERATOR}")  # there may be no make
endfunction()

set(other_compiler ${CMAKE_CXX_COMPILER})
if(TARGET zeropar_gpusim)
  set(other_compiler ${ZEROPAR_GPUSIM_CLANG})
endif()
zeropar_consumer_test(fetch fetch -DTRAINS=ON -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})
zeropar_consumer_test(package package -DCMAKE_CXX_COMPILER=${other_compiler})
zeropar_consumer_test(archive archive -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})

if(TARGET zeropar::cuda)
  set(with_cuda -DWITH_CUDA=ON -DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER})
  set(with_cudnn -DZEROPAR_CUDNN=OFF)
  if(TARGET zeropar_cudnn)  # only one of them compiles that unit
    set(with_cudnn -DZEROPAR_CUDNN=ON -DZEROPAR_CUDNN_FRONTEND_HEADERS=${ZEROPAR_CUDNN_FRONTEND_HEADERS})
  endif()
  zeropar_consumer_test(fetch_cuda fetch ${with_cuda} -DZEROPAR_CUDNN=OFF -DTRAINS=ON)
  zeropar_consumer_test(package_cuda package ${with_cuda} ${with_cudnn})
  zeropar_consumer_test(archive_cuda archive ${with_cuda} -DZEROPAR_CUDNN=OFF)
endif()

# The search for NVIDIA's libraries, in mock folders.
zeropar_test(find_nvidia ${CMAKE_CURRENT_SOURCE_DIR}/packaging/find_nvidia.sh ${CMAKE_COMMAND})
