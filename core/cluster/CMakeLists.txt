add_library(meshplan_cluster cluster.cc timing.cc units.cc)
target_link_libraries(meshplan_cluster PUBLIC meshplan_graph)
