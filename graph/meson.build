sources += files('dims.cpp', 'dtype.cpp', 'error.cpp')
