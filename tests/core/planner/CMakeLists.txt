meshplan_test(planner_test SOURCES optimum_test.cc planner_test.cc shortcuts_test.cc
              LIBRARIES oracles meshplan_planner meshplan_analysis)
