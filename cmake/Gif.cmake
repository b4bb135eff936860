# Defines TensorDictDependency::gif if it is found. giflib has no CMake package.
find_library(TENSORDICT_GIF_LIBRARY gif)
if(TENSORDICT_GIF_LIBRARY AND NOT TARGET TensorDictDependency::gif)
  add_library(TensorDictDependency::gif UNKNOWN IMPORTED)
  set_target_properties(TensorDictDependency::gif PROPERTIES IMPORTED_LOCATION "${TENSORDICT_GIF_LIBRARY}")
endif()
