# Defines TensorDictDependency::utf8proc if it is found. Some distributions ship utf8proc without a CMake package.
find_library(TENSORDICT_UTF8PROC_LIBRARY utf8proc)
if(TENSORDICT_UTF8PROC_LIBRARY AND NOT TARGET TensorDictDependency::utf8proc)
  add_library(TensorDictDependency::utf8proc UNKNOWN IMPORTED)
  set_target_properties(TensorDictDependency::utf8proc PROPERTIES IMPORTED_LOCATION "${TENSORDICT_UTF8PROC_LIBRARY}")
endif()
