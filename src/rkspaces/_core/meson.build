# The Gram loops are built once for each instruction set; `gram` imports the widest that the processor runs.
variants = {'baseline': []}
dispatch = []
if host_machine.cpu_family() == 'x86_64' and cc.get_argument_syntax() == 'gcc'
  variants += {
    'avx2': ['-mavx2', '-mfma'],
    'avx512': ['-mavx512f', '-mavx512dq', '-mfma', '-mprefer-vector-width=512'],
  }
  dispatch = ['-DX86_VARIANTS']
endif

# GCC would unroll the short loops over the lanes before it vectorizes, and then vectorize the loop around them.
lane_loop_flags = cc.get_id() == 'gcc' ? ['-fdisable-tree-cunrolli'] : []

foreach name, flags : variants
  py.extension_module(
    'loops_' + name, 'loops.pyx',
    c_args: flags + lane_loop_flags,
    cython_args: ['--module-name', 'rkspaces._core.loops_' + name],
    dependencies: libm,
    install: true,
    limited_api: '3.14',
    subdir: 'rkspaces/_core',
  )
endforeach

# Each folder adds its modules, by their paths below this one and without the ending.
modules = ['gram']
subdir('factor')
subdir('lasso')
subdir('multipole')
subdir('ridge')
subdir('series')
subdir('vecchia')

foreach path : modules
  parts = path.split('/')
  py.extension_module(
    parts[-1], path + '.pyx',
    c_args: path == 'gram' ? dispatch : [],
    dependencies: libm,
    install: true,
    limited_api: '3.14',
    subdir: parts.length() > 1 ? 'rkspaces/_core' / parts[0] : 'rkspaces/_core',
  )
  sources += '_core' / path + '.pyx'
endforeach
sources += ['_core/meson.build', '_core/factor/meson.build', '_core/lasso/meson.build', '_core/series/meson.build']
sources += ['_core/loops.pyx', '_core/multipole/meson.build', '_core/vecchia/meson.build']
