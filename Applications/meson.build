executable('spirals', 'Spirals/main.cpp', dependencies: trestle)
