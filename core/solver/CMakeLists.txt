find_package(hwy CONFIG REQUIRED)

add_library(meshplan_solver
  elimination.cc min_plus.cc mixing.cc pipeline.cc priced_problem.cc prices.cc problem.cc
  profile.cc search.cc)
target_compile_options(meshplan_solver PRIVATE -O3) # Vectorizes the sums of tables.
target_link_libraries(meshplan_solver PUBLIC absl::inlined_vector absl::function_ref absl::span
                      hwy::hwy)
# Highway has it include itself once for each instruction set.
set_source_files_properties(min_plus.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(meshplan_strategies
  strategies/branching.cc strategies/candidate.cc strategies/exhaustive.cc strategies/incumbent.cc
  strategies/model.cc strategies/moments.cc strategies/neighborhood.cc strategies/problem.cc
  strategies/reduction.cc strategies/relaxation.cc strategies/residual.cc strategies/searcher.cc
  strategies/solve.cc strategies/substitution.cc strategies/timeline.cc)
target_compile_options(meshplan_strategies PRIVATE -O3)
target_link_libraries(meshplan_strategies PUBLIC meshplan_solver absl::flat_hash_map absl::int128
                      absl::synchronization absl::time)
