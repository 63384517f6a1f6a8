sources += files(
  'call.cpp',
  'context.cpp',
  'engine.cpp',
  'library.cpp',
  'loop.cpp',
  'plan.cpp',
  'planner/arena.cpp',
  'planner/copies.cpp',
  'planner/fuse.cpp',
  'planner/loops.cpp',
  'planner/lower.cpp',
  'planner/rewrites.cpp',
  'planner/schedule.cpp',
  'runtime.cpp',
  'variable.cpp',
)
private_dependencies += dependency('dl')
