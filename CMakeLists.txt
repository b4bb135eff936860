cmake_minimum_required(VERSION 3.25)
project(TensorDict VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Keyed tensors, trees and modular networks for LibTorch")

option(TENSORDICT_BUILD_MODELS "Build the models layer and the program (needs yaml-cpp, spdlog, CLI11, PCRE2)" ON)
option(TENSORDICT_BUILD_TESTS "Build the tests (needs Catch2 3)" OFF)
option(TENSORDICT_BUILD_BENCHMARKS "Build the benchmarks (needs Google Benchmark)" OFF)
option(TENSORDICT_BUILD_FUZZERS "With the tests, build the libFuzzer programs (needs Clang)" OFF)
option(TENSORDICT_USE_ONEDNN "Run matrix products on oneDNN if it is found" ON)
option(TENSORDICT_USE_MPI "Train on several machines if MPI is found" ON)
option(TENSORDICT_PRECOMPILE_HEADERS "Precompile LibTorch's headers: a faster build, 1 GB more disk" ON)
option(TENSORDICT_UNITY_BUILD "Compile each folder as one file: a faster first build, slower rebuilds" ON)
option(TENSORDICT_STRICT "Compile with strict warnings, as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

include(GNUInstallDirs)
include(cmake/Targets.cmake)

# GLOBAL, since LibTorch's targets refer to one another in ways that a project above this one must resolve too.
find_package(Torch 2.10 REQUIRED GLOBAL)
find_package(nlohmann_json 3.11 REQUIRED)
# at::parallel_for is inline, and runs on one thread unless its caller is compiled with OpenMP.
find_package(OpenMP COMPONENTS CXX)

add_subdirectory(core)
add_subdirectory(nn)
if(TENSORDICT_BUILD_MODELS)
  add_subdirectory(models)
  add_subdirectory(tools)
endif()
if(TENSORDICT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TENSORDICT_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
include(cmake/Package.cmake)
