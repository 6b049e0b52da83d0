modules += ['lasso/newton', 'lasso/dense', 'lasso/descent', 'lasso/spread', 'lasso/symmetric']
modules += ['lasso/norms', 'lasso/semismooth']

foreach name, flags : variants
  py.extension_module(
    'single_precision_' + name, 'single_precision.pyx',
    c_args: flags,
    cython_args: ['--module-name', 'rkspaces._core.lasso.single_precision_' + name],
    dependencies: libm,
    install: true,
    limited_api: '3.14',
    subdir: 'rkspaces/_core/lasso',
  )
endforeach
sources += ['_core/lasso/single_precision.pyx']
