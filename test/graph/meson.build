suites += {'graph': files('dtype_test.cpp')}
