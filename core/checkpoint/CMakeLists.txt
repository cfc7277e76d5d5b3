find_package(hwy CONFIG REQUIRED)

add_library(meshplan_checkpoint chain.cc flat.cc moves.cc nested.cc rotor.cc rotor_table.cc
            sequence.cc simulate.cc tape.cc)
target_link_libraries(meshplan_checkpoint PUBLIC meshplan_graph PRIVATE hwy::hwy)
# Highway has it include itself once for each instruction set.
set_source_files_properties(rotor_table.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
