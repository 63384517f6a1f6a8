# The package is complete in the build folder too, and in the library folder's node_modules once installed.
package_folder = get_option('libdir') / 'node_modules/trestle-nn'
foreach name : ['index.js', 'index.d.ts']
  fs.copyfile(name, install: true, install_dir: package_folder)
endforeach
platform = run_command(node, '-p', 'process.platform + " " + process.arch', check: true).stdout().split()
configure_file(input: 'package.json.in', output: 'package.json',
  configuration: {'VERSION': meson.project_version(), 'OS': platform[0], 'CPU': platform[1]},
  install_dir: package_folder,
)

shared_module('trestle', 'addon.cpp',
  name_prefix: '',
  name_suffix: 'node',
  cpp_args: [node_arguments, '-DNAPI_VERSION=8', '-DNAPI_CPP_EXCEPTIONS', '-DNODE_ADDON_API_DISABLE_DEPRECATED'],
  dependencies: trestle,
  link_with: operations,
  # Its threads, and what the library keeps for them, may outlive the worker that loaded it.
  link_args: ['-Wl,-z,nodelete', exports_entry['link_args']],
  link_depends: exports_entry['link_depends'],
  install: true,
  install_dir: package_folder,
  install_rpath: '$ORIGIN/lib:$ORIGIN/lib/trestle:$ORIGIN/../..:$ORIGIN/../../trestle',
  kwargs: glue,
)
