# All that is built for Windows: the core with the reference engine, and a program that uses it.
libtrestle = static_library('trestle', sources, include_directories: root, dependencies: [fmt, threads])
executable('example', 'example.cpp',
  include_directories: root,
  dependencies: [fmt, threads],
  link_whole: libtrestle,
  link_args: cpp.get_supported_link_arguments('-static'),
)
