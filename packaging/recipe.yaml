# The conda package: the program, its samples, the libraries and their CMake files. `tools/dev package` builds it.
package:
  name: tensordict-cpp
  version: ${{ env.get("TENSORDICT_VERSION") }}

source:
  path: ..

build:
  number: 0
  script:
    - cmake -S . -B build/conda -G Ninja $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$PREFIX"
    - cmake --build build/conda --parallel "$CPU_COUNT"
    - cmake --install build/conda --strip

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake
    - ninja
  # As in ../environment.yml. Each library makes itself a dependency of the package, at a version that it can link.
  host:
    - libtorch 2.14.1.* cpu*
    - onednn 3.13.*
    - yaml-cpp 0.8.*
    - spdlog 1.17.*
    - fmt
    - nlohmann_json 3.12.*
    - cli11 2.7.*
    - pcre2 10.47.*
    - libiconv 1.18.*
    - libutf8proc 2.11.*
    - libzip 1.12.*
    - giflib 6.1.*
    - libhwy 1.4.*
    - libmujoco 3.12.*
    - mpich 5.0.*

tests:
  - script:
      - tensordict --version | grep -F "$PKG_VERSION"
      - tensordict train transformer train.steps=5
      - cmake -S tests/package/consumer -B consumer -G Ninja
      - cmake --build consumer
      - consumer/consumer runs/transformer
    requirements:
      build:
        - ${{ compiler("cxx") }}
        - ${{ stdlib("c") }}
        - cmake
        - ninja
    files:
      source:
        - tests/package/consumer/

about:
  summary: Keyed tensors, search trees and modular networks for LibTorch
  license: MIT
  license_file: LICENSE
