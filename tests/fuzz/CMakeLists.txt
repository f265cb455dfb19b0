# An archive, so that the server gets what it needs of the program and no `main`.
add_library(fuzz_program STATIC $<TARGET_OBJECTS:headrace_commands>)
target_link_libraries(fuzz_program PUBLIC $<TARGET_PROPERTY:headrace_commands,LINK_LIBRARIES>)

add_executable(fuzz fuzz.c models.c request.c text.c)
target_include_directories(fuzz PRIVATE ../../apps/cli ../../apps/server)
target_compile_definitions(fuzz PRIVATE TESTS="${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(fuzz PRIVATE headrace_server fuzz_program hr_shrink)

if(CMAKE_C_FLAGS MATCHES "fuzzer-no-link")
  target_sources(fuzz PRIVATE libfuzzer.c)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
  # The targets run the plain kernels, and the fast ones would take minutes to instrument.
  foreach(kernels hr_avx2 hr_avx512 hr_amx hr_neon)
    if(TARGET ${kernels})
      target_compile_options(${kernels} PRIVATE -fno-sanitize=all)
    endif()
  endforeach()
  return()
endif()

target_sources(fuzz PRIVATE mutate.c)
foreach(target gguf safetensors config pack profile state)
  add_test(NAME fuzz/${target} COMMAND fuzz --target=${target} 400)
endforeach()
foreach(target tokenizer imatrix template calls schema request)
  add_test(NAME fuzz/${target} COMMAND fuzz --target=${target} 4000)
endforeach()
