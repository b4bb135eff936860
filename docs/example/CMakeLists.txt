# A program with every `tensordict` command, and a module, a loss and a data source of its own.
#   cmake -S . -B build -DCMAKE_PREFIX_PATH="TENSORDICT_PREFIX;LIBTORCH_PREFIX" && cmake --build build
#   build/example train config.yaml --out run
cmake_minimum_required(VERSION 3.24)
project(example LANGUAGES CXX)

find_package(TensorDict REQUIRED)

add_executable(example main.cpp)
target_link_libraries(example PRIVATE TensorDict::cli)
