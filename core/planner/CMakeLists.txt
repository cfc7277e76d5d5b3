add_library(meshplan_planner
  aim.cc blocks.cc calibrate.cc keep_modes.cc layout_tape.cc mesh_planner.cc node_plans.cc pins.cc
  planner.cc profiler.cc segment_costs.cc segment_space.cc space.cc step_time.cc storage.cc)
target_link_libraries(meshplan_planner PUBLIC meshplan_checkpoint meshplan_cluster meshplan_sharding
                      meshplan_solver absl::cord absl::node_hash_map absl::time)
