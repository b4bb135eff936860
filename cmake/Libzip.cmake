# Defines TensorDictDependency::zip if it is found. libzip's own CMake package asks for the headers of all that it links.
find_library(TENSORDICT_LIBZIP_LIBRARY zip)
if(TENSORDICT_LIBZIP_LIBRARY AND NOT TARGET TensorDictDependency::zip)
  add_library(TensorDictDependency::zip UNKNOWN IMPORTED)
  set_target_properties(TensorDictDependency::zip PROPERTIES IMPORTED_LOCATION "${TENSORDICT_LIBZIP_LIBRARY}")
endif()
