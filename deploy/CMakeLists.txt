# The component `worker` is all that a GPU machine needs. `service` is the rest.
install(TARGETS meshplan-worker COMPONENT worker)
install(TARGETS meshplan-server meshplan-solve COMPONENT service)

# The build generates the modules of `v1` into the package's folder.
set(packages lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/client/python/meshplan DESTINATION ${packages}
        COMPONENT service PATTERN __pycache__ EXCLUDE)

configure_file(image/meshplan.in meshplan @ONLY)
install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/meshplan TYPE BIN COMPONENT service)
