# The PTX is embedded as it is written. Editing a file makes Meson read it again.
ptx_text = ''
foreach name : ['common', 'arithmetic', 'functions', 'loops', 'matmul', 'index', 'cross_entropy']
  ptx_text += fs.read('kernels' / name + '.ptx')
endforeach

# All that needs no driver, so that the tests can assemble it anywhere.
ptx_writer = static_library('ptx_writer',
  configure_file(input: 'kernel_files.cpp.in', output: 'kernel_files.cpp', configuration: {'TEXT': ptx_text}),
  files(
    'cross_entropy.cpp',
    'index.cpp',
    'loop.cpp',
    'matmul.cpp',
    'operand.cpp',
    'routine.cpp',
    'snippets.cpp',
    'splice.cpp',
    'teams.cpp',
  ),
  dependencies: trestle_plugin,
  gnu_symbol_visibility: 'inlineshidden',
  override_options: ['optimization=s'],
)

plugins += shared_module('trestle_ptx', files('driver.cpp', 'plugin.cpp'),
  link_with: ptx_writer,
  dependencies: [trestle_plugin, dependency('dl')],
  gnu_symbol_visibility: 'inlineshidden',
  install: true,
  install_dir: get_option('libdir') / 'trestle-plugins',
  kwargs: exports_entry,
)
