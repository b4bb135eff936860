find_package(Catch2 3 REQUIRED)

# Tests spend their time in the library, so they are compiled without optimisation, which is several times faster.
function(tensordict_test_target target)
  target_link_libraries(${target} PRIVATE torch Catch2::Catch2 ${CMAKE_DL_LIBS})
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_compile_options(${target} PRIVATE -O0)
  tensordict_warnings(${target})
endfunction()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
tensordict_test_target(test_support)
target_link_libraries(test_support PUBLIC TensorDict::core)
tensordict_precompile(test_support PRIVATE <torch/nn/module.h> <ATen/TensorIndexing.h> <filesystem>
                      <catch2/catch_test_macros.hpp> <catch2/matchers/catch_matchers_string.hpp>)

# One program for each layer, and one CTest test for each of its files. Tests run in the project's root.
# Several files are compiled as one, so each has a namespace of its own name.
function(tensordict_tests layer library)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" ${layer}/*.cpp)
  if(NOT sources OR NOT TARGET ${library})
    return()
  endif()
  if(NOT onnxruntime_FOUND)
    list(FILTER sources EXCLUDE REGEX "onnx")  # It is their oracle.
  endif()
  add_executable(${layer}_tests ${sources})
  set_target_properties(${layer}_tests PROPERTIES UNITY_BUILD ${TENSORDICT_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 12)
  if(sources MATCHES "onnx")
    target_link_libraries(${layer}_tests PRIVATE onnxruntime::onnxruntime)
  endif()
  tensordict_test_target(${layer}_tests)
  target_link_libraries(${layer}_tests PRIVATE ${library} test_support Catch2::Catch2WithMain)
  tensordict_precompile(${layer}_tests REUSE_FROM test_support)
  list(FILTER sources INCLUDE REGEX "_test\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(GET source STEM stem)
    add_test(NAME ${layer}.${stem} COMMAND ${layer}_tests --filenames-as-tags "[#${stem}]"
             WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
    set_tests_properties(${layer}.${stem} PROPERTIES SKIP_RETURN_CODE 4 TIMEOUT 600)
  endforeach()
endfunction()

tensordict_tests(core TensorDict::core)
tensordict_tests(nn TensorDict::nn)
tensordict_tests(models TensorDict::models)
tensordict_tests(tools TensorDict::cli)

add_subdirectory(docs)

if(TARGET tools_tests)
  # Some tests start the real program, alone and under MPI.
  add_dependencies(tools_tests tensordict)
  target_compile_definitions(tools_tests PRIVATE TENSORDICT_PROGRAM="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/tensordict")
  if(TENSORDICT_HAS_MPI AND MPIEXEC_EXECUTABLE)
    target_compile_definitions(tools_tests PRIVATE TENSORDICT_MPIEXEC="${MPIEXEC_EXECUTABLE}")
  endif()
  target_link_libraries(tools_tests PRIVATE nlohmann_json::nlohmann_json)
endif()

if(TARGET tensordict)
  set(use_as_a_stranger
      "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DBUILD=${PROJECT_BINARY_DIR}" "-DGENERATOR=${CMAKE_GENERATOR}"
      "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DLAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}" "-DFLAGS=${CMAKE_CXX_FLAGS}"
      "-DTORCH_DIR=${Torch_DIR}")
  set(script "${CMAKE_CURRENT_SOURCE_DIR}/package/run.cmake")
  foreach(route install archive)
    add_test(NAME package.${route} COMMAND ${use_as_a_stranger} -DROUTE=${route} -P "${script}")
    # Both write the build's install_manifest.txt.
    set_tests_properties(package.${route} PROPERTIES TIMEOUT 900 RESOURCE_LOCK install_manifest)
  endforeach()
  add_test(NAME package.version
           COMMAND ${use_as_a_stranger} -DVERSION=${PROJECT_VERSION} "-DPROGRAM=$<TARGET_FILE:tensordict>"
                   -P "${CMAKE_CURRENT_SOURCE_DIR}/package/version.cmake")
  # Not a test, since it compiles the whole library again.
  add_custom_target(check_fetch_content COMMAND ${use_as_a_stranger} -DROUTE=fetch -P "${script}" USES_TERMINAL VERBATIM)
endif()

if(TENSORDICT_BUILD_FUZZERS)
  add_subdirectory(fuzz)
endif()

if(TARGET TensorDict::models)
  # The programs that the checks in interop/ call.
  add_custom_target(probes)
  foreach(probe container_probe environment_probe exported_probe text_probe weights_probe)
    add_executable(${probe} interop/${probe}.cpp)
    tensordict_test_target(${probe})
    target_link_libraries(${probe} PRIVATE TensorDict::models nlohmann_json::nlohmann_json)
    tensordict_precompile(${probe} REUSE_FROM test_support)
    add_dependencies(probes ${probe})
  endforeach()
endif()
