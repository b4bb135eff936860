find_package(CLI11 2 REQUIRED)
find_package(spdlog 1.10 REQUIRED)

tensordict_library(cli PUBLIC_HEADERS cli.h)
target_link_libraries(tensordict_cli
  PUBLIC TensorDict::models
  PRIVATE spdlog::spdlog $<BUILD_INTERFACE:CLI11::CLI11> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_compile_definitions(tensordict_cli PRIVATE TENSORDICT_VERSION="${PROJECT_VERSION}")
tensordict_precompile(tensordict_cli REUSE_FROM tensordict_nn)

add_executable(tensordict main.cpp)
target_link_libraries(tensordict PRIVATE TensorDict::cli)
set_target_properties(tensordict PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
tensordict_warnings(tensordict)
install(TARGETS tensordict)
