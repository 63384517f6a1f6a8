suites += {'graph': files('classes_test.cpp', 'dtype_test.cpp', 'scan_test.cpp', 'sort_test.cpp', 'statistics_test.cpp')}
