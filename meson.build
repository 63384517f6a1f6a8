project('trestle', 'c', 'cpp',
  version: '0.1.0',
  meson_version: '>=1.0',
  default_options: ['c_std=c11', 'cpp_std=c++20', 'buildtype=release', 'warning_level=2', 'optimization=2', 'b_ndebug=if-release'],
)

cpp = meson.get_compiler('cpp')
fs = import('fs')
is_static = get_option('default_library') == 'static'
# Omitted designated initialisers are how the project says "the default".
add_project_arguments(cpp.get_supported_arguments('-Wno-missing-field-initializers'), language: 'cpp')
if host_machine.cpu_family() != 'x86_64'
  # As on x86-64, a * b + c rounds twice outside the kernels: so a seed or a quantised file is the same everywhere.
  add_project_arguments(cpp.get_supported_arguments('-ffp-contract=off', '-Wno-psabi'), language: 'cpp')
endif

root = include_directories('.')
# scripts/setup keeps the pinned wheels here: libraries that distributions lack or have too old.
private_prefix = meson.project_source_root() / '.venv'
is_wheel = get_option('wheel')
# Without tests, applications or benchmarks.
is_alone = is_wheel or meson.is_subproject()
if is_wheel
  # pip has put the same wheels into an environment of its own.
  private_prefix = run_command(import('python').find_installation(), '-c',
    'import nanobind, pathlib; print(pathlib.Path(nanobind.__file__).parents[4])', check: true).stdout().strip()
  add_project_link_arguments('-Wl,-rpath-link,' + private_prefix / 'lib', language: 'cpp')
endif

fmt = dependency('fmt', include_type: 'system')
threads = dependency('threads')
# All that an engine plugin needs: the C headers, and the C++ helper.
trestle_plugin = declare_dependency(include_directories: ['engine/plugin', 'contexts/codegen'])
# In C, a kernel cannot leave out a parameter's name, and a rule leaves out most members.
cc = meson.get_compiler('c')
add_project_arguments(cc.get_supported_arguments('-Wno-unused-parameter', '-Wno-missing-field-initializers'), language: 'c')
libm = cc.find_library('m', required: false)

# Each folder adds its sources and the libraries that only it needs.
sources = []
private_dependencies = []
subdir('graph')
subdir('engine')
subdir('contexts')
subdir('tensor')
if host_machine.system() == 'windows'
  subdir('cross/windows')
  subdir_done()
endif
subdir('formats')
subdir('layers')
subdir('data')
subdir('model')
subdir('convert')
subdir('language')
subdir('api')
subdir('conformance')

subdir('packaging/exports')
libtrestle = build_target('trestle', sources,
  target_type: is_static ? 'static_library' : 'shared_library',
  link_whole: [cpu_context, hdf5_reader, onnx_library],
  include_directories: root,
  dependencies: [fmt, threads, private_dependencies],
  cpp_args: cpp.get_supported_arguments('-fno-semantic-interposition'),
  install: true,
  install_rpath: '$ORIGIN/trestle',
  kwargs: is_static ? {} : exports_api + {'soversion': series},
)
# `trestle` is for programs and `trestle_module` for libraries that they load, which must share their registries.
headers = declare_dependency(include_directories: root, dependencies: [fmt, threads])
if is_static
  trestle = declare_dependency(link_whole: libtrestle, link_args: cpp.get_supported_link_arguments('-rdynamic'), dependencies: [headers, private_dependencies])
  trestle_module = headers
else
  trestle = declare_dependency(link_with: libtrestle, dependencies: headers)
  trestle_module = trestle
endif
# The same under nntrainer's names: <model.h> and <nntrainer.h>.
trestle_api = declare_dependency(include_directories: 'api', dependencies: trestle)
meson.override_dependency('trestle', trestle)
meson.override_dependency('trestle-api', trestle_api)
meson.override_dependency('trestle-plugin', declare_dependency(dependencies: [trestle_plugin, trestle_module]))

# With a static library, a module takes its symbols from the program.
module_options = is_static ? ['b_lundef=false'] : []
cuda_module = []
if get_option('enable-cuda')
  subdir('contexts/cuda')
  # Defined here, so that it lies beside libtrestle.so.
  cuda_module = shared_library('trestle_cuda', cuda_sources,
    dependencies: [trestle_module, cuda],
    link_with: cudnn_frontend,
    override_options: module_options,
    install: true,
    install_rpath: '$ORIGIN:$ORIGIN/trestle:@0@/lib64:@0@/lib'.format(cuda_root),
    kwargs: exports_api,
  )
endif

# Modules too, which only a process that a launcher has started loads. A wheel would misplace a shared_module.
mpi = dependency('mpi', language: 'c', required: get_option('mpi'), include_type: 'system')
rank_modules = []
if mpi.found()
  rank_modules += shared_library('trestle_mpi', 'engine/mpi/transport.cpp',
    dependencies: [trestle_module, mpi],
    cpp_args: ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX'],
    override_options: module_options,
    install: true,
    install_rpath: '$ORIGIN:$ORIGIN/trestle',
    kwargs: exports_entry,
  )
endif
if mpi.found() and get_option('enable-cuda') and nccl.found()
  rank_modules += shared_library('trestle_nccl', 'contexts/cuda/nccl.cpp',
    dependencies: [trestle_module, cuda, nccl],
    link_with: cuda_module,
    override_options: ['optimization=1'] + module_options,
    install: true,
    install_rpath: '$ORIGIN:$ORIGIN/trestle:@0@/lib64:@0@/lib'.format(cuda_root),
    kwargs: exports_entry,
  )
endif

# The engines that ship as plugins. Each adds its module to this list.
plugins = []
subdir('contexts/opencl')
with_ptx = get_option('ptx').require(
  host_machine.system() == 'linux' and host_machine.cpu_family() in ['x86_64', 'aarch64'],
  error_message: 'the ptx engine is for Linux on x86-64 or AArch64',
).allowed()
if with_ptx
  subdir('contexts/ptx')
endif

# The library looks for them in this folder beside itself.
plugin_folder = custom_target(output: 'trestle-plugins',
  command: ['sh', '-c', 'rm -rf "$0" && mkdir "$0" && for module; do ln -sr "$module" "$0"; done', '@OUTPUT@', plugins],
  build_by_default: true,
)

# Defined here and not in cli/, so that the program is build/trestle.
subdir('cli')
command = executable('trestle', command_sources,
  dependencies: [
    trestle,
    dependency('CLI11', include_type: 'system'),
    dependency('cpp-httplib', include_type: 'system'),
    dependency('nlohmann_json', include_type: 'system'),
  ],
  override_options: ['optimization=1'],
  install: true,
  # A wheel cannot know the way from its scripts to its libraries.
  kwargs: is_wheel ? {'install_dir': get_option('libdir') / 'trestle', 'install_rpath': '$ORIGIN'} : {
    'install_rpath': '$ORIGIN/../@0@:$ORIGIN/../@0@/trestle'.format(get_option('libdir')),
  },
)
alias_target('command', command, cuda_module, rank_modules)
meson.override_find_program('trestle', command)
subdir('packaging')
subdir('bindings')
if is_alone
  subdir_done()
endif

if get_option('enable-applications')
  subdir('Applications')
endif
# It times plans, which are exported only in a build with tests.
if with_ptx and get_option('enable-tests')
  executable('ptx_kernels', 'benchmarks/ptx_kernels.cpp', dependencies: trestle, override_options: ['optimization=0'])
endif
subdir('benchmarks/primitives')
foreach name : ['layer_steps', 'tensor_ops']
  executable(name, 'benchmarks' / name + '.cpp', dependencies: trestle, override_options: ['optimization=1'])
endforeach
if get_option('enable-tests')
  subdir('test')
endif
