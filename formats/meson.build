sources += files('description.cpp')
