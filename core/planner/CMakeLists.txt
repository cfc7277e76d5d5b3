add_library(meshplan_planner
  advice.cc aim.cc arrangements.cc blocks.cc calibrate.cc device_memory.cc evaluator.cc
  free_search.cc host_time.cc infeasible.cc
  keep_modes.cc layout_tape.cc lookahead.cc mesh_planner.cc node_plans.cc outlook.cc pins.cc
  planner.cc profiler.cc race.cc refiner.cc residence.cc roles.cc segment_costs.cc segment_space.cc space.cc
  standard.cc step_time.cc storage.cc target_search.cc targets.cc useful_work.cc workload.cc)
target_link_libraries(meshplan_planner PUBLIC meshplan_checkpoint meshplan_cluster meshplan_sharding
                      meshplan_solver absl::cord absl::node_hash_map absl::synchronization absl::time)
