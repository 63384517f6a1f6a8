suites += {'model': files('checkpoint_test.cpp', 'config_test.cpp', 'loop_test.cpp', 'random_models_test.cpp', 'step_test.cpp', 'training_test.cpp', '../support/remote.cpp')}

# ranks_test.py starts it with mpirun.
executable('ranks_run', 'ranks_run.cpp', '../support/remote.cpp', dependencies: trestle, override_options: ['optimization=0'])
