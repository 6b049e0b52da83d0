# Sums may be reordered here, which lets the compiler vectorise them.
foreach name, flags : variants
  py.extension_module(
    'passes_' + name, 'passes.pyx',
    c_args: flags + cc.get_supported_arguments('-fassociative-math', '-fno-signed-zeros'),
    cython_args: ['--module-name', 'rkspaces._core.ridge.passes_' + name],
    install: true,
    limited_api: '3.14',
    subdir: 'rkspaces/_core/ridge',
  )
endforeach
sources += ['_core/ridge/meson.build', '_core/ridge/passes.pyx']
