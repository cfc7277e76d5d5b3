add_library(meshplan_planner planner.cc)
target_link_libraries(meshplan_planner PUBLIC meshplan_cluster absl::time)
