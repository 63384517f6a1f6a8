# The Python tests give it ONNX's own cases.
executable('onnx_runner', 'onnx_runner.cpp', dependencies: trestle, override_options: ['optimization=0'])
