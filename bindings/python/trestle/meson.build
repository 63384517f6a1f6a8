# The package is complete in the build folder too: put build/bindings/python on PYTHONPATH.
package_files = ['__init__.py', '__main__.py', '_core.pyi', '_eager.py', '_model.py', '_types.py', 'py.typed']
foreach name : package_files
  fs.copyfile(name)
endforeach
if is_wheel
  python.install_sources(package_files, subdir: 'trestle')
endif

# With nanobind's own code in a wheel of its own, one build serves every Python from 3.10 on.
nanobind = run_command(python, '-m', 'nanobind', '--include_dir', check: true).stdout().strip()
shared_module('_core', files('../arrays.cpp', '../module.cpp'),
  name_prefix: '',
  name_suffix: 'abi3.so',
  cpp_args: [
    '-isystem', nanobind,
    '-DPy_LIMITED_API=0x030A0000', '-DNB_DOMAIN=trestle', '-DNB_BACKEND_MODULE=nanobind_backend',
  ],
  dependencies: [trestle, python.dependency().as_system()],
  link_with: operations,
  install: is_wheel,
  install_dir: python.get_install_dir(subdir: 'trestle'),
  install_rpath: '$ORIGIN/../.trestle_nn.mesonpy.libs/trestle',
  kwargs: glue + exports_entry,
)
