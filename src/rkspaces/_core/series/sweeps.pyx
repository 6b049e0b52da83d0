"""Sweeps along one sorted input: kernel products, and the Kalman recursions that factorize a Gram matrix."""

include "vectors.pxi"
include "transition.pxi"
include "products.pxi"
include "kalman.pxi"
include "single.pxi"
