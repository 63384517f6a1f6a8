highway = dependency('libhwy', version: '>=1.0.3', include_type: 'system')
vqsort = dependency('libhwy-contrib', include_type: 'system')
openmp = dependency('openmp')
# Vectors for all of libm that loops use, from glibc 2.35 on x86-64. Elsewhere those calls are scalar.
has_libmvec = cpp.has_function('_ZGVdN4v_tan', args: '-lmvec')
libmvec = has_libmvec ? declare_dependency(compile_args: '-DTRESTLE_LIBMVEC', link_args: '-lmvec') : []

# The system's oneDNN if it is recent enough, else the wheel's, which is then installed too.
onednn_files = []
onednn = dependency('', required: false)
wants_onednn = get_option('onednn').require(host_machine.cpu_family() == 'x86_64',
  error_message: 'the cpu engine uses oneDNN only on x86-64',
).allowed()
if wants_onednn and cpp.has_header('oneapi/dnnl/dnnl_version.h') and cpp.get_define(
    'DNNL_VERSION_MAJOR', prefix: '#include <oneapi/dnnl/dnnl_version.h>').to_int() >= 3
  onednn = cpp.find_library('dnnl')
elif wants_onednn and fs.exists(private_prefix / 'include/oneapi/dnnl/dnnl.hpp')
  # A wheel would keep a found library's folder in its search path, and that folder is a temporary one.
  library = is_wheel ? declare_dependency(link_args: private_prefix / 'lib/libdnnl.so.3') : cpp.find_library('dnnl', dirs: private_prefix / 'lib')
  onednn = declare_dependency(compile_args: ['-isystem', private_prefix / 'include'], dependencies: library)
  # Debian's own Python says dist-packages.
  licence = run_command('sh', '-c', 'ls "$0"/lib/python*/*-packages/onednn_cpu*/LICENSE.txt', private_prefix, check: true)
  onednn_files = [private_prefix / 'lib/libdnnl.so.3', licence.stdout().strip()]
elif get_option('onednn').enabled()
  error('oneDNN 3 or later was not found. Run scripts/setup, which installs it into .venv.')
endif

if host_machine.cpu_family() == 'aarch64'
  # Every such processor has NEON, so nothing is chosen at run time. Highway 1.0.3 would otherwise compile for AES too,
  # which a Raspberry Pi 4 lacks. The kernels keep vectors in arrays, which SVE does not allow.
  target_args = ['-DHWY_COMPILE_ONLY_STATIC', '-DTOOLCHAIN_MISS_SYS_AUXV_H',
                 '-DHWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)']
  # Both as on x86-64. GCC's early scheduling would push a product's sums out of the registers.
  target_args += cpp.get_supported_arguments('-ffp-contract=fast', '-fno-schedule-insns')
else
  target_args = ['-DHWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))']
endif

# A library of its own, for its flags. They let the compiler vectorise loops with comparisons and square roots;
# none changes a result. The last allows prefetching for writes, which a processor without it ignores.
cpu_context = static_library('trestle-cpu',
  files(
    'attention.cpp', 'bands.cpp', 'cpu.cpp', 'cumsum.cpp', 'double_matmul.cpp', 'gelu.cpp', 'index.cpp', 'keys.cpp', 'pool.cpp', 'sort.cpp', 'team.cpp', 'widen.cpp',
    'loop/kernel.cpp', 'loop/primitives.cpp', 'loop/program.cpp', 'loop/tiling.cpp',
    'loop/relay.cpp',
    'attention_steps.cpp', 'cached_attention.cpp', 'rotate.cpp',
    'product/convolution.cpp', 'product/depthwise.cpp', 'product/matmul.cpp', 'product/microkernel.cpp',
    'product/product.cpp', 'product/product_loop.cpp', 'product/transforms.cpp', 'product/winograd.cpp',
    'integer/codes.cpp', 'integer/convolution.cpp', 'integer/microkernel.cpp',
    'stored/kernels.cpp', 'stored/panel.cpp',
    onednn.found() ? 'onednn.cpp' : 'without_onednn.cpp',
  ),
  include_directories: root,
  dependencies: [fmt, highway, libmvec, onednn, openmp],
  cpp_args: [
    target_args,
    cpp.get_supported_arguments('-fno-math-errno', '-fno-trapping-math', '-fwrapv', '-ftree-vectorize',
                                '-fno-semantic-interposition', '-mprfchw'),
  ],
  pic: true,
)
private_dependencies += [highway, vqsort, libmvec, onednn, openmp]
