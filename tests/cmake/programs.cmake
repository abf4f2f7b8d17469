# The examples, and the programs that hold the API to its promise.

# Small programs share the tests' compiled kernels and step, and one precompiled header.
function(zeropar_small_program name source)
  zeropar_unoptimised_program(${name} ${source})
  get_property(first GLOBAL PROPERTY zeropar_first_small_program)
  if(first)
    target_precompile_headers(${name}_units REUSE_FROM ${first})
  else()
    target_precompile_headers(${name}_units PRIVATE <zeropar/zeropar.hpp> support/instances.hpp)
    set_property(GLOBAL PROPERTY zeropar_first_small_program ${name}_units)
  endif()
endfunction()

# ---- One for each capability, as build/tests/example_NAME

foreach(name classify distill experts generate lora own_operation pangu speech vit whisper)
  zeropar_small_program(example_${name} ${PROJECT_SOURCE_DIR}/examples/capabilities/${name}.cpp)
endforeach()

function(zeropar_example_test name)
  zeropar_test(example.${name} ${programs}/example_learns.sh $<TARGET_FILE:example_${name}> ${ARGN})
endfunction()

set(gpt2 ${fixtures}/gpt/gpt2)
zeropar_example_test(classify)
zeropar_example_test(own_operation)
zeropar_example_test(lora ${gpt2} adapter)
zeropar_example_test(speech ${fixtures}/whisper ${gpt2})
zeropar_example_test(vit ${fixtures}/vit)
zeropar_example_test(whisper ${fixtures}/whisper)
foreach(name distill experts pangu)
  zeropar_example_test(${name} ${PROJECT_SOURCE_DIR}/LICENSE)
endforeach()
# What transformers makes of that prompt.
zeropar_test(example.generate example_generate ${gpt2} 2 9 4)
set_tests_properties(example.generate PROPERTIES PASS_REGULAR_EXPRESSION "^7 7 7 7 7 7 7 3 7 ")

foreach(name gpt_logits pretrained_gradients)  # for tests/run.sh --peers
  zeropar_small_program(${name} peers/${name}.cpp)
  set_target_properties(${name} ${name}_units PROPERTIES EXCLUDE_FROM_ALL ON)
endforeach()

zeropar_small_program(example_tutorial ${PROJECT_SOURCE_DIR}/examples/tutorial.cpp)
zeropar_test(example.tutorial ${programs}/tutorial_test.sh $<TARGET_FILE:example_tutorial>)

zeropar_small_program(example_own_arrays ${PROJECT_SOURCE_DIR}/examples/hosts/own_arrays.cpp)
zeropar_test(example.own_arrays ${programs}/own_arrays_test.sh $<TARGET_FILE:example_own_arrays>)

# ---- Written against a release

foreach(name embedding fine_tuning options own_model)
  zeropar_small_program(api_${name} api/v1/${name}.cpp)
  zeropar_test(api.${name} api_${name} ${gpt2} ${CMAKE_CURRENT_BINARY_DIR}/api_output)
endforeach()
foreach(name algebra own_family preferences)
  zeropar_small_program(api_${name} api/v1_1/${name}.cpp)
  zeropar_test(api.${name} api_${name} ${gpt2} ${CMAKE_CURRENT_BINARY_DIR}/api_${name}_output)
endforeach()
zeropar_small_program(api_new_options api/v1_1/options.cpp)
zeropar_test(api.new_options api_new_options)
add_library(api_prebuilt OBJECT api/v1_1/prebuilt.cpp)
target_compile_definitions(api_prebuilt PRIVATE ZEROPAR_PREBUILT_CUDA)
target_compile_options(api_prebuilt PRIVATE -O0)
target_link_libraries(api_prebuilt PRIVATE zeropar::cpu zeropar_warnings)
zeropar_test(api.unchanged env -C ${CMAKE_CURRENT_SOURCE_DIR}/api sha256sum --check --quiet SHA256SUMS)

# ---- train and plan

if(NOT TARGET train)
  return()
endif()

# zeropar_train_test(NAME PROGRAM SCRIPT ARGUMENTS...)
function(zeropar_train_test name program script)
  zeropar_test(${name} ${programs}/${script}_test.sh $<TARGET_FILE:${program}> ${fixtures} ${ARGN})
endfunction()

zeropar_train_test(train_program train train)
foreach(script train_config train_long_run train_variants trace check)
  zeropar_train_test(${script} train ${script} cpu)
endforeach()
foreach(script resumes folders packing tuning memory properties)
  zeropar_test(train_${script} python3 -B ${programs}/train_${script}_test.py $<TARGET_FILE:train> ${fixtures})
endforeach()
zeropar_test(plan_program ${programs}/plan_test.sh $<TARGET_FILE:plan> $<TARGET_FILE:train> ${fixtures})
zeropar_test(api.flags ${CMAKE_CURRENT_SOURCE_DIR}/api/flags.sh $<TARGET_FILE_DIR:train>)
zeropar_test(manual.guides ${CMAKE_CURRENT_SOURCE_DIR}/docs/guides.sh $<TARGET_FILE:train> ${fixtures})
if(ZEROPAR_INSTALL)
  zeropar_test(installed ${CMAKE_CURRENT_SOURCE_DIR}/packaging/installed.sh ${PROJECT_BINARY_DIR})
endif()
zeropar_test(mlp_example mlp)
set_tests_properties(mlp_example PROPERTIES PASS_REGULAR_EXPRESSION "^loss 0\\.[1-9].*loss 0\\.000")
