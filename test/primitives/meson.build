# Optimised, unlike the other suites, so that the vector loops are what is tested.
program = executable('primitives_test', 'primitives_test.cpp', dependencies: [trestle, gtest])
test('primitives', program, protocol: 'gtest', timeout: 2400, is_parallel: false, depends: plugin_folder)

if get_option('enable-cuda')
  program = executable('primitives_cuda_test', with_nvcc.process('primitives_test.cpp'), dependencies: [trestle, gtest, cuda], link_language: 'cpp')
  test('primitives_cuda', program, args: '--gtest_filter=*cuda', protocol: 'gtest', timeout: 2400, is_parallel: false, depends: cuda_module)
endif
