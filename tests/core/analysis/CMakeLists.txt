meshplan_test(analysis_test SOURCES analyze_test.cc replay_test.cc trace_test.cc
              LIBRARIES meshplan_analysis)
