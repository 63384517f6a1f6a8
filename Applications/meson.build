executable('spirals', 'Spirals/main.cpp', dependencies: trestle)

shared_module('minimal', 'MinimalEngine/minimal.c', dependencies: [trestle_plugin, libm])
shared_module('faster', 'MinimalEngine/faster.c', dependencies: [trestle_plugin, libm])
shared_module('snake', 'CustomLayer/snake.cpp', dependencies: trestle_module)
