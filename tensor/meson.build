sources += files('array.cpp', 'evaluate.cpp')
