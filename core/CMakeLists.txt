tensordict_library(core UNITS "storage index ops tree support ." PUBLIC_HEADERS
  collate.h
  error.h
  fields.h
  io.h
  key.h
  numpy.h
  ops.h
  proxy.h
  tensordict.h
  texts.h
  tree.h
)
target_link_libraries(tensordict_core PUBLIC torch PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# Without this, ATen's indexing header includes every operator.
target_compile_definitions(tensordict_core PRIVATE AT_PER_OPERATOR_HEADERS)
tensordict_inline_freely(tensordict_core io)

if(TENSORDICT_USE_LIBZIP)
  include(${PROJECT_SOURCE_DIR}/cmake/Libzip.cmake)
  find_path(TENSORDICT_LIBZIP_INCLUDE_DIR zip.h)
endif()
if(TENSORDICT_USE_LIBZIP AND TARGET TensorDictDependency::zip AND TENSORDICT_LIBZIP_INCLUDE_DIR)
  target_link_libraries(tensordict_core PRIVATE TensorDictDependency::zip)
  set_source_files_properties(io/zip.cpp PROPERTIES
    COMPILE_DEFINITIONS TENSORDICT_HAS_LIBZIP INCLUDE_DIRECTORIES "${TENSORDICT_LIBZIP_INCLUDE_DIR}")
  install(FILES ${PROJECT_SOURCE_DIR}/cmake/Libzip.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/TensorDict)
  set(TENSORDICT_HAS_LIBZIP ON PARENT_SCOPE)
endif()
