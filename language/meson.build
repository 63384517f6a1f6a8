sources += files(
  'chat_template.cpp',
  'choice.cpp',
  'generator.cpp',
  'grpo.cpp',
  'language_model.cpp',
  'openai.cpp',
  'page_table.cpp',
  'paged_cache.cpp',
  'plans.cpp',
  'row_mixing.cpp',
  'service.cpp',
  'streams.cpp',
)
