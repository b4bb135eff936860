tensordict_library(nn PUBLIC_HEADERS
  adamw.h
  linear.h
  make_module.h
  module.h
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
  target_compile_definitions(tensordict_nn PRIVATE TENSORDICT_HAS_ONEDNN)
  set(TENSORDICT_HAS_ONEDNN ON PARENT_SCOPE)
endif()
