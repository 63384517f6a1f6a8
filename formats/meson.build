sources += files(
  'description.cpp', 'description_json.cpp', 'elements.cpp', 'file.cpp', 'idx.cpp', 'ini.cpp', 'ini_syntax.cpp',
  'nntrainer_bin.cpp', 'npy.cpp', 'safetensors.cpp',
  'event_file.cpp', 'trace_file.cpp',
)

# Debian 12's iniparser has no pkg-config file.
iniparser = dependency('iniparser', required: false, include_type: 'system')
if not iniparser.found()
  iniparser = cpp.find_library('iniparser')
endif
private_dependencies += [
  iniparser,
  dependency('nlohmann_json', include_type: 'system'),
  dependency('zlib', include_type: 'system'),
]
