suites += {'language': files('generator_test.cpp', 'grpo_test.cpp')}

# grpo_test.py repeats its run in PyTorch.
executable('grpo_run', 'grpo_run.cpp', dependencies: trestle, override_options: ['optimization=0'])
executable('translate_ids', 'translate_ids.cpp', dependencies: trestle, override_options: ['optimization=0'])
