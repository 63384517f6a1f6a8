suites += {'cpu': files('cpu_math_test.cpp', 'cpu_test.cpp')}
test_dependencies += [highway, openmp]
if has_opencl
  shared_module('mock_opencl', 'mock_opencl.c', dependencies: opencl.partial_dependency(compile_args: true, includes: true))
endif
