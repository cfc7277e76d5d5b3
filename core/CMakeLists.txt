# A line for each folder, in the order of docs/architecture.md.
meshplan_library(core/base SOURCES speculative_pool.cc units.cc
                 LINKS absl::check absl::cord absl::flat_hash_map absl::flat_hash_set
                       absl::inlined_vector absl::node_hash_map absl::statusor absl::str_format
                       absl::strings absl::synchronization absl::time)
meshplan_library(core/sizes USES core/base SOURCES size.cc symbols.cc)
meshplan_library(core/graph USES core/sizes
                 SOURCES builder.cc graph.cc key.cc placement.cc resize.cc tensor_type.cc
                         validate.cc)
meshplan_library(core/program USES core/graph SOURCES actions.cc program.cc schedules.cc)
meshplan_library(core/runner USES core/program SOURCES measurement.cc optimizers.cc)
meshplan_library(core/memory USES core/runner
                 SOURCES caching_allocator.cc fsdp.cc job_events.cc live_bytes.cc memory.cc
                         optimizer.cc parameters.cc)
meshplan_library(core/meta_info USES core/runner SOURCES analyze.cc elementwise.cc)

add_subdirectory(torch)
if(MESHPLAN_GPU_CHECK)
  return()
endif()
find_package(hwy CONFIG REQUIRED)

meshplan_library(core/cluster USES core/runner
                 SOURCES assumptions.cc efficiency_table.cc kernel_time.cc parse.cc parts.cc presets.cc
                         timing.cc validate.cc)
meshplan_library(core/solver/primitives USES core/base LINKS hwy::hwy
                 SOURCES elimination.cc min_plus.cc peak_tree.cc prices.cc)
meshplan_library(core/solver USES core/solver/primitives
                 SOURCES branching.cc combiner.cc dual.cc pipeline.cc priced_problem.cc problem.cc search.cc)
meshplan_library(core/recompute USES core/program LINKS hwy::hwy
                 SOURCES chain.cc flat.cc moves.cc nested.cc rotor.cc rotor_table.cc sequence.cc
                         simulate.cc tape.cc)
meshplan_library(core/sharding USES core/graph SOURCES conversion.cc emitter.cc rule.cc strategy.cc)
meshplan_library(core/sharding/attention USES core/sharding core/runner
                 SOURCES kernels.cc ring.cc split.cc)
meshplan_library(core/sharding/rules USES core/sharding/attention
                 SOURCES attention.cc chunked_loss.cc experts.cc fp8.cc indexing.cc losses.cc matmul.cc
                         norms.cc pointwise.cc reductions.cc rules.cc spatial.cc tiled.cc views.cc)
meshplan_library(core/model/fusion USES core/runner core/sharding/rules
                 SOURCES bags.cc concatenation.cc dataflow.cc expert_layer.cc experts.cc loss.cc
                         norm.cc padding.cc routing.cc row_moves.cc sorted_experts.cc)
meshplan_library(core/model USES core/model/fusion
                 SOURCES backward.cc build.cc compiled_blocks.cc digit_order.cc layers.cc model.cc
                         normalize.cc partition.cc precision.cc rows.cc sized_trace.cc
                         tiled_parts.cc tiles.cc unfused.cc writes.cc)
meshplan_library(core/lowering USES core/model
                 SOURCES evaluation.cc local_graph.cc lowering.cc micro_batch.cc prologue.cc
                         segment_graph.cc segment_key.cc slices.cc)
meshplan_library(core/plan USES core/cluster core/lowering SOURCES infeasible.cc)
meshplan_library(core/planner/cost USES core/memory core/plan core/solver
                 SOURCES action_time.cc calibrate.cc host_time.cc node_costs.cc parameter_costs.cc
                         prediction.cc step_time.cc useful_work.cc)
meshplan_library(core/planner/constraints USES core/planner/cost
                 SOURCES axis_roles.cc pins.cc residence.cc row_shares.cc targets.cc workload.cc)
meshplan_library(core/planner/space USES core/planner/constraints core/recompute
                 SOURCES arrangements.cc keep_modes.cc layout_tape.cc parameter_options.cc
                         segment_costs.cc segment_space.cc space.cc)
meshplan_library(core/planner/explain USES core/planner/space
                 SOURCES blocks.cc gains.cc node_plans.cc)
meshplan_library(core/planner/joint USES core/planner/explain
                 SOURCES arrangement_planner.cc budget_trials.cc evaluator.cc region_search.cc)
meshplan_library(core/planner/search USES core/planner/joint
                 SOURCES arrangement_search.cc device_memory.cc free_search.cc polish.cc
                         rough_costs.cc)
meshplan_library(core/planner/standard USES core/planner/search
                 SOURCES advice.cc standard_planner.cc target_search.cc)
meshplan_library(core/planner USES core/planner/standard SOURCES planner.cc survey.cc)

foreach(target meshplan_solver_primitives meshplan_solver)
  target_compile_options(${target} PRIVATE -O3) # Vectorizes the sums of tables.
endforeach()
# Highway has these include themselves once for each instruction set.
set_source_files_properties(solver/primitives/min_plus.cc recompute/rotor_table.cc
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
