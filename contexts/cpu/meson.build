highway = dependency('libhwy', version: '>=1.0.3', include_type: 'system')
openmp = dependency('openmp')

# A library of its own, for its flags. They let the compiler vectorise loops with comparisons and square roots;
# none changes a result.
cpu_context = static_library('trestle-cpu',
  files(
    'cpu.cpp', 'index.cpp', 'pool.cpp', 'team.cpp', 'widen.cpp',
    'loop/kernel.cpp', 'loop/primitives.cpp', 'loop/program.cpp', 'loop/tiling.cpp',
    'product/convolution.cpp', 'product/matmul.cpp', 'product/microkernel.cpp', 'product/product.cpp',
    'product/transforms.cpp', 'product/winograd.cpp',
  ),
  include_directories: root,
  dependencies: [fmt, highway, openmp],
  cpp_args: [
    '-DHWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))',
    cpp.get_supported_arguments('-fno-math-errno', '-fno-trapping-math', '-fwrapv', '-fvect-cost-model=dynamic',
                                '-fno-semantic-interposition'),
  ],
  pic: true,
)
private_dependencies += declare_dependency(link_whole: cpu_context, dependencies: [highway, openmp])
