suites += {'cpu': files('cpu_test.cpp')}
test_dependencies += [highway, openmp]
