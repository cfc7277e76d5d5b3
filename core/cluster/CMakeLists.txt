add_library(meshplan_cluster assumptions.cc cluster.cc efficiency_table.cc kernel_time.cc
            presets.cc timing.cc units.cc)
target_link_libraries(meshplan_cluster PUBLIC meshplan_graph)
