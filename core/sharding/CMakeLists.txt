add_library(meshplan_sharding
  conversion.cc emitter.cc local_graph.cc lowering.cc model.cc normalize.cc prologue.cc rule.cc
  strategy.cc writes.cc rules/attention.cc rules/indexing.cc rules/losses.cc rules/matmul.cc
  rules/norms.cc rules/pointwise.cc rules/reductions.cc rules/rules.cc rules/spatial.cc
  rules/views.cc)
target_link_libraries(meshplan_sharding PUBLIC meshplan_graph)
