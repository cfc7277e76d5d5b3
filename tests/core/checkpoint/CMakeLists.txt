find_package(hwy CONFIG REQUIRED)

meshplan_test(checkpoint_test SOURCES flat_test.cc rotor_test.cc
              LIBRARIES meshplan_checkpoint hwy::hwy)
