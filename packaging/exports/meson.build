# What is public, and the arguments of a target that keep all else inside it.
exports = [find_program('python3'), files('exports.py')]
public_headers = run_command(exports, 'headers', check: true).stdout().split()
fs.read('public-headers.txt')  # So that a change to it configures again.

# Compatible releases share the major version, and before 1.0 the minor one too.
version = meson.project_version().split('.')
series = version[0] == '0' ? '0.' + version[1] : version[0]

exports_api = {'link_args': [], 'link_depends': []}
exports_entry = exports_api
if host_machine.system() == 'linux'
  api_script = custom_target(output: 'api.map', depfile: 'api.d', capture: true,
    command: [exports, 'version-script', series, (get_option('enable-tests') and not is_alone).to_string(), '@DEPFILE@'],
  )
  exports_api = {'link_args': '-Wl,--version-script=' + api_script.full_path(), 'link_depends': api_script}
  exports_entry = {
    'link_args': '-Wl,--version-script=' + meson.current_source_dir() / 'entry-points.map',
    'link_depends': files('entry-points.map'),
  }
endif
