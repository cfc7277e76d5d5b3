find_package(hwy CONFIG REQUIRED)

add_library(meshplan_solver elimination.cc min_plus.cc mixing.cc pricing.cc problem.cc search.cc)
target_compile_options(meshplan_solver PRIVATE -O3) # Vectorizes the sums of tables.
target_link_libraries(meshplan_solver PUBLIC absl::inlined_vector absl::function_ref hwy::hwy)
