"""Approximations of a system by many small dense ones: the block Vecchia likelihood, and local kriging."""
