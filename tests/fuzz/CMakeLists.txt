# libFuzzer programs for the readers of untrusted files. Each must end in a result or in a tensordict::Error.
foreach(name config safetensors meta_json)
  add_executable(${name}_fuzz ${name}_fuzz.cpp ../support/files.cpp)
  target_include_directories(${name}_fuzz PRIVATE ..)
  target_compile_definitions(${name}_fuzz PRIVATE AT_PER_OPERATOR_HEADERS)
  target_link_libraries(${name}_fuzz PRIVATE TensorDict::core)
  target_link_options(${name}_fuzz PRIVATE -fsanitize=fuzzer)
endforeach()
target_link_libraries(config_fuzz PRIVATE TensorDict::models)
