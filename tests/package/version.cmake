# The program, the CMake package, the archive and the changelog all give the project's VERSION.
cmake_minimum_required(VERSION 3.25)

function(expect what found wanted)
  if(NOT found STREQUAL wanted)
    message(FATAL_ERROR "${what} is \"${found}\", and should be \"${wanted}\"")
  endif()
endfunction()

execute_process(COMMAND "${PROGRAM}" --version OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
expect("--version" "${printed}" "tensordict ${VERSION}\n")

# As find_package(TensorDict ${wanted}) asks.
function(expect_package wanted is_compatible)
  set(PACKAGE_FIND_VERSION ${wanted})
  include("${BUILD}/TensorDictConfigVersion.cmake")
  expect("The package's version" "${PACKAGE_VERSION}" "${VERSION}")
  expect("Whether it serves for ${wanted}" "${PACKAGE_VERSION_COMPATIBLE}" ${is_compatible})
endfunction()
expect_package(0.1 TRUE)
expect_package(${VERSION} TRUE)
expect_package(${VERSION}.1 FALSE)

include("${BUILD}/CPackConfig.cmake")
expect("The archive's name" "${CPACK_PACKAGE_FILE_NAME}" "tensordict-cpp-${VERSION}-${CPACK_SYSTEM_NAME}")

file(STRINGS "${ROOT}/CHANGELOG.md" heading REGEX "^## " LIMIT_COUNT 1)
expect("The changelog's first heading" "${heading}" "## ${VERSION}")
