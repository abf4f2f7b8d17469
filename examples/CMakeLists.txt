zeropar_header_dependency(CLI11 CLI/CLI.hpp CLIUtils/CLI11 v2.3.2)

# nvcc's units would not be instrumented; the simulator's are.
if(TARGET zeropar::cuda AND NOT ZEROPAR_SANITIZE)
  set(with_cuda ON)
endif()

# The demonstration's text: the licences that Debian ships, or elsewhere this project's own.
file(GLOB demo_sources /usr/share/common-licenses/*)
if(NOT demo_sources)
  set(demo_sources ${PROJECT_SOURCE_DIR}/LICENSE)
endif()
list(FILTER demo_sources EXCLUDE REGEX "/(GFDL|GPL|LGPL)$")  # links to the newest version
# train looks for it in ../share/zeropar from its own folder, both here and once it is installed.
set(demo_text ${CMAKE_CURRENT_BINARY_DIR}/licences.txt)
execute_process(COMMAND ${CMAKE_COMMAND} -E cat ${demo_sources} OUTPUT_FILE ${demo_text})
file(GENERATE OUTPUT $<TARGET_FILE_DIR:train>/../share/zeropar/demo.txt INPUT ${demo_text})

# What train and plan share.
zeropar_joined(command_line.cpp train/design.cpp train/flag_groups.cpp train/flags.cpp
               train/keyed_flags.cpp train/mesh_flags.cpp train/model_source.cpp train/resumption.cpp
               train/run.cpp train/settings.cpp)
add_library(command_line STATIC command_line.cpp)
target_compile_options(command_line PRIVATE -O0)  # it runs once
target_link_libraries(command_line PUBLIC zeropar::precompiled PRIVATE CLI11::CLI11 zeropar_warnings)

# The dry runs and the search, for plan and for --mesh auto.
zeropar_joined(planning.cpp plan/answer.cpp plan/dry_steps.cpp plan/question.cpp)
add_library(planning STATIC planning.cpp)
target_compile_options(planning PRIVATE -Og ${ZEROPAR_UNTIMED_FLAGS})  # It is part of train's first build.
target_link_libraries(planning PUBLIC command_line PRIVATE zeropar_warnings)

# Everything but the CUDA unit, which the tests also build for the simulator.
zeropar_joined(train_host.cpp train/auto_mesh.cpp train/corpus.cpp train/cpu.cpp train/job.cpp
               train/main.cpp train/processes.cpp train/trainer_options.cpp
               train/check/cpu.cpp train/check/findings.cpp train/check/reference.cpp)
add_library(train_host OBJECT train_host.cpp)
target_link_libraries(train_host PUBLIC planning PRIVATE zeropar_warnings)
if(with_cuda)
  zeropar_program(train train/cuda.cu train/check/cuda.cu LIBRARIES train_host cuda_with_attention)
else()
  zeropar_program(train train/no_cuda.cpp LIBRARIES train_host)
endif()

zeropar_joined(plan_host.cpp plan/json.cpp plan/main.cpp plan/page.cpp plan/text.cpp)
zeropar_program(plan plan_host.cpp LIBRARIES planning)
set_source_files_properties(plan_host.cpp PROPERTIES COMPILE_OPTIONS "${ZEROPAR_UNTIMED_FLAGS}")
if(with_cuda)
  target_sources(plan PRIVATE plan/cuda.cu)
  target_link_libraries(plan PRIVATE cuda_with_attention)
else()
  target_sources(plan PRIVATE plan/no_cuda.cpp)
endif()

if(ZEROPAR_INSTALL)
  foreach(program train plan)
    # A plain copy keeps the run path, which NCCL needs if it is in a Python wheel.
    install(PROGRAMS $<TARGET_FILE:${program}> DESTINATION bin RENAME zeropar-${program})
  endforeach()
  install(FILES ${demo_text} DESTINATION share/zeropar RENAME demo.txt)
  install(PROGRAMS chat.py make_tokens.py DESTINATION share/zeropar)
  install(DIRECTORY zeropar_tokens DESTINATION share/zeropar PATTERN __pycache__ EXCLUDE)
  # Python follows these links, and so finds zeropar_tokens beside each script.
  set(links ${CMAKE_CURRENT_BINARY_DIR}/links)
  file(MAKE_DIRECTORY ${links})
  file(CREATE_LINK ../share/zeropar/chat.py ${links}/zeropar-chat SYMBOLIC)
  file(CREATE_LINK ../share/zeropar/make_tokens.py ${links}/zeropar-tokens SYMBOLIC)
  install(DIRECTORY ${links}/ DESTINATION bin)
endif()

zeropar_program(mlp mlp.cpp LIBRARIES zeropar::precompiled)

if(with_cuda AND TARGET zeropar::mpi)
  zeropar_program(cuda_trainer hosts/cuda_trainer.cu LIBRARIES zeropar::cuda zeropar::precompiled)
endif()
