command_sources = files('commands.cpp', 'keys.cpp', 'main.cpp', 'output.cpp')
