tensordict_library(nn PUBLIC_HEADERS
  adamw.h
  distributions.h
  linear.h
  make_module.h
  module.h
  probabilistic.h
  sequential.h
  state.h
)
target_link_libraries(tensordict_nn PUBLIC TensorDict::core)
tensordict_precompile(tensordict_nn PRIVATE <torch/nn/module.h> <ATen/TensorIndexing.h> <filesystem>)

if(TENSORDICT_USE_ONEDNN)
  find_package(dnnl 3 QUIET)
endif()
if(dnnl_FOUND)
  target_link_libraries(tensordict_nn PRIVATE DNNL::dnnl)
  tensordict_prefer_headers(tensordict_nn DNNL::dnnl oneapi)
  # On one file only: the later layers reuse this target's precompiled header, and must have all of its definitions.
  set_source_files_properties(kernels/product.cpp PROPERTIES COMPILE_DEFINITIONS TENSORDICT_HAS_ONEDNN)
  set(TENSORDICT_HAS_ONEDNN ON PARENT_SCOPE)
endif()
