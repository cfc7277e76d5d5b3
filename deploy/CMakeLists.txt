# The component `worker` is all that a GPU machine needs. `service` is the rest.
if(SKBUILD) # A wheel, for which pip writes the `meshplan` command.
  set(programs ${SKBUILD_SCRIPTS_DIR})
  set(packages ${SKBUILD_PLATLIB_DIR})
else()
  set(programs bin)
  set(packages lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages)
  configure_file(image/meshplan.in meshplan @ONLY)
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/meshplan DESTINATION ${programs} COMPONENT service)
endif()

install(TARGETS meshplan-worker DESTINATION ${programs} COMPONENT worker)
install(TARGETS meshplan-server meshplan-solve DESTINATION ${programs} COMPONENT service)
# The build generates the modules of `v1` into the package's folder.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/client/python/meshplan DESTINATION ${packages}
        COMPONENT service PATTERN __pycache__ EXCLUDE)
