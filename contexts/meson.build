sources += files('reference/reference.cpp')
