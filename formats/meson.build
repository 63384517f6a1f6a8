sources += files(
  'csv.cpp', 'description.cpp', 'description_json.cpp', 'elements.cpp', 'file.cpp', 'idx.cpp', 'image.cpp',
  'jpeg.cpp',
  'ini.cpp', 'ini_repeat.cpp',
  'ini_syntax.cpp', 'nntrainer_bin.cpp', 'npy.cpp', 'safetensors.cpp',
  'gguf.cpp',
  'event_file.cpp', 'trace_file.cpp',
  'mapped_zip.cpp', 'pickle.cpp', 'torch_file.cpp',
  'json_limits.cpp', 'text_file.cpp', 'tokenizer_json.cpp', 'utf8.cpp',
)

# Debian 12's iniparser has no pkg-config file.
iniparser = dependency('iniparser', required: false, include_type: 'system')
if not iniparser.found()
  iniparser = cpp.find_library('iniparser')
endif
private_dependencies += [
  iniparser,
  dependency('nlohmann_json', include_type: 'system'),
  dependency('stb', include_type: 'system').partial_dependency(compile_args: true),
  dependency('libjpeg', include_type: 'system'),
  dependency('libdeflate', include_type: 'system'),
  dependency('libutf8proc', include_type: 'system'),
  dependency('zlib', include_type: 'system'),
]

# Only the headers: the library is loaded when a Keras file is opened, by a name that differs between systems.
hdf5 = dependency('hdf5', method: 'pkg-config', include_type: 'system')
hdf5_name = run_command('sh', '-c', '''
  file=$("$@" $(pkg-config --libs-only-L hdf5 | sed s/-L/-B/g) -print-file-name=libhdf5.so)
  objdump -p "$file" | sed -n 's/ *SONAME *//p' | grep .''',
  'sh', cpp.cmd_array(),
  env: not meson.is_cross_build() ? {} : {
    'PKG_CONFIG_LIBDIR': ':'.join(meson.get_external_property('pkg_config_libdir', [])),
    'PKG_CONFIG_SYSROOT_DIR': meson.get_external_property('sys_root', ''),
  },
  check: true,
).stdout().strip()
hdf5_reader = static_library('trestle_hdf5', 'hdf5_file.cpp',
  include_directories: root,
  dependencies: [fmt, hdf5.partial_dependency(compile_args: true, includes: true)],
  cpp_args: '-DTRESTLE_HDF5_LIBRARY="@0@"'.format(hdf5_name),
  pic: true,
)
