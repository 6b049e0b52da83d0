"""Row norms and their proximal maps. The module has a Cython interface only; see norms.pxd."""
