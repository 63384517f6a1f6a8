opencl = dependency('OpenCL', required: get_option('opencl'), include_type: 'system')
clblast = dependency('clblast', required: get_option('opencl'), include_type: 'system')
has_opencl = opencl.found() and clblast.found()
if has_opencl
  plugins += shared_module('trestle_opencl',
    files('api.cpp', 'device.cpp', 'generated.cpp', 'matmul.cpp', 'plugin.cpp', 'program.cpp', 'stream.cpp'),
    dependencies: [trestle_plugin, opencl, clblast],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_dir: get_option('libdir') / 'trestle-plugins',
    install_rpath: '$ORIGIN/../trestle',
    kwargs: exports_entry,
  )
endif
