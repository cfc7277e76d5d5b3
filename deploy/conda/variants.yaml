cxx_compiler_version: ["15"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.34"] # The first glibc with posix_spawn_file_actions_addclosefrom_np.
