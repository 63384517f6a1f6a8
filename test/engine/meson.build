suites += {'engine': files('joining_test.cpp', 'plan_test.cpp', 'stored_test.cpp', '../support/remote.cpp')}
shared_module('faulty', 'faulty.c', include_directories: root, dependencies: [trestle_plugin, libm])
