"""G - K as a kernel whose terms do not cancel."""

from ...kernels.base import Atom, Kernel, Product, Sum, Term
from ...kernels.domains import Reals
from ...kernels.polynomials import Monomial, Polynomial
from ...kernels.spectrum import Mode
from ...records import Array
from .components import collect_components, get_polynomial_degree, select_components
from .matrix_pairs import MatrixPair, are_differences_semidefinite
from .problem import PairedTerm, RefinementProblem
from .regions import Region


def compute_kernel_difference(K: Kernel, G: Kernel, dimension: int) -> Kernel:
    """Return G - K as the sum of the terms that differ."""
    problem = RefinementProblem(K, G, Region.from_domain(Reals(dimension)))
    has_matrices = any(matrix.ndim for _, matrix in (*K.summands, *G.summands))
    terms = []
    for atom, pair in _expand_cancelling_polynomials(problem.changed_terms, dimension):
        matrix = _compute_clipped_difference(pair)
        terms.append(Term(atom, matrix if has_matrices else matrix[0, 0]))
    return Sum(tuple(terms))


def _expand_cancelling_polynomials(terms: list[PairedTerm], dimension: int) -> list[PairedTerm]:
    """Expand the polynomial `terms` into monomials if one is negative, so that common monomials cancel exactly."""
    polynomial_terms = [(atom, pair) for atom, pair in terms if _is_uncentered_polynomial(atom, dimension)]
    if are_differences_semidefinite(pair for _, pair in polynomial_terms):
        return terms
    components = collect_components(polynomial_terms, dimension)
    if not components:
        return terms
    other_terms = [(atom, pair) for atom, pair in terms if not _is_uncentered_polynomial(atom, dimension)]
    modes = select_components(components, Mode)
    return other_terms + [(_build_mode_atom(mode), pair) for mode, _, pair in modes if not pair.is_unchanged]


def _is_uncentered_polynomial(atom: Atom, dimension: int) -> bool:
    """Return whether `atom` is a polynomial kernel without a center and scale."""
    frames = (piece.frame for piece, _ in atom.spectrum(dimension) or () if isinstance(piece, Mode))
    return get_polynomial_degree(atom, dimension) is not None and not any(frames)


def _build_mode_atom(mode: Mode) -> Atom:
    """Return the atom x^a z^a (x·z)^power of a polynomial `mode`."""
    if not mode.power:
        return Monomial(mode.exponent)
    homogeneous_atom = Polynomial(mode.power, 0.0)
    if any(mode.exponent):
        return Product((homogeneous_atom, Monomial(mode.exponent)))
    return homogeneous_atom


def _compute_clipped_difference(pair: MatrixPair) -> Array:
    """Return the difference of `pair`. If it is semi-definite, its negligible eigenvalues are set to 0."""
    eigensystem = pair.difference_eigensystem
    if not eigensystem.is_semidefinite or (eigensystem.values > eigensystem.tolerance).all():
        return pair.difference
    root, _ = eigensystem.compute_root()
    return root @ root.conj().T
