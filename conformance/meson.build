sources += files('case.cpp', 'layer_cases.cpp', 'loop_cases.cpp', 'product_cases.cpp')
