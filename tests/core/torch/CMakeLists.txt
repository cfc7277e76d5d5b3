meshplan_test(torch_test SOURCES analyze_test.cc replay_test.cc trace_test.cc
              LIBRARIES meshplan_lowering meshplan_meta_info meshplan_torch)
