# Defines TensorDictDependency::pcre2. Some distributions ship PCRE2 without a CMake package.
if(NOT TARGET TensorDictDependency::pcre2)
  find_library(TENSORDICT_PCRE2_LIBRARY pcre2-8 REQUIRED)
  add_library(TensorDictDependency::pcre2 UNKNOWN IMPORTED)
  set_target_properties(TensorDictDependency::pcre2 PROPERTIES IMPORTED_LOCATION "${TENSORDICT_PCRE2_LIBRARY}")
endif()
