find_package(yaml-cpp 0.7 REQUIRED)
find_package(spdlog 1.10 REQUIRED)
set(yaml_cpp yaml-cpp::yaml-cpp)
if(NOT TARGET ${yaml_cpp})
  set(yaml_cpp yaml-cpp)  # its name before 0.8
endif()

tensordict_library(models UNITS "config modules" "model profile recipe" "train games" PUBLIC_HEADERS
  agents.h
  arena.h
  config/config.h
  config/fields.h
  config/source.h
  data/tokenizer.h
  dataset.h
  exported.h
  fitted.h
  games.h
  inference.h
  inferred.h
  model.h
  modules.h
  modules/losses.h
  modules/mlp.h
  modules/transformer/blocks.h
  mujoco.h
  network.h
  predictions.h
  profile.h
  recipe.h
  registry.h
  rl.h
  rl/agents/losses.h
  rl/collector.h
  rl/environment.h
  rl/evaluate.h
  rl/frame_stack.h
  rl/gae.h
  rl/python/environments.h
  rl/random.h
  rl/replay_buffer.h
  rl/simulator.h
  runs.h
  search.h
  self_play.h
  standardize.h
  train.h
  train/algorithm.h
  train/optimizer.h
  train/ranks.h
  transformer.h
  transformer/decode.h
  tree_predictions.h
)
target_link_libraries(tensordict_models
  PUBLIC TensorDict::nn
  PRIVATE ${yaml_cpp} spdlog::spdlog $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
tensordict_prefer_headers(tensordict_models fmt::fmt fmt)
tensordict_precompile(tensordict_models REUSE_FROM tensordict_nn)

# The library carries its Python scripts: <embedded/NAME.py.inc> is one as a string literal.
file(GLOB scripts CONFIGURE_DEPENDS rl/python/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
foreach(script IN LISTS scripts)
  cmake_path(GET script FILENAME name)
  file(READ "${script}" text)
  file(CONFIGURE OUTPUT "generated/embedded/${name}.inc" CONTENT "R\"PY(@text@)PY\"\n" @ONLY)
endforeach()
target_include_directories(tensordict_models PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")

include(${PROJECT_SOURCE_DIR}/cmake/Pcre2.cmake)
find_path(TENSORDICT_PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
target_include_directories(tensordict_models SYSTEM PRIVATE "${TENSORDICT_PCRE2_INCLUDE_DIR}")
target_link_libraries(tensordict_models PRIVATE TensorDictDependency::pcre2)

find_package(Iconv REQUIRED)
target_link_libraries(tensordict_models PRIVATE Iconv::Iconv)

include(${PROJECT_SOURCE_DIR}/cmake/Utf8proc.cmake)
find_path(TENSORDICT_UTF8PROC_INCLUDE_DIR utf8proc.h)
if(TENSORDICT_USE_UTF8PROC AND TARGET TensorDictDependency::utf8proc AND TENSORDICT_UTF8PROC_INCLUDE_DIR)
  target_link_libraries(tensordict_models PRIVATE TensorDictDependency::utf8proc)
  set_source_files_properties(data/tokenizer/normalize.cpp PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON
    COMPILE_DEFINITIONS TENSORDICT_HAS_UTF8PROC
    INCLUDE_DIRECTORIES "${TENSORDICT_UTF8PROC_INCLUDE_DIR}")
  set(TENSORDICT_HAS_UTF8PROC ON PARENT_SCOPE)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/Gif.cmake)
find_path(TENSORDICT_GIF_INCLUDE_DIR gif_lib.h)
if(TENSORDICT_USE_GIF AND TARGET TensorDictDependency::gif AND TENSORDICT_GIF_INCLUDE_DIR)
  # Before version 6, not every build has GifQuantizeBuffer.
  file(STRINGS "${TENSORDICT_GIF_INCLUDE_DIR}/gif_lib.h" is_giflib_6 REGEX "^#define GIFLIB_MAJOR [6-9]")
endif()
if(is_giflib_6)
  target_link_libraries(tensordict_models PRIVATE TensorDictDependency::gif)
  set_source_files_properties(rl/gif.cpp PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON
    COMPILE_DEFINITIONS TENSORDICT_HAS_GIF
    INCLUDE_DIRECTORIES "${TENSORDICT_GIF_INCLUDE_DIR}")
  set(TENSORDICT_HAS_GIF ON PARENT_SCOPE)
endif()

include(${PROJECT_SOURCE_DIR}/cmake/Mujoco.cmake)
find_path(TENSORDICT_MUJOCO_INCLUDE_DIR mujoco/mujoco.h)
if(TENSORDICT_USE_MUJOCO AND TARGET TensorDictDependency::mujoco AND TENSORDICT_MUJOCO_INCLUDE_DIR)
  target_link_libraries(tensordict_models PRIVATE TensorDictDependency::mujoco ${CMAKE_DL_LIBS})
  # Under AddressSanitizer, MuJoCo's headers do not compile with GCC, and expect a library that was built with it.
  set_source_files_properties(rl/mujoco.cpp PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=address
    SKIP_PRECOMPILE_HEADERS ON
    COMPILE_DEFINITIONS TENSORDICT_HAS_MUJOCO
    INCLUDE_DIRECTORIES "${TENSORDICT_MUJOCO_INCLUDE_DIR}")
  set(TENSORDICT_HAS_MUJOCO ON PARENT_SCOPE)
endif()

if(TENSORDICT_USE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  # Only one file sees MPI's flags, so the others can share the precompiled header.
  set_source_files_properties(train/mpi_calls.cpp PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON
    COMPILE_DEFINITIONS "TENSORDICT_HAS_MPI;${MPI_CXX_COMPILE_DEFINITIONS}"
    INCLUDE_DIRECTORIES "${MPI_CXX_INCLUDE_DIRS}")
  set(TENSORDICT_HAS_MPI ON PARENT_SCOPE)
  if(MPI_mpi_LIBRARY MATCHES "\\.so$" AND EXISTS "${MPI_CXX_HEADER_DIR}/mpi.h")
    file(STRINGS "${MPI_CXX_HEADER_DIR}/mpi.h" is_mpich REGEX "^#define MPICH ")
  endif()
  # MPICH's handles are constants, so it can be loaded on demand. Others' are the addresses of symbols.
  if(is_mpich)
    set_property(SOURCE train/mpi_calls.cpp APPEND PROPERTY COMPILE_DEFINITIONS
                 TENSORDICT_MPICH_LIBRARY="${MPI_mpi_LIBRARY}")
    target_link_libraries(tensordict_models PRIVATE ${CMAKE_DL_LIBS})
  else()
    target_link_libraries(tensordict_models PRIVATE $<LINK_ONLY:MPI::MPI_CXX>)
    set(TENSORDICT_LINKS_MPI ON PARENT_SCOPE)
  endif()
endif()
