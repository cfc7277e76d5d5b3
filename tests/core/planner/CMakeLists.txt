meshplan_test(planner_test SOURCES optimum_test.cc planner_test.cc
              LIBRARIES brute_force meshplan_planner meshplan_analysis)
