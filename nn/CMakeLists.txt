tensordict_library(nn EXCEPT simd UNITS "accelerate compile lower plan" "kernels fold optim support ." "graph c onnx"
  PUBLIC_HEADERS
  accelerate.h
  adamw.h
  compile.h
  distributions.h
  ensemble.h
  export_c.h
  fold.h
  linear.h
  make_module.h
  module.h
  onnx.h
  probabilistic.h
  sequential.h
  state.h
  weights.h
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

# Each file of simd/ includes itself once for each instruction set, and nothing of LibTorch. So they are compiled
# singly, with no precompiled header. Without Highway, absent.cpp stands in for all of them.
if(TENSORDICT_USE_HIGHWAY AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64|arm64)$")
  find_package(hwy 1.4 QUIET)
endif()
# Without optimisation each vector operation is a call, and a sanitized test that trains would run out of time.
set(TENSORDICT_KERNEL_FLAGS "" CACHE STRING "Further compiler flags for the vector kernels")
add_library(tensordict_simd OBJECT)
set_target_properties(tensordict_simd PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(tensordict_simd PRIVATE cxx_std_20)
target_include_directories(tensordict_simd PRIVATE "${TENSORDICT_INCLUDE_ROOT}")
tensordict_warnings(tensordict_simd)
target_compile_options(tensordict_simd PRIVATE -fno-math-errno ${TENSORDICT_KERNEL_FLAGS})
target_sources(tensordict_nn PRIVATE $<TARGET_OBJECTS:tensordict_simd>)
if(hwy_FOUND)
  file(GLOB simd_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" simd/*.cpp)
  list(REMOVE_ITEM simd_sources simd/absent.cpp)
  target_sources(tensordict_simd PRIVATE ${simd_sources})
  # A processor with a later instruction set runs one of these, so more would only add to the build.
  target_compile_definitions(tensordict_simd PRIVATE
                             "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES)")
  target_link_libraries(tensordict_simd PRIVATE hwy::hwy)
  target_link_libraries(tensordict_nn PRIVATE $<LINK_ONLY:hwy::hwy>)
  set(TENSORDICT_HAS_HIGHWAY ON PARENT_SCOPE)
else()
  target_sources(tensordict_simd PRIVATE simd/absent.cpp)
endif()

set_source_files_properties(support/call_inputs.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_DEFINITIONS NDEBUG)
