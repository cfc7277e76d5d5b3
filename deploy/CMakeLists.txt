# The component `worker` is all that a GPU machine needs. `service` is the rest.
set(packages lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages)
configure_file(image/meshplan.in meshplan @ONLY)
install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/meshplan DESTINATION bin COMPONENT service)
install(TARGETS meshplan-worker DESTINATION bin COMPONENT worker)
install(TARGETS meshplan-server meshplan-solve DESTINATION bin COMPONENT service)
# The build generates the modules of `v1` into the package's folder.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/client/python/meshplan DESTINATION ${packages}
        COMPONENT service PATTERN __pycache__ EXCLUDE)

# `bundle` is what a wheel holds: the package, and inside it the programs with their libraries.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/client/python/meshplan DESTINATION .
        COMPONENT bundle EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)
install(TARGETS meshplan-server meshplan-solve meshplan-worker DESTINATION meshplan/programs/bin
        COMPONENT bundle EXCLUDE_FROM_ALL)
install(CODE "set(built ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})" COMPONENT bundle EXCLUDE_FROM_ALL)
install(SCRIPT wheel/libraries.cmake COMPONENT bundle EXCLUDE_FROM_ALL)
