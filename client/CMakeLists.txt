add_subdirectory(cpp)

# The `meshplan` command of this checkout. -P keeps the working directory from shadowing packages.
file(
  GENERATE
  OUTPUT ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/meshplan
  CONTENT "#!/bin/sh
export PATH=\"${CMAKE_RUNTIME_OUTPUT_DIRECTORY}:$PATH\"
export PYTHONPATH=\"${CMAKE_CURRENT_SOURCE_DIR}/python\${PYTHONPATH:+:$PYTHONPATH}\"
exec \"${Python_EXECUTABLE}\" -P -m meshplan \"$@\"
"
  FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ
                   WORLD_EXECUTE)
