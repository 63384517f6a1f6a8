shared_only = 'the bindings need default_library=shared'

python_option = get_option('python').disable_auto_if(meson.is_subproject()).require(not is_static, error_message: shared_only)
python = import('python').find_installation(modules: 'nanobind', pure: false, required: python_option)
with_python = python.found() and python.dependency(required: python_option).found()

node_option = get_option('node').disable_auto_if(meson.is_subproject()).require(not is_static, error_message: shared_only)
node = find_program('node', required: node_option)
with_node = node.found()
if with_node
  node_prefix = fs.parent(fs.parent(run_command(node, '-p', 'process.execPath', check: true).stdout().strip()))
  node_arguments = []
  foreach folder : [node_prefix / 'include/node', private_prefix / 'usr/share/nodejs/node-addon-api', '/usr/share/nodejs/node-addon-api']
    node_arguments += ['-isystem', folder]
  endforeach
  foreach header : ['node_api.h', 'napi.h']
    with_node = with_node and cpp.has_header(header, args: node_arguments, required: node_option)
  endforeach
endif

# The time goes into what this code calls.
glue = {'gnu_symbol_visibility': 'inlineshidden', 'override_options': ['optimization=1']}
if with_python or with_node
  operations = static_library('trestle-bindings',
    files('common/models.cpp', 'common/operation.cpp', 'common/tensors.cpp', 'common/value.cpp'),
    dependencies: headers,
    kwargs: glue,
  )
endif
if with_python
  subdir('python/trestle')
endif
if with_node
  subdir('node')
endif
