meshplan_test(recompute_test SOURCES flat_test.cc rotor_test.cc LIBRARIES meshplan_recompute)
