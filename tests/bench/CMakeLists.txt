find_package(benchmark CONFIG REQUIRED)

add_executable(min_plus_bench min_plus_bench.cc)
# Keeps the baseline scalar. The kernel is compiled with its library.
target_compile_options(min_plus_bench PRIVATE -fno-tree-vectorize)
target_link_libraries(min_plus_bench PRIVATE meshplan_solver benchmark::benchmark_main)
add_dependencies(benchmarks min_plus_bench)
