sources += files(
  'arrays.cpp',
  'cifar.cpp',
  'classes.cpp',
  'csv.cpp',
  'csv_columns.cpp',
  'dataset.cpp',
  'dir.cpp',
  'file.cpp',
  'fit.cpp',
  'generator.cpp',
  'idx.cpp',
  'images.cpp',
  'loader.cpp',
  'merges.cpp',
  'npy.cpp',
  'pattern.cpp',
  'piece_tokenizer.cpp',
  'profile.cpp',
  'random.cpp',
  'samples.cpp',
  'sentence_pairs.cpp',
  'text.cpp',
  'token_rows.cpp',
  'tokenizer.cpp',
  'tokenizer_trainer.cpp',
  'view.cpp',
)

# 10.40 brought \p{White_Space}.
private_dependencies += dependency('libpcre2-8', version: '>=10.40', include_type: 'system')
# Its pkg-config file would bring the trainer's library too.
private_dependencies += cpp.find_library('sentencepiece', has_headers: 'sentencepiece_processor.h')
