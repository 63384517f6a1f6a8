sources += files('array.cpp')
