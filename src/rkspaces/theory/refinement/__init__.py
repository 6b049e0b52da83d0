"""Decision procedures for the refinement of a kernel K by a kernel G, and constructions of refinements.

The numbered results are those of "Refinement of Operator-valued Reproducing Kernels"; see docs/refinement-paper.md.
"""
