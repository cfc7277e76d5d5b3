add_library(faulty_kernels MODULE faulty_kernels.cc)
target_link_libraries(faulty_kernels PRIVATE meshplan_libtorch)
target_compile_options(faulty_kernels PRIVATE -O0)
set_target_properties(faulty_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# It comes with Clang, but any compiler can link it.
find_library(LIBFUZZER clang_rt.fuzzer-${CMAKE_SYSTEM_PROCESSOR} REQUIRED
             PATH_SUFFIXES clang/22/lib/linux)
add_executable(meshplan-fuzz fuzz.cc)
target_link_libraries(meshplan-fuzz PRIVATE meshplan_server_front meshplan_server_solve ${LIBFUZZER})

if(CMAKE_CXX_FLAGS_RELEASE MATCHES sanitize=thread)
  target_sources(meshplan-server PRIVATE tsan_order.cc)
endif()

add_subdirectory(solve)
