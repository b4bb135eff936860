# Installs the build in BUILD, moves the installation, and uses it as a stranger would, from SCRATCH.

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY "${SCRATCH}" COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(build_project source name)
  run("${CMAKE_COMMAND}" -S "${source}" -B ${name} -G "${GENERATOR}" "-DCMAKE_CXX_COMPILER=${COMPILER}"
      "-DCMAKE_CXX_COMPILER_LAUNCHER=${LAUNCHER}" "-DCMAKE_CXX_FLAGS=${FLAGS}" "-DTorch_DIR=${TORCH_DIR}"
      "-DCMAKE_PREFIX_PATH=${prefix}" -DCMAKE_CXX_SCAN_FOR_MODULES=OFF ${ARGN})
  run("${CMAKE_COMMAND}" --build ${name})
endfunction()

set(prefix "${SCRATCH}/moved prefix")
file(REMOVE_RECURSE "${SCRATCH}")
file(MAKE_DIRECTORY "${SCRATCH}")
run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${SCRATCH}/installed")
file(RENAME "${SCRATCH}/installed" "${prefix}")

run("${prefix}/bin/tensordict" train transformer train.steps=3 train.threads=1 data.validation_limit=8)
build_project("${ROOT}/tests/package/consumer" everything)
run(everything/consumer runs/transformer)

build_project("${ROOT}/tests/package/consumer" core -DCORE_ONLY=ON
              -DCMAKE_DISABLE_FIND_PACKAGE_yaml-cpp=ON -DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON)
run(core/consumer)

build_project("${ROOT}/docs/example" example)
run(example/example train "${ROOT}/docs/example/config.yaml" train.threads=1)
