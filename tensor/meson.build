sources += files('array.cpp', 'assign.cpp', 'autograd.cpp', 'compile.cpp', 'create.cpp', 'eager.cpp',
                 'evaluate.cpp', 'function.cpp', 'held.cpp', 'indexing.cpp', 'positions.cpp', 'print.cpp',
                 'random.cpp', 'tape.cpp', 'trace.cpp', 'views.cpp', )
