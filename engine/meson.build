sources += files(
  'call.cpp',
  'context.cpp',
  'engine.cpp',
  'executable.cpp',
  'host_collective.cpp',
  'library.cpp',
  'loop.cpp',
  'plan.cpp',
  'planner/arena.cpp',
  'planner/bundles.cpp',
  'planner/chains.cpp',
  'planner/collectives.cpp',
  'planner/copies.cpp',
  'planner/fold.cpp',
  'planner/fuse.cpp',
  'planner/integers.cpp',
  'planner/keep.cpp',
  'planner/legalize.cpp',
  'planner/linked.cpp',
  'planner/loops.cpp',
  'planner/lower.cpp',
  'planner/product_loops.cpp',
  'planner/recompute.cpp',
  'planner/rewrites.cpp',
  'planner/rows.cpp',
  'planner/schedule.cpp',
  'planner/shrink.cpp',
  'planner/stretches.cpp',
  'planner/updates.cpp',
  'plugin/call_view.cpp',
  'plugin/loader.cpp',
  'plugin/plugin_context.cpp',
  'pool.cpp',
  'queue.cpp',
  'ranks.cpp',
  'runtime.cpp',
  'steps.cpp',
  'stored.cpp',
  'variable.cpp',
)
if host_machine.system() == 'windows'
  sources += files('system/windows.cpp')
else
  sources += files('system/posix.cpp')
  private_dependencies += dependency('dl')
endif

layout = configuration_data({'TRESTLE_IS_STATIC': is_static.to_string()})
layout.set_quoted('TRESTLE_PREFIX', get_option('prefix'))
layout.set_quoted('TRESTLE_LIBDIR', get_option('libdir'))
configure_file(output: 'layout.h', configuration: layout)
