# ONNX Runtime, which tests and benchmarks compare with. If `onnxruntime_FOUND`, whatever links onnxruntime::onnxruntime
# can include <onnxruntime_cxx_api.h>.
find_package(onnxruntime QUIET)
if(onnxruntime_FOUND)
  # conda-forge keeps the headers further down than its package says.
  get_target_property(onnxruntime_headers onnxruntime::onnxruntime INTERFACE_INCLUDE_DIRECTORIES)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h HINTS ${onnxruntime_headers} PATH_SUFFIXES core/session REQUIRED)
  set_target_properties(onnxruntime::onnxruntime PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${ONNXRUNTIME_INCLUDE_DIR}")
endif()
