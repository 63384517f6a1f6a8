# Headers, pkg-config files and the CMake package. All paths are relative, so the installed tree can be moved.
include_root = get_option('includedir') / 'trestle'
foreach header : public_headers
  install_headers('..' / header, install_dir: include_root / fs.parent(header))
endforeach
install_headers('../contexts/codegen/trestle_codegen.h', install_dir: include_root / 'engine/plugin')

up = []
foreach part : get_option('libdir').split('/')
  up += '..'
endforeach
description = configuration_data({
  'VERSION': meson.project_version(),
  'LIBDIR': get_option('libdir'),
  'LIBDIR_TO_PREFIX': '/'.join(up),
  'INCLUDEDIR': include_root,
})

# With ${libdir} for the library's folder, which both pkg-config and CMake expand. pkgconf escapes the spaces in such
# a word only if its neighbours are -l or -L flags.
if is_static
  # Layers and engines register themselves, so no object may be dropped; and modules need the symbols.
  link = ['-Wl,--export-dynamic,--whole-archive,${libdir}/libtrestle.a,--no-whole-archive', '-ldeflate', '-lhwy', '-lhwy_contrib', '-liniparser', '-ljpeg', '-lpcre2-8', '-lsentencepiece', '-lutf8proc', '-lz']
  if onednn.found()
    link += onednn_files.length() > 0 ? ['-L${libdir}/trestle', '-l:libdnnl.so.3', '-Wl,-rpath,${libdir}/trestle'] : ['-ldnnl']
  endif
  # What a C compiler leaves out when it links.
  link += ['-lstdc++', '-fopenmp', '-lm'] + (has_libmvec ? ['-lmvec'] : [])
  description.set('PLUGIN_LINK', '')
else
  link = ['-L${libdir}', '-Wl,-rpath,${libdir}', '-ltrestle']
  # An engine plugin uses none of the library, and so does not come to depend on it.
  description.set('PLUGIN_LINK', '-Wl,--push-state,--as-needed,${libdir}/libtrestle.so,--pop-state')
endif
description.set('LINK', ' '.join(link))

foreach name, folder : {
  'trestle.pc': 'pkgconfig',
  'trestle-api.pc': 'pkgconfig',
  'trestle-plugin.pc': 'pkgconfig',
  'TrestleConfig.cmake': 'cmake/Trestle',
  'TrestleConfigVersion.cmake': 'cmake/Trestle',
}
  configure_file(input: name + '.in', output: name, configuration: description, install_dir: get_option('libdir') / folder)
endforeach

# From the command's own definitions, so it must run here.
if meson.can_run_host_binaries() and not is_wheel
  foreach name, how : {
    'trestle.1': [['man'], get_option('mandir') / 'man1'],
    'trestle': [['completion', 'bash'], get_option('datadir') / 'bash-completion/completions'],
    '_trestle': [['completion', 'zsh'], get_option('datadir') / 'zsh/site-functions'],
    'trestle.fish': [['completion', 'fish'], get_option('datadir') / 'fish/vendor_completions.d'],
  }
    custom_target('manual-' + name, output: name, command: [command, how[0]], capture: true, install: true, install_dir: how[1])
  endforeach
endif

install_data(onednn_files, install_dir: get_option('libdir') / 'trestle', install_tag: 'runtime')
if is_wheel
  # The text is an output of its own: meson-python 0.22 fails on a folder that mixes text with libraries.
  custom_target('bundle', output: ['trestle', 'licences.txt'],
    command: [find_program('bundle'), '@OUTPUT@', private_prefix, libtrestle, command, plugins],
    install: true,
    install_dir: [get_option('libdir'), get_option('libdir') / 'trestle'],
    install_tag: 'runtime',
  )
endif
