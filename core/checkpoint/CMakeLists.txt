find_package(hwy CONFIG REQUIRED)

add_library(meshplan_checkpoint chain.cc flat.cc moves.cc nested.cc rotor.cc rotor_table.cc
            sequence.cc simulate.cc tape.cc)
target_link_libraries(meshplan_checkpoint PUBLIC meshplan_graph PRIVATE hwy::hwy)
