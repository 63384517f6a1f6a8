sources += files(
  'adapters.cpp',
  'convert.cpp',
  'decoder.cpp',
  'decoder_weights.cpp',
  'folder.cpp',
  'gguf.cpp',
  'gguf_settings.cpp',
  'gguf_tokenizer.cpp',
  'http.cpp',
  'hub.cpp',
  'hugging_face.cpp',
  'hugging_face_json.cpp',
  'quantize.cpp',
  'json_fields.cpp',
  'marian.cpp',
  'marian_folder.cpp',
  'marian_json.cpp',
  'twin.cpp',
)

# Only the headers: the library is loaded at the first download, so that no other run pays for it.
private_dependencies += dependency('libcurl', include_type: 'system').partial_dependency(compile_args: true)
