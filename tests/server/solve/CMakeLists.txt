add_library(strategy_oracles oracles.cc)
target_link_libraries(strategy_oracles PUBLIC meshplan_server_solve_search PRIVATE highs::highs)

meshplan_test(strategies_test SOURCES parts_test.cc solve_test.cc LIBRARIES strategy_oracles)
