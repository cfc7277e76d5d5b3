# Copies the conda environment's libraries that the programs in `built` load, under the names by
# which they load them. A wheel can hold no links.
set(environment $ENV{CONDA_PREFIX}/lib)
file(GET_RUNTIME_DEPENDENCIES
     EXECUTABLES ${built}/meshplan-server ${built}/meshplan-solve ${built}/meshplan-worker
     RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|m|pthread|resolv|rt|util)\\.so" # glibc
     CONFLICTING_DEPENDENCIES_PREFIX conflicting)
# MKL opens the kernels for the processor itself.
foreach(kind def avx2 avx512)
  file(GLOB kernels ${environment}/libmkl_${kind}.so.* ${environment}/libmkl_vml_${kind}.so.*)
  list(APPEND libraries ${kernels})
endforeach()

set(folder ${CMAKE_INSTALL_PREFIX}/meshplan/programs/lib)
file(MAKE_DIRECTORY ${folder})
foreach(library IN LISTS libraries conflicting_FILENAMES)
  cmake_path(GET library FILENAME name)
  file(COPY_FILE ${environment}/${name} ${folder}/${name})
endforeach()
