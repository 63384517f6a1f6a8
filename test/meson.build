gtest = [dependency('gtest', main: true, include_type: 'system'), dependency('gmock', include_type: 'system')]
test_arguments = ['-DTRESTLE_SOURCE_DIR="@0@"'.format(meson.project_source_root())]

# One program per folder. Each folder's meson.build adds its name and sources here.
suites = {}
subdir('graph')
subdir('engine')
subdir('conformance')
subdir('formats')
subdir('layers')
subdir('data')
subdir('model')

foreach name, suite_sources : suites
  program = executable(name + '_test', suite_sources,
    dependencies: [trestle, gtest],
    cpp_args: test_arguments,
    override_options: ['optimization=0'],
  )
  test(name, program, protocol: 'gtest', timeout: 900, is_parallel: false)
endforeach
