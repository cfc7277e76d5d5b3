meshplan_test(sharding_test SOURCES conversion_test.cc model_test.cc rules_test.cc
              LIBRARIES meshplan_lowering meshplan_torch)
