find_package(GTest CONFIG REQUIRED)

# meshplan_test(NAME SOURCES file... LIBRARIES target...)
function(meshplan_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  target_compile_options(${name} PRIVATE -O0) # Halves the time to compile GoogleTest's macros.
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_subdirectory(core/graph)
add_subdirectory(core/cluster)
add_subdirectory(core/solver)
add_subdirectory(core/sharding)
add_subdirectory(core/planner)
add_subdirectory(core/analysis)
add_subdirectory(bench)
