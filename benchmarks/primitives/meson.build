# Built only when asked for: ninja -C build benchmarks/primitives/primitives
if get_option('enable-cuda')
  cublas = cpp.find_library('cublas', dirs: [cuda_root / 'lib64', cuda_root / 'lib'], required: false, disabler: true)
  executable('primitives', with_nvcc.process('main.cpp'), dependencies: [trestle, cuda, cublas], link_language: 'cpp', build_by_default: false)
else
  executable('primitives', 'main.cpp', dependencies: trestle, build_by_default: false)
endif
