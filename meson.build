project(
  'rkspaces', 'c', 'cython',
  meson_version: '>=1.13',
  # Free-threaded Python 3.14 has no limited API, so only release wheels enable it.
  default_options: ['buildtype=release', 'python.allow_limited_api=false'],
)

py = import('python').find_installation(pure: false)
cc = meson.get_compiler('c')

checks = get_option('boundscheck') ? 'True' : 'False'
add_project_arguments(
  '-3', '-X', 'boundscheck=' + checks, '-X', 'initializedcheck=' + checks, '-X', 'wraparound=False',
  '-X', 'cdivision=True', '-X', 'cpow=True', '-I', meson.project_source_root() / 'src',
  language: 'cython',
)
# These two let the compiler vectorize selections and square roots. -ffast-math would break the exponential.
add_project_arguments(cc.get_supported_arguments('-fno-trapping-math', '-fno-math-errno'), language: 'c')
libm = cc.find_library('m', required: false)

sources = []
subdir('src/rkspaces/_core')

install_subdir(
  'src/rkspaces',
  install_dir: py.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_files: sources,
)
