gtest = [dependency('gtest', main: true, include_type: 'system'), dependency('gmock', include_type: 'system')]
test_arguments = ['-DTRESTLE_SOURCE_DIR="@0@"'.format(meson.project_source_root())]

# One program per folder. Each folder's meson.build adds its name and sources here.
suites = {}
test_dependencies = []
subdir('graph')
subdir('engine')
subdir('primitives')
subdir('contexts')
subdir('tensor')
subdir('conformance')
subdir('formats')
subdir('layers')
subdir('data')
subdir('model')
subdir('convert')
subdir('language')
subdir('api')
subdir('fuzz')

foreach name, suite_sources : suites
  program = executable(name + '_test', suite_sources,
    dependencies: [trestle, gtest, test_dependencies],
    cpp_args: test_arguments,
    override_options: ['optimization=0'],
  )
  # The longest suite runs in two halves. With --full, `layers` needs most of the memory to itself.
  shards = name == 'conformance' ? 2 : 1
  foreach shard : range(shards)
    test(shards == 1 ? name : '@0@_@1@'.format(name, shard), program,
      protocol: 'gtest',
      timeout: 2400,
      env: {'GTEST_TOTAL_SHARDS': shards.to_string(), 'GTEST_SHARD_INDEX': shard.to_string()},
      is_parallel: name != 'layers',
      priority: name == 'layers' ? -1 : shards,
      depends: [cuda_module, plugin_folder],
    )
  endforeach
endforeach

# A program of its own, since it links the module that the others only load.
if get_option('enable-cuda')
  program = executable('cuda_test',
    files('contexts/cuda_cache_test.cpp', 'contexts/cuda_compile_test.cpp', 'contexts/cuda_device_test.cpp', 'contexts/cuda_generation_test.cpp', 'contexts/cuda_product_test.cpp'),
    dependencies: [trestle, gtest, cuda],
    link_with: cuda_module,
    cpp_args: [test_arguments, '-DTRESTLE_CUDA_ARCHITECTURES=' + ','.join(get_option('cuda-architectures'))],
    override_options: ['optimization=0'],
  )
  test('cuda', program, protocol: 'gtest', timeout: 3600, is_parallel: false)
endif

if with_ptx
  ptxas = find_program(get_option('cuda-root') / 'bin/ptxas', 'ptxas', '/usr/local/cuda/bin/ptxas', required: false)
  program = executable('ptx_test', files('contexts/ptx_assemble_test.cpp', 'contexts/ptx_kernel_test.cpp'),
    dependencies: [trestle, trestle_plugin, gtest],
    link_with: ptx_writer,
    cpp_args: [test_arguments, '-DTRESTLE_PTXAS="@0@"'.format(ptxas.found() ? ptxas.full_path() : '')],
    override_options: ['optimization=0'],
  )
  test('ptx', program, protocol: 'gtest', timeout: 3600, is_parallel: false, depends: plugin_folder)
endif
