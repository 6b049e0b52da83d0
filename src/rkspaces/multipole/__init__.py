"""A kernel-independent fast multipole product for radial kernels in two and three inputs.

Both point sets are sorted into one adaptive tree. On a pair of separated boxes the kernel is replaced by a truncated
Chebyshev series, whose length is chosen from the tolerance for each level and offset. Each level takes its moments from
the points themselves, so the error of one level never enters another, and has a proved bound.
"""
