sources += files(
  'adapters.cpp',
  'convert.cpp',
  'decoder.cpp',
  'decoder_weights.cpp',
  'digest.cpp',
  'folder.cpp',
  'gguf.cpp',
  'gguf_blocks.cpp',
  'gguf_settings.cpp',
  'gguf_tokenizer.cpp',
  'http.cpp',
  'hub.cpp',
  'hugging_face.cpp',
  'hugging_face_json.cpp',
  'json_fields.cpp',
  'keras.cpp',
  'keras_config.cpp',
  'keras_layers.cpp',
  'marian.cpp',
  'marian_folder.cpp',
  'marian_json.cpp',
  'renames.cpp',
  'twin.cpp',
  'weight_forms.cpp',
  'weights.cpp',
)

# Only the headers: the libraries are loaded at the first download, so that no other run pays for them.
foreach name : ['libcurl', 'libcrypto']
  private_dependencies += dependency(name, include_type: 'system').partial_dependency(compile_args: true)
endforeach

subdir('onnx')
