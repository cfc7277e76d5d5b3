add_library(oracles brute_force.cc integer_program.cc)
target_link_libraries(oracles PUBLIC meshplan_solver PRIVATE absl::check highs::highs)

meshplan_test(solver_test SOURCES elimination_test.cc min_plus_test.cc pipeline_test.cc
              prices_test.cc search_test.cc LIBRARIES oracles)
