meshplan_test(planner_test SOURCES optimum_test.cc planner_test.cc shortcuts_test.cc
              LIBRARIES oracles meshplan_planner meshplan_torch)
meshplan_test(time_test SOURCES host_time_test.cc schedule_test.cc LIBRARIES meshplan_planner)
