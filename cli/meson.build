command_sources = files('check_engine.cpp', 'commands.cpp', 'keys.cpp', 'main.cpp', 'output.cpp')
