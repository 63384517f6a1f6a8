# scripts/fuzz builds these again with libFuzzer. Here they are only kept compiling and linking.
shared_library('fuzz_targets', 'json_mutator.cpp', 'targets.cpp',
  dependencies: [trestle_module, dependency('nlohmann_json', include_type: 'system')],
  override_options: ['optimization=0', 'b_lundef=@0@'.format(not is_static and get_option('b_lundef'))],
)
