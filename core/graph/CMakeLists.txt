add_library(meshplan_graph builder.cc graph.cc key.cc measurement.cc partition.cc placement.cc
            tensor_type.cc validate.cc)
target_link_libraries(meshplan_graph PUBLIC absl::check absl::flat_hash_map absl::flat_hash_set
                      absl::node_hash_map absl::statusor absl::str_format absl::strings)
