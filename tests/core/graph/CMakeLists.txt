meshplan_test(graph_test SOURCES builder_test.cc LIBRARIES meshplan_graph)
