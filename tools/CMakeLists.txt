find_package(CLI11 2 REQUIRED)
find_package(spdlog 1.10 REQUIRED)

tensordict_library(cli UNITS "commands ." PUBLIC_HEADERS cli.h)
target_link_libraries(tensordict_cli
  PUBLIC TensorDict::models
  PRIVATE spdlog::spdlog $<BUILD_INTERFACE:CLI11::CLI11>)
target_compile_definitions(tensordict_cli PRIVATE TENSORDICT_VERSION="${PROJECT_VERSION}")
# The program finds the sample configs relative to itself, in the build folder as it does once installed.
file(RELATIVE_PATH samples_from_bin "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_DATADIR}/tensordict/configs")
target_compile_definitions(tensordict_cli PRIVATE TENSORDICT_SAMPLES_FROM_BIN="${samples_from_bin}")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/tensordict")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/configs" "${PROJECT_BINARY_DIR}/share/tensordict/configs" SYMBOLIC)
tensordict_prefer_headers(tensordict_cli fmt::fmt fmt)
tensordict_precompile(tensordict_cli REUSE_FROM tensordict_nn)

add_executable(tensordict main.cpp)
target_link_libraries(tensordict PRIVATE TensorDict::cli)
set_target_properties(tensordict PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
tensordict_warnings(tensordict)
install(TARGETS tensordict)
