add_library(brute_force brute_force.cc)
target_link_libraries(brute_force PUBLIC meshplan_solver)

meshplan_test(solver_test SOURCES elimination_test.cc min_plus_test.cc search_test.cc
              LIBRARIES brute_force)
