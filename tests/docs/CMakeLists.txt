# Compiles and runs the ```cpp blocks of README.md and docs/*.md, so that what the manual shows stays true.
#
# The blocks of a page form one program: docs/trees.md gives the target docs_trees and the test docs.trees.
#  - The `#include` and `using namespace` lines that open a block go to the top. Nothing else is included but <cassert>.
#  - The rest of a block goes to file scope if it starts, comments aside, with class, struct, template or namespace.
#    Otherwise it goes into main, in the page's order, so later blocks see the variables of earlier ones.
#  - A block that defines main is a program of its own, with the includes and the file scope of the blocks before it:
#    docs_tutorial_1 and so on. It is run only if main takes no arguments.
# `assert` is enabled. A program links the highest layer it includes, and runs in an empty folder that has a link to
# configs/. Errors are reported at their line in the page.

function(tensordict_doc_program name code run)
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
  file(WRITE "${source}.new" "${code}")
  file(COPY_FILE "${source}.new" "${source}" ONLY_IF_DIFFERENT)

  set(layer core)
  if(code MATCHES "<tensordict/tools/")
    set(layer cli)
  elseif(code MATCHES "<tensordict/(models/|tensordict\\.h)")
    set(layer models)
  elseif(code MATCHES "<tensordict/nn/")
    set(layer nn)
  endif()
  if(NOT TARGET TensorDict::${layer})
    return()
  endif()

  add_executable(docs_${name} "${source}")
  tensordict_test_target(docs_${name})
  target_compile_options(docs_${name} PRIVATE -Wno-unused)
  target_link_libraries(docs_${name} PRIVATE TensorDict::${layer})
  tensordict_precompile(docs_${name} REUSE_FROM test_support)
  if(run)
    add_test(NAME docs.${name}
             COMMAND "${CMAKE_COMMAND}" "-DPROGRAM=$<TARGET_FILE:docs_${name}>" "-DROOT=${PROJECT_SOURCE_DIR}"
                     "-DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/${name}" -P "${CMAKE_CURRENT_SOURCE_DIR}/run.cmake")
    set_tests_properties(docs.${name} PROPERTIES TIMEOUT 600)
  endif()
endfunction()

# Adds the number of lines in `text` to the variable `line`.
function(tensordict_advance_line text)
  string(REGEX REPLACE "[^\n]" "" breaks "${text}")
  string(LENGTH "${breaks}" count)
  math(EXPR line "${line} + ${count}")
  set(line ${line} PARENT_SCOPE)
endfunction()

function(tensordict_doc_page page)
  cmake_path(GET page STEM name)
  string(TOLOWER "${name}" name)
  file(READ "${page}" rest)
  set(enable_assert "#undef NDEBUG\n#include <cassert>\n")
  set(line 1)
  set(mains 0)
  foreach(part top declarations statements)
    set(${part} "")
  endforeach()
  while(TRUE)
    string(FIND "${rest}" "\n```cpp\n" start)
    if(start EQUAL -1)
      break()
    endif()
    math(EXPR start "${start} + 8")
    string(SUBSTRING "${rest}" 0 ${start} prose)
    string(SUBSTRING "${rest}" ${start} -1 rest)
    string(FIND "${rest}" "```" length)
    string(SUBSTRING "${rest}" 0 ${length} block)
    string(SUBSTRING "${rest}" ${length} -1 rest)
    tensordict_advance_line("${prose}")

    set(opening "")
    if(block MATCHES "^((#include[^\n]*|using namespace [^\n]*)\n+)+")
      set(opening "${CMAKE_MATCH_0}")
      string(LENGTH "${opening}" length)
      string(SUBSTRING "${block}" ${length} -1 block)
    endif()
    string(PREPEND opening "#line ${line} \"${page}\"\n")
    tensordict_advance_line("${opening}")
    math(EXPR line "${line} - 1")
    set(body "#line ${line} \"${page}\"\n${block}")

    if(block MATCHES "int main\\((\\))?")
      string(COMPARE EQUAL "${CMAKE_MATCH_1}" ")" run)
      math(EXPR mains "${mains} + 1")
      tensordict_doc_program(${name}_${mains} "${top}${opening}${enable_assert}${declarations}${body}" ${run})
    elseif(block MATCHES "^(//[^\n]*\n+)*(class|struct|template|namespace) ")
      string(APPEND top "${opening}")
      string(APPEND declarations "${body}")
    else()
      string(APPEND top "${opening}")
      string(APPEND statements "${body}")
    endif()
    tensordict_advance_line("${block}")
  endwhile()
  if(NOT top STREQUAL "" AND NOT (mains AND statements STREQUAL ""))
    tensordict_doc_program(${name} "${top}${enable_assert}${declarations}int main() {\n${statements}}\n" TRUE)
  endif()
endfunction()

file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page IN LISTS pages)
  tensordict_doc_page("${page}")
endforeach()

if(TARGET tensordict)
  add_test(NAME docs.tutorial
           COMMAND "${CMAKE_COMMAND}" "-DPAGE=${PROJECT_SOURCE_DIR}/docs/tutorial.md" "-DPROGRAM=$<TARGET_FILE:tensordict>"
                   "-DFIRST=$<TARGET_FILE:docs_tutorial_1>" "-DSECOND=$<TARGET_FILE:docs_tutorial_2>"
                   "-DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/tutorial" -P "${CMAKE_CURRENT_SOURCE_DIR}/tutorial.cmake")
  set_tests_properties(docs.tutorial PROPERTIES TIMEOUT 600)
endif()
