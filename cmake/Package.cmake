# The files behind find_package(TensorDict).

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/TensorDict)
configure_package_config_file(cmake/TensorDictConfig.cmake.in TensorDictConfig.cmake INSTALL_DESTINATION ${package_dir})
# A project that asks for an older version gets this one. CHANGELOG.md has the few steps that it may then need.
write_basic_package_version_file(TensorDictConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/TensorDictConfig.cmake" "${PROJECT_BINARY_DIR}/TensorDictConfigVersion.cmake"
        DESTINATION ${package_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/tensordict)
if(TENSORDICT_BUILD_MODELS)
  install(FILES cmake/Gif.cmake cmake/Mujoco.cmake cmake/Pcre2.cmake cmake/Utf8proc.cmake DESTINATION ${package_dir})
  install(FILES tensordict.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tensordict)
  install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/tensordict)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_NAME tensordict-cpp)
  set(CPACK_RESOURCE_FILE_LICENSE "${PROJECT_SOURCE_DIR}/LICENSE")
  include(CPack)
endif()
