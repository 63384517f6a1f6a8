sources += files(
  'choice.cpp',
  'generator.cpp',
  'grpo.cpp',
  'language_model.cpp',
  'row_mixing.cpp',
  'streams.cpp',
)
