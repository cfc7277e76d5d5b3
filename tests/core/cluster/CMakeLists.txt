meshplan_test(cluster_test SOURCES cluster_test.cc timing_test.cc LIBRARIES meshplan_cluster)
