sources += files('attention_cases.cpp', 'case.cpp', 'engine_check.cpp', 'layer_cases.cpp', 'loop_cases.cpp', 'product_cases.cpp', 'recurrence_cases.cpp', 'scan_cases.cpp', 'sort_cases.cpp')
