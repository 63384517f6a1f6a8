sources += files(
  'csv.cpp', 'description.cpp', 'description_json.cpp', 'elements.cpp', 'file.cpp', 'idx.cpp', 'image.cpp',
  'ini.cpp', 'ini_repeat.cpp',
  'ini_syntax.cpp', 'nntrainer_bin.cpp', 'npy.cpp', 'safetensors.cpp',
  'gguf.cpp',
  'event_file.cpp', 'trace_file.cpp',
  'mapped_zip.cpp', 'pickle.cpp', 'torch_file.cpp',
  'text_file.cpp', 'tokenizer_json.cpp', 'utf8.cpp',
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
  dependency('libdeflate', include_type: 'system'),
  dependency('libutf8proc', include_type: 'system'),
  dependency('zlib', include_type: 'system'),
]
