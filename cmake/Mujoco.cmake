# Defines TensorDictDependency::mujoco if it is found. MuJoCo's own CMake package asks for OpenGL, which only drawing needs.
find_library(TENSORDICT_MUJOCO_LIBRARY mujoco)
if(TENSORDICT_MUJOCO_LIBRARY AND NOT TARGET TensorDictDependency::mujoco)
  add_library(TensorDictDependency::mujoco UNKNOWN IMPORTED)
  set_target_properties(TensorDictDependency::mujoco PROPERTIES IMPORTED_LOCATION "${TENSORDICT_MUJOCO_LIBRARY}")
endif()
