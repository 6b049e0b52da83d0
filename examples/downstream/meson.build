project('streamfit', 'c', 'cython')

py = import('python').find_installation(pure: false)
py.extension_module('streamfit', 'streamfit.pyx', install: true)
