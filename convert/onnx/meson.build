if not cpp.has_header('protozero/pbf_reader.hpp')
  error('protozero was not found. Run scripts/setup, which installs it.')
endif

# A library of its own, for its flags: it runs once for each plan, and compiles sooner so.
onnx_library = static_library('trestle-onnx',
  files(
    'document.cpp', 'export.cpp', 'importer.cpp', 'layer.cpp', 'load.cpp', 'parse.cpp', 'patterns.cpp', 'ports.cpp',
    'serialize.cpp', 'weights.cpp', 'writer.cpp', 'writer_codes.cpp', 'writer_maps.cpp',
    'ops/arithmetic.cpp', 'ops/attention.cpp', 'ops/control.cpp', 'ops/convolution.cpp', 'ops/grid.cpp',
    'ops/index.cpp', 'ops/norm.cpp', 'ops/ops.cpp', 'ops/pool.cpp', 'ops/product.cpp', 'ops/quantization.cpp', 'ops/recurrent.cpp',
    'ops/reduction.cpp', 'ops/resize.cpp', 'ops/shape.cpp',
  ),
  include_directories: root,
  dependencies: fmt,
  override_options: ['optimization=1'],
  pic: true,
)
