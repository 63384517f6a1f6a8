suites += {'layers': files('golden_test.cpp', 'layer_test.cpp')}
