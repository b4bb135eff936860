# Runs PROGRAM in FOLDER, which starts out with nothing but a link to ROOT's configs.
file(REMOVE_RECURSE "${FOLDER}")
file(MAKE_DIRECTORY "${FOLDER}")
file(CREATE_LINK "${ROOT}/configs" "${FOLDER}/configs" SYMBOLIC)
execute_process(COMMAND "${PROGRAM}" WORKING_DIRECTORY "${FOLDER}" COMMAND_ERROR_IS_FATAL ANY)
