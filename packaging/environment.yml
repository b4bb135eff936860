# What `tools/dev package` builds the conda package with.
name: tensordict-cpp-packaging
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rattler-build=0.63
