suites += {'data': files('dataset_test.cpp', 'loader_test.cpp')}
