# Each library depends only on those before it.
add_subdirectory(graph)
add_subdirectory(cluster)
add_subdirectory(solver)
add_subdirectory(checkpoint)
add_subdirectory(sharding)
add_subdirectory(planner)
add_subdirectory(analysis)
