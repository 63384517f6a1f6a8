suites += {'model': files('checkpoint_test.cpp', 'config_test.cpp', 'loop_test.cpp', 'step_test.cpp', 'training_test.cpp', '../support/remote.cpp')}
