command_sources = files(
  'check_engine.cpp',
  'eval.cpp',
  'generate.cpp',
  'inspect.cpp',
  'keys.cpp',
  'main.cpp',
  'models.cpp',
  'output.cpp',
  'predict.cpp',
  'progress.cpp',
  'tokenize.cpp',
  'train.cpp',
)
