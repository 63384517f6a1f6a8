executable('line_fit', 'LineFit/main.cpp', dependencies: trestle)
executable('mnist_loop', 'MNISTLoop/main.cpp', dependencies: trestle)
executable('spirals', 'Spirals/main.cpp', dependencies: trestle)
executable('text_lstm', 'TextLSTM/main.cpp', dependencies: trestle)
executable('plain_c', 'PlainC/main.c', dependencies: trestle_api)

shared_module('minimal', 'MinimalEngine/minimal.c', dependencies: [trestle_plugin, libm])
shared_module('faster', 'MinimalEngine/faster.c', dependencies: [trestle_plugin, libm])
shared_module('snake', 'CustomLayer/snake.cpp', dependencies: trestle_module)
