# The module that register.cpp loads. Meson's dependency('cuda') misses many Linux layouts.
cuda_root = get_option('cuda-root')
if cuda_root == ''
  nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: false)
  if not nvcc.found()
    error('enable-cuda=true needs the CUDA Toolkit, and nvcc was not found. Install it, or name its folder with -Dcuda-root.')
  endif
  cuda_root = fs.parent(fs.parent(run_command('readlink', '-f', nvcc.full_path(), check: true).stdout().strip()))
endif

wheel_headers = run_command('sh', '-c', 'ls -d "$0"/lib/python*/*-packages/include', private_prefix, check: false)
cuda_arguments = []
foreach folder : [cuda_root / 'include'] + wheel_headers.stdout().strip().split('\n')
  if folder not in ['', '/usr/include']
    cuda_arguments += '-isystem' + folder
  endif
endforeach

cuda_libraries = []
cuda_missing = []
foreach part : [
  ['the CUDA runtime', 'cudart', 'cuda_runtime_api.h'],
  ['cuBLASLt', 'cublasLt', 'cublasLt.h'],
  ['NVRTC', 'nvrtc', 'nvrtc.h'],
  ['cuDNN 9', 'cudnn', 'cudnn_graph.h'],
]
  library = cpp.find_library(part[1], dirs: [cuda_root / 'lib64', cuda_root / 'lib'], required: false)
  if not library.found()
    library = cpp.find_library(part[1], required: false)
  endif
  if not library.found() or not cpp.has_header(part[2], args: cuda_arguments)
    cuda_missing += '@0@ (lib@1@.so and @2@)'.format(part[0], part[1], part[2])
  endif
  cuda_libraries += library
endforeach
if not cpp.has_header('cudnn_frontend.h', args: cuda_arguments)
  cuda_missing += 'the cuDNN frontend (cudnn_frontend.h; scripts/setup installs it)'
endif
if cuda_missing.length() > 0
  error('enable-cuda=true, with the toolkit in @0@, lacks: @1@'.format(cuda_root, ', '.join(cuda_missing)))
endif
if cpp.get_define('CUDART_VERSION', prefix: '#include <cuda_runtime_api.h>', args: cuda_arguments).to_int() < 12080
  error('enable-cuda=true needs CUDA 12.8 or later, and the toolkit in @0@ is older'.format(cuda_root))
endif
cuda = declare_dependency(compile_args: cuda_arguments, dependencies: cuda_libraries)
nccl = cpp.find_library('nccl', dirs: [cuda_root / 'lib64', cuda_root / 'lib'], has_headers: 'nccl.h', header_args: cuda_arguments, required: false)
if not nccl.found()
  nccl = cpp.find_library('nccl', has_headers: 'nccl.h', header_args: cuda_arguments, required: get_option('mpi').enabled())
endif

# It only runs while a plan is made, and optimising it takes minutes.
cudnn_frontend = static_library('trestle_cudnn', 'cudnn.cpp',
  dependencies: [headers, cuda],
  cpp_args: '-DCUDNN_FRONTEND_SKIP_JSON_LIB',
  override_options: ['optimization=0'],
  gnu_symbol_visibility: 'hidden',
)
cuda_sources = files(
  'attention.cpp', 'background.cpp', 'collectives.cpp', 'compiler.cpp', 'context.cpp', 'convolutions.cpp', 'cublas.cpp', 'device.cpp', 'generated.cpp', 'products.cpp',
  'recurrence.cpp', 'replay.cpp', 'nonzero.cpp', 'rows.cpp', 'rules.cpp', 'sort.cpp', 'stream.cpp', 'stretch.cpp', 'patch_loop.cpp', 'tiled_convolution.cpp', 'tiled_product.cpp', 'tuning.cpp', 'unfolded.cpp', 'matrix_attention.cpp', 'winograd.cpp',
)

# For files that use the primitives on the GPU. A card that is not listed compiles the PTX as it loads it.
nvcc_arguments = ['-gencode=arch=compute_75,code=compute_75']
foreach architecture : get_option('cuda-architectures')
  nvcc_arguments += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach
with_nvcc = generator(find_program('ccache', 'env'),
  output: '@BASENAME@.o',
  depfile: '@BASENAME@.d',
  arguments: [
    cuda_root / 'bin/nvcc', '-std=c++20', '-O2', '--extended-lambda', '--expt-relaxed-constexpr', '-DFMT_USE_CONSTEXPR=1', '-Xcompiler=-fPIC', nvcc_arguments,
    '-I' + meson.project_source_root(), '-I' + fmt.get_variable('includedir', default_value: '/usr/include'),
    '@EXTRA_ARGS@', '-MD', '-MF', '@DEPFILE@', '-x', 'cu', '-c', '@INPUT@', '-o', '@OUTPUT@',
  ],
)
cuda_sources = [cuda_sources, files('bundle.cpp', 'cached_attention.cpp', 'paged_attention.cpp', 'parts.cpp', 'quantized.cpp', 'thin_product.cpp'), with_nvcc.process('cumsum.cu')]

# CUB is compiled into that last file, and its notice heads each of its headers. CUDA 13 moved them.
foreach header : [cuda_root / 'include/cccl/cub/device/device_scan.cuh', cuda_root / 'include/cub/device/device_scan.cuh']
  if fs.exists(header)
    notice = configure_file(output: 'CUB-LICENSE.txt', command: ['sed', '/^$/Q', header], capture: true)
    install_data(notice, install_dir: get_option('libdir') / 'trestle', install_tag: 'runtime')
    break
  endif
endforeach

cuda_options = configuration_data({'TRESTLE_CUDA_FAST_MATH': get_option('cuda-fast-math').to_string()})
cuda_options.set_quoted('TRESTLE_CUDA_PTX_FOLDER', get_option('cuda-write-ptx') ? meson.project_build_root() / 'cuda-ptx' : '')
configure_file(output: 'options.h', configuration: cuda_options)
