suites += {'tensor': files('autograd_test.cpp', 'compile_test.cpp', 'tensor_test.cpp')}

# The Python tests send it programs.
executable('interpreter', 'interpreter.cpp',
  dependencies: [trestle, dependency('nlohmann_json', include_type: 'system')],
  override_options: ['optimization=0'],
)
