suites += {'conformance': files('conformance_test.cpp')}
