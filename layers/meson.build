sources += files('kinds.cpp', 'property.cpp')
