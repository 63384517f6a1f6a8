suites += {'data': files('dataset_test.cpp', 'generator_test.cpp', 'loader_test.cpp', 'text_test.cpp', 'transform_test.cpp')}
