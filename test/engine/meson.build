suites += {'engine': files('plan_test.cpp', '../support/remote.cpp')}
