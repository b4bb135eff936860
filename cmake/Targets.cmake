# Helpers that declare this project's targets.

# Includes read <tensordict/core/...> in the tree as they do once installed.
set(TENSORDICT_INCLUDE_ROOT "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${TENSORDICT_INCLUDE_ROOT}/tensordict")
foreach(entry core nn models tools tensordict.h)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${entry}" "${TENSORDICT_INCLUDE_ROOT}/tensordict/${entry}" SYMBOLIC)
endforeach()

function(tensordict_warnings target)
  if(TENSORDICT_STRICT)
    target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wnon-virtual-dtor -Woverloaded-virtual
                                             -Wimplicit-fallthrough -Wcast-qual -Wformat=2 -Werror)
    # GCC reports the unused inline storage of every c10::SmallVector.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  endif()
endfunction()

# Compiles many sources as one file, since each file spends about 10 s on the LibTorch code that all of them include.
# A unit is a folder of the layer with all below it, or several that one of `units` names; `.` is the layer's own.
# An edit rebuilds one unit, and names in unnamed namespaces must differ within it.
function(tensordict_unite target sources units)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TENSORDICT_UNITY_BUILD} UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    set(folder .)
    if(source MATCHES "^([^/]+)/")
      set(folder ${CMAKE_MATCH_1})
    endif()
    set(group ${folder})
    foreach(unit IN LISTS units)
      separate_arguments(unit)
      if(folder IN_LIST unit)
        list(GET unit 0 group)
      endif()
    endforeach()
    string(MAKE_C_IDENTIFIER "${target}/${group}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# GCC limits inlining by the growth of the whole file, which in a united one leaves small operations up to 25% slower.
# The units that follow `target` keep the limit, as they would only compile more slowly.
function(tensordict_inline_freely target)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=200>)
  foreach(unit IN LISTS ARGN)
    set_source_files_properties(
      "${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${target}.dir/Unity/unity_${target}_${unit}_cxx.cxx"
      PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=20>)
  endforeach()
endfunction()

# tensordict_library(NAME [EXCEPT FOLDER] [UNITS "FOLDER ..." ...] PUBLIC_HEADERS ...): TensorDict::NAME, from the
# sources in and below the current folder. Only the headers that are listed are installed.
function(tensordict_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "EXCEPT" "UNITS;PUBLIC_HEADERS")
  set(target tensordict_${name})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cpp)
  list(REMOVE_ITEM sources main.cpp)
  list(FILTER sources EXCLUDE REGEX "^${arg_EXCEPT}/")
  add_library(${target} STATIC ${sources})
  add_library(TensorDict::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} POSITION_INDEPENDENT_CODE ON)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition>)
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${TENSORDICT_INCLUDE_ROOT}>"
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  if(OpenMP_CXX_FOUND AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # By name: given the path, CMake warns at every program that PyTorch's wheel has a libgomp too.
    target_compile_options(${target} PRIVATE -fopenmp)
    target_link_libraries(${target} PRIVATE gomp)
  elseif(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  tensordict_warnings(${target})
  tensordict_unite(${target} "${sources}" "${arg_UNITS}")

  install(TARGETS ${target} EXPORT TensorDict-${name})
  install(EXPORT TensorDict-${name} NAMESPACE TensorDict:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/TensorDict)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME layer)
  foreach(header IN LISTS arg_PUBLIC_HEADERS)
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/tensordict/${layer}/${folder})
  endforeach()
endfunction()

# LibTorch ships the headers of its own fmt and oneDNN, which would hide those of the libraries that are linked.
# This puts `folder`, from the headers of `dependency`, first. A link does that even for /usr/include, which cannot move.
function(tensordict_prefer_headers target dependency folder)
  if(NOT TARGET ${dependency})
    return()
  endif()
  get_target_property(places ${dependency} INTERFACE_INCLUDE_DIRECTORIES)
  foreach(place IN LISTS places)
    if(IS_DIRECTORY "${place}/${folder}")
      set(links "${CMAKE_CURRENT_BINARY_DIR}/preferred")
      file(MAKE_DIRECTORY "${links}")
      file(CREATE_LINK "${place}/${folder}" "${links}/${folder}" SYMBOLIC)
      target_include_directories(${target} SYSTEM BEFORE PRIVATE "${links}")
      return()
    endif()
  endforeach()
endfunction()

# Takes target_precompile_headers' arguments. <torch/nn/module.h> alone costs over 10 s a file otherwise.
function(tensordict_precompile target)
  if(TENSORDICT_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} ${ARGN})
    # ccache needs this to cache what uses a precompiled header.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
  endif()
endfunction()
