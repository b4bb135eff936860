# Defines TensorDictDependency::pcre2 if it is found. Some distributions ship PCRE2 without a CMake package.
find_library(TENSORDICT_PCRE2_LIBRARY pcre2-8)
if(TENSORDICT_PCRE2_LIBRARY AND NOT TARGET TensorDictDependency::pcre2)
  add_library(TensorDictDependency::pcre2 UNKNOWN IMPORTED)
  set_target_properties(TensorDictDependency::pcre2 PROPERTIES IMPORTED_LOCATION "${TENSORDICT_PCRE2_LIBRARY}")
endif()
