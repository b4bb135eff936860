tensordict_library(core PUBLIC_HEADERS
  collate.h
  describe.h
  error.h
  io.h
  key.h
  ops.h
  proxy.h
  tensordict.h
  tree.h
)
target_link_libraries(tensordict_core PUBLIC torch PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# Without this, ATen's indexing header includes every operator.
target_compile_definitions(tensordict_core PRIVATE AT_PER_OPERATOR_HEADERS)
