executable('face_embedding', 'FaceEmbedding/main.cpp', dependencies: trestle)
executable('line_fit', 'LineFit/main.cpp', dependencies: trestle)
executable('mnist_loop', 'MNISTLoop/main.cpp', dependencies: trestle)
executable('nanochat', 'NanoChat/main.cpp', dependencies: trestle)
executable('spirals', 'Spirals/main.cpp', dependencies: trestle)
executable('text_lstm', 'TextLSTM/main.cpp', dependencies: trestle)
executable('translator', 'Translator/main.cpp', dependencies: trestle)
executable('plain_c', 'PlainC/main.c', dependencies: trestle_api)
if get_option('enable-cuda')
  executable('primitives_tour', with_nvcc.process('Primitives/main.cpp'), dependencies: [trestle, cuda], link_language: 'cpp')
else
  executable('primitives_tour', 'Primitives/main.cpp', dependencies: trestle)
endif

shared_module('minimal', 'MinimalEngine/minimal.c', dependencies: [trestle_plugin, libm])
shared_module('faster', 'MinimalEngine/faster.c', dependencies: [trestle_plugin, libm])
shared_module('snake', 'CustomLayer/snake.cpp', dependencies: trestle_module)
