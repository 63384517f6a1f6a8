sources += files('common/epilogue.cpp', 'common/gemm.cpp', 'reference/reference.cpp')
subdir('cpu')
