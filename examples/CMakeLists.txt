zeropar_development_dependency(CLI11 CLIUtils/CLI11 v2.3.2)

# The demonstration's text: the licences that Debian ships, or elsewhere this project's own.
file(GLOB demo_sources /usr/share/common-licenses/*)
if(NOT demo_sources)
  set(demo_sources ${PROJECT_SOURCE_DIR}/LICENSE)
endif()
list(FILTER demo_sources EXCLUDE REGEX "/(GFDL|GPL|LGPL)$")  # links to the newest version
set(demo_text ${CMAKE_CURRENT_BINARY_DIR}/demo.txt)
execute_process(COMMAND ${CMAKE_COMMAND} -E cat ${demo_sources} OUTPUT_FILE ${demo_text})

zeropar_program(train train/main.cpp train/flags.cpp train/job.cpp train/progress.cpp train/cpu.cpp
                LIBRARIES CLI11::CLI11)
set_source_files_properties(train/job.cpp PROPERTIES
                            COMPILE_DEFINITIONS ZEROPAR_DEMO_TEXT="${demo_text}")

zeropar_program(mlp mlp.cpp)
