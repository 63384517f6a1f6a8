sources += files(
  'cache.cpp', 'dialect.cpp', 'indexing.cpp', 'loops.cpp', 'nest.cpp', 'pooling.cpp', 'products.cpp', 'rms_norm.cpp',
  'serial_tiling.cpp', 'service.cpp', 'sums.cpp', 'text.cpp', 'tiling.cpp', 'values.cpp', 'writer.cpp',
)
