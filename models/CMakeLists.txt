find_package(yaml-cpp 0.7 REQUIRED)
find_package(spdlog 1.10 REQUIRED)

tensordict_library(models PUBLIC_HEADERS
  config.h
  data.h
  registry.h
)
target_link_libraries(tensordict_models
  PUBLIC TensorDict::nn
  PRIVATE yaml-cpp::yaml-cpp spdlog::spdlog $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
tensordict_precompile(tensordict_models REUSE_FROM tensordict_nn)
