sources += files('common/epilogue.cpp', 'common/gemm.cpp', 'common/ordering.cpp', 'reference/reference.cpp')
subdir('codegen')
if host_machine.system() == 'windows'
  subdir_done()
endif
subdir('cpu')

sources += files('cuda/register.cpp')
# A header and not a flag, so that builds with and without CUDA compile the rest alike.
configure_file(output: 'config.h', configuration: {'TRESTLE_CUDA': get_option('enable-cuda').to_string()})
