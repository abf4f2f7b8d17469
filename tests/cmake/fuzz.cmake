# The fuzz targets, run on their seeds without libFuzzer. fuzz/run.sh builds them with it.

add_library(fuzz_replay OBJECT fuzz/replay.cpp)
target_link_libraries(fuzz_replay PUBLIC zeropar::headers test_settings)
target_compile_options(fuzz_replay PUBLIC -O0)

add_library(fuzz_entry OBJECT fuzz/libfuzzer.cpp)  # only so that it is compiled and linted
target_link_libraries(fuzz_entry PRIVATE fuzz_replay)

foreach(reader safetensors checkpoint token_files configs npy)
  add_executable(fuzz_${reader} fuzz/${reader}.cpp)
  target_link_libraries(fuzz_${reader} PRIVATE fuzz_replay)
  zeropar_test(fuzz.${reader} fuzz_${reader})
endforeach()
