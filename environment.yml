# The toolchain and libraries that tools/dev builds, tests and lints with.
name: tensordict-cpp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.1=cpu*
  - onednn=3.13
  - yaml-cpp=0.8
  - spdlog=1.17
  - nlohmann_json=3.12
  - cli11=2.7
  - pcre2=10.47
  - libiconv=1.18
  - libutf8proc=2.11
  - libzip=1.12
  - giflib=6.1
  - libhwy=1.4
  - libmujoco=3.12
  - mpich=5.0
  - catch2=3.16
  - benchmark=1.9
  - onnxruntime-cpp=1.24=*cpu  # for tests and benchmarks only
  - cxx-compiler=2.0
  - gxx=15
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - clang=22
  - clang-tools=22
  - shellcheck=0.11
  - ruff=0.16
  - mypy=2.3
  # The tests' real Python environments. PettingZoo is not on conda-forge.
  - numpy=2
  - pip
  - pip:
      - gymnasium==1.4.0
      - pettingzoo==1.28.0
