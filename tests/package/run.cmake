# Gets the library by one ROUTE and uses it as a stranger would: trains the sample Transformer, and builds a program
# that loads the run. The routes are `install` (to a prefix that is then moved), `archive` (from CPack) and `fetch`
# (FetchContent, of the last commit).

set(scratch "${BUILD}/tests/package/${ROUTE}")
set(prefix "${scratch}/moved prefix")
file(REMOVE_RECURSE "${scratch}")
file(MAKE_DIRECTORY "${scratch}")

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY "${scratch}" COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(build_project source name)
  run("${CMAKE_COMMAND}" -S "${source}" -B ${name} -G "${GENERATOR}" "-DCMAKE_CXX_COMPILER=${COMPILER}"
      "-DCMAKE_CXX_COMPILER_LAUNCHER=${LAUNCHER}" "-DCMAKE_CXX_FLAGS=${FLAGS}" "-DTorch_DIR=${TORCH_DIR}"
      "-DCMAKE_PREFIX_PATH=${prefix}" -DCMAKE_CXX_SCAN_FOR_MODULES=OFF ${ARGN})
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  run("${CMAKE_COMMAND}" --build ${name} --parallel ${cores})
endfunction()

set(program "${prefix}/bin/tensordict")
set(options "")
if(ROUTE STREQUAL "install")
  run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${scratch}/installed")
  file(RENAME "${scratch}/installed" "${prefix}")
elseif(ROUTE STREQUAL "archive")
  cmake_path(REPLACE_FILENAME CMAKE_COMMAND cpack OUTPUT_VARIABLE cpack)
  run("${cpack}" --config "${BUILD}/CPackConfig.cmake" -B "${scratch}" -D CPACK_PACKAGE_FILE_NAME=unpacked)
  file(ARCHIVE_EXTRACT INPUT "${scratch}/unpacked.tar.gz" DESTINATION "${scratch}")
  file(RENAME "${scratch}/unpacked" "${prefix}")
else()
  set(options "-DTENSORDICT_GIT=file://${ROOT}")
  set(program "${scratch}/everything/_deps/tensordict-build/bin/tensordict")
endif()

build_project("${ROOT}/tests/package/consumer" everything ${options})
run("${program}" train transformer train.steps=3 train.threads=1 data.validation_limit=8)
run(everything/consumer runs/transformer)
file(WRITE "${scratch}/half.yaml" "inputs: {x: {shape: [4]}}\nmodel: {type: scale, in_keys: [x], factor: 0.5}")
run("${program}" export half.yaml --output half.c)
run("${COMPILER}" -x c -std=c99 -pedantic -Werror -c half.c)

if(ROUTE STREQUAL "install")
  build_project("${ROOT}/tests/package/consumer" core -DCORE_ONLY=ON
                -DCMAKE_DISABLE_FIND_PACKAGE_yaml-cpp=ON -DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON)
  run(core/consumer)

  # Today's example, and that of release 1.
  foreach(example docs/example tests/fixtures/release_1/example)
    build_project("${ROOT}/${example}" ${example})
    run(${example}/example train "${ROOT}/${example}/config.yaml" train.threads=1)
  endforeach()
endif()
