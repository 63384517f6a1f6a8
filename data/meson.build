sources += files(
  'arrays.cpp', 'dataset.cpp', 'file.cpp', 'fit.cpp', 'generator.cpp', 'idx.cpp', 'loader.cpp',
  'npy.cpp', 'random.cpp', 'samples.cpp',
)
