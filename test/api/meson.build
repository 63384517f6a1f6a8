suites += {'api': files('calls_test.cpp', 'inference_test.cpp', 'reference_layers_test.cpp')}

test('c_api', executable('c_api_test', 'c_api_test.c', dependencies: [trestle_api, libm]), workdir: meson.current_build_dir())
