add_library(meshplan_sharding
  backward.cc conversion.cc emitter.cc evaluation.cc local_graph.cc lowering.cc micro_batch.cc model.cc
  normalize.cc precision.cc prologue.cc rows.cc rule.cc strategy.cc unfused.cc writes.cc
  rules/attention.cc rules/indexing.cc rules/losses.cc rules/matmul.cc
  rules/norms.cc rules/pointwise.cc rules/reductions.cc rules/rules.cc rules/spatial.cc
  rules/views.cc)
target_link_libraries(meshplan_sharding PUBLIC meshplan_graph)
