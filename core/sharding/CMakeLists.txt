add_library(meshplan_sharding
  conversion.cc local_graph.cc lowering.cc model.cc normalize.cc prologue.cc rule.cc strategy.cc
  rules/indexing.cc rules/matmul.cc rules/pointwise.cc rules/reductions.cc rules/rules.cc
  rules/views.cc)
target_link_libraries(meshplan_sharding PUBLIC meshplan_graph)
