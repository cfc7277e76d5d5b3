find_package(benchmark CONFIG REQUIRED)

add_executable(min_plus_bench min_plus_bench.cc)
# Keeps the baseline scalar. The kernel is compiled with its library.
target_compile_options(min_plus_bench PRIVATE -fno-tree-vectorize)
target_link_libraries(min_plus_bench PRIVATE meshplan_solver benchmark::benchmark_main)

enable_language(C)
add_executable(rotor_baseline rotor_baseline.c)
target_compile_options(rotor_baseline PRIVATE -O3)
add_executable(rotor_bench rotor_bench.cc)
target_link_libraries(rotor_bench PRIVATE meshplan_recompute absl::time)

add_executable(strategies_baseline strategies_baseline.cc)
target_link_libraries(strategies_baseline PRIVATE meshplan_server_solve strategy_oracles absl::check)

add_dependencies(benchmarks min_plus_bench rotor_baseline rotor_bench strategies_baseline)
