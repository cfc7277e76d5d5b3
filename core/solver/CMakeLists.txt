find_package(hwy CONFIG REQUIRED)

add_library(meshplan_solver
  elimination.cc min_plus.cc mixing.cc pipeline.cc pricing.cc problem.cc search.cc)
target_compile_options(meshplan_solver PRIVATE -O3) # Vectorizes the sums of tables.
target_link_libraries(meshplan_solver PUBLIC absl::inlined_vector absl::function_ref absl::span
                      hwy::hwy)
# Highway has it include itself once for each instruction set.
set_source_files_properties(min_plus.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
