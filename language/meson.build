sources += files(
  'choice.cpp',
  'generator.cpp',
  'grpo.cpp',
  'language_model.cpp',
  'page_table.cpp',
  'row_mixing.cpp',
  'streams.cpp',
)
