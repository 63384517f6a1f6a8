sources += files('c/handles.cpp', 'c/model.cpp', 'c/parts.cpp', 'c/tensors.cpp', 'factories.cpp')
