"""Proofs and refutations of the assumptions (A1) to (A4) of Definition 2.3, from the declared properties of atoms."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..data.conversion import copy_readonly
from ..kernels.base import Atom, Kernel, Sum, Term
from ..kernels.domains import Domain, Points
from ..kernels.matrices import convert_matrix
from ..kernels.spectrum import Comb, Density
from ..linalg.lu import BalancedLU
from ..records import Array, Verdict
from . import dominance, markov
from .domains import compute_sampling_box, get_bounding_box
from .far_field import find_periodic_pair, has_unbounded_term
from .kappa import are_terms_semidefinite, bound_kappa
from .lebesgue import remove_matrix_factor
from .witnesses import (
    MAX_POOL_SIZE,
    enumerate_node_subsets,
    find_lebesgue_witness,
    generate_pools,
    has_dominant_inverse,
)

MAX_GRAM_ORDER = 2000
"""The order of the largest Gram matrix of a finite domain that is factorized."""

MAX_SOLVE_ERROR = 1e-6
"""A Gram matrix counts as proved invertible if the estimated relative error of a solve is below this value."""

MIN_VIOLATION = 1e-9
"""A closed-form criterion refutes (A4) only if it is violated by this amount, far above its rounding error."""

MIN_SCALE = 1e-300
"""Prevents division by zero when a zero row or column is equilibrated."""


class ClosedForm(NamedTuple):
    """A kernel family for which (A1) and (A3) are proved, and (A4) too if it `is_contractive`.

    If it `has_local_weights`, the moduli of its interpolation weights are at most those of piecewise linear
    interpolation with constant extrapolation. If it `is_refuted`, (A4) is proved to fail.
    """

    description: str
    is_contractive: bool = True
    has_local_weights: bool = False
    is_refuted: bool = False


def _find_closed_form(kernel: Kernel, domain: Domain) -> ClosedForm | None:
    """Return the closed form of a scalar `kernel`, if any. A proof for an interval applies to its finite subsets."""
    if domain.dimension > 1:
        return None
    if markov.get_exponential_rate(kernel) is not None:
        return ClosedForm("the exponential kernel in one input", has_local_weights=True)
    if markov.is_step_kernel(kernel):
        return ClosedForm("the step kernel")
    endpoints = [float(corner[0]) for corner in get_bounding_box(domain)]
    low, high = endpoints
    if dominance.is_exponential_mixture(kernel):
        return ClosedForm("a positive mixture of exponential kernels in one input")
    slacks = {
        "an exponential kernel times a cosine": dominance.compute_damped_cosine_slack(kernel, high - low),
        "an exponential kernel plus a Brownian bridge": dominance.compute_bridge_sum_slack(kernel, low, high),
    }
    for description, slack in slacks.items():
        if slack is not None:
            is_refuted = slack < -MIN_VIOLATION and not isinstance(domain, Points)
            return ClosedForm(description, slack >= -markov.CLOSED_FORM_TOL, is_refuted=is_refuted)
    if low == high or (form := markov.compute_brownian_form(kernel, low, high)) is None:
        return None
    normalized = markov.NormalizedBrownian(form, high - low)
    if not normalized.has_invertible_grams():
        return None
    description = "Brownian motion plus a bilinear form"
    if vanishing_indices := normalized.find_vanishing_endpoints():
        if isinstance(domain, Points):
            return None
        excluded_points = " and ".join(f"{endpoints[index]:g}" for index in vanishing_indices)
        description += f" (excluding {excluded_points}, where every function vanishes)"
    return ClosedForm(description, normalized.is_contractive(), normalized.has_local_weights())


def _split_diagonal_kernel(kernel: Kernel) -> list[Kernel]:
    """Return the scalar kernel of each output if `kernel` is scalar or diagonal, and otherwise an empty list."""
    if kernel.is_scalar:
        return [kernel]
    if not all(term.atom.scalar for term in kernel.terms):
        return []
    output_count = math.isqrt(max(matrix.size for _, matrix in kernel.summands))
    matrices = [term.expand_matrix(output_count, 1) for term in kernel.terms]
    if any((matrix != np.diag(matrix.diagonal())).any() for matrix in matrices):
        return []
    scalar_kernels: list[Kernel] = []
    for output in range(output_count):
        terms = [
            Term(term.atom, convert_matrix(matrix[output, output])) for term, matrix in zip(kernel.terms, matrices)
        ]
        scalar_kernels.append(Sum(tuple(terms)))
    return scalar_kernels


def _has_determining_spectrum(atom: Atom, domain: Domain) -> bool:
    """Return whether summable coefficients on `domain` vanish if their Fourier transform does on the atom's spectrum.

    An expansion that vanishes at its own centers has RKHS norm 0, so the transform of its coefficients vanishes on the
    support of the spectral measure. The transform is continuous, so full support suffices. On a bounded domain it is
    entire, so any density suffices; and a lattice of frequencies suffices if the domain is shorter than one period.
    A derivative multiplies the transform by the frequency, which is injective almost everywhere, except for the curl
    in one input.
    """
    if not atom.stationary:
        return False
    dimension = domain.dimension
    lifting = atom.get_lifting()
    if lifting is not None:
        is_injective = lifting.kind in ("jet", "gradient") or (lifting.kind == "curl" and dimension > 1)
        if not is_injective:
            return False
        spectrum = lifting.base.spectrum(dimension) or ()
        return any(isinstance(piece, Density) and min(piece.inner) == math.inf for piece, _ in spectrum)
    low, high = get_bounding_box(domain)
    for piece, _ in atom.spectrum(dimension) or ():
        if isinstance(piece, Density) and (min(piece.inner) == math.inf or np.isfinite(low).all()):
            return True
        if isinstance(piece, Comb) and ((high - low) * piece.step < 2 * np.pi * (1 - markov.CLOSED_FORM_TOL)).all():
            return True
    return False


def _is_output_span_full(kernel: Kernel, dimension: int, terms: list[Term]) -> bool:
    """Return whether all terms of `kernel` are positive semi-definite and the matrices of `terms` sum to full rank."""
    if not terms or not are_terms_semidefinite(kernel.terms, dimension):
        return False
    size = kernel.get_block_size(dimension)
    matrices = [np.kron(term.expand_matrix(size, dimension), np.eye(term.atom.width(dimension))) for term in terms]
    return BalancedLU(np.sum(matrices, axis=0)).is_invertible


def _have_common_null_vector(matrices: list[Array]) -> bool:
    """Return whether the equilibrated stack of `matrices` has deficient column rank."""
    stack = np.vstack(matrices)
    stack = stack / np.maximum(abs(stack).max(axis=1, keepdims=True), MIN_SCALE)
    stack = stack / np.maximum(abs(stack).max(axis=0), MIN_SCALE)
    return bool(np.linalg.matrix_rank(stack) < stack.shape[1])


class AdmissibilityChecker:
    """The four assumptions for one kernel on one domain. An invertible matrix factor changes none (Theorem 5.5)."""

    def __init__(self, kernel: Kernel, p: float, domain: Domain) -> None:
        self.original_kernel = kernel
        self.kernel = remove_matrix_factor(kernel)
        self.p = p
        self.domain = domain
        self.dimension = domain.dimension
        self.block_size = self.kernel.get_block_size(self.dimension)
        self.closed_forms = [_find_closed_form(scalar, domain) for scalar in _split_diagonal_kernel(self.kernel)]

    @cached_property
    def closed_form_reason(self) -> str | None:
        """The reason for a positive verdict, if the scalar kernel of each output has a closed form."""
        if not self.closed_forms or None in self.closed_forms:
            return None
        descriptions = dict.fromkeys(form.description for form in self.closed_forms if form)
        return "by the closed form for " + " and for ".join(descriptions)

    def _select_points(self, count: int) -> Array:
        """Return up to `count` distinct points of the domain."""
        if isinstance(self.domain, Points):
            return self.domain.X[:count]
        low, high = compute_sampling_box(self.domain, np.zeros((1, self.dimension)))
        return np.linspace(low, high, count + 2)[1:-1]

    @cached_property
    def dependence_verdict(self) -> Verdict | None:
        """A refutation of (A1) and (A3) by sections that are linearly dependent on the whole domain, if any."""
        features = self.kernel.features(self._select_points(1))
        if features is not None:
            max_rank = features.values.shape[1]
            points = self._select_points(max_rank // self.block_size + 1)
            if len(points) * self.block_size > max_rank:
                reason = f"the kernel has rank at most {max_rank}, so its Gram matrix at `witness` is singular"
                return Verdict(False, reason, copy_readonly(points))
        periodic_pair = find_periodic_pair(self.kernel, self.domain)
        if periodic_pair is not None:
            return Verdict(
                False, "the points in `witness` differ by a period of the kernel", copy_readonly(periodic_pair)
            )
        if all(atom.scalar for atom, _ in self.kernel.terms):
            matrices = [term.expand_matrix(self.block_size, self.dimension) for term in self.kernel.summands]
            if _have_common_null_vector(matrices):
                reason = "the matrices of the kernel's terms have a common null vector"
                return Verdict(False, reason, copy_readonly(self._select_points(1)))
        return None

    @cached_property
    def is_domain_gram_invertible(self) -> bool:
        """Whether the domain is finite, and its Gram matrix is small enough to factorize and well-conditioned."""
        if not isinstance(self.domain, Points) or len(self.domain.X) * self.block_size > MAX_GRAM_ORDER:
            return False
        return BalancedLU(self.kernel.compute_gram(self.domain.X)).relative_error < MAX_SOLVE_ERROR

    def _find_degenerate_point(self) -> Array | None:
        """Return a (1, d) point x at which K(x, x) has a zero row, if the sample contains one."""
        points = self.domain.X if isinstance(self.domain, Points) else next(generate_pools(self.domain, MAX_POOL_SIZE))
        magnitudes = abs(self.kernel.compute_diagonal(points)).reshape(len(points), self.block_size, -1)
        degenerate_mask = magnitudes.sum(axis=2).min(axis=1) == 0
        return points[degenerate_mask][:1] if degenerate_mask.any() else None

    def check_invertibility(self) -> Verdict:
        """Decide (A1): the Gram matrix of any distinct points is invertible."""
        if self.closed_form_reason:
            return Verdict(True, self.closed_form_reason)
        definite_terms = [
            term
            for term in self.kernel.terms
            if term.atom.strictly_definite(self.dimension) or _has_determining_spectrum(term.atom, self.domain)
        ]
        if _is_output_span_full(self.kernel, self.dimension, definite_terms):
            return Verdict(True, "the kernel is strictly positive definite")
        if self.dependence_verdict is not None:
            return self.dependence_verdict
        degenerate_point = self._find_degenerate_point()
        if degenerate_point is not None:
            return Verdict(False, "K(x, x) has a zero row at the point in `witness`", copy_readonly(degenerate_point))
        if are_terms_semidefinite(self.kernel.terms, self.dimension) and self.is_domain_gram_invertible:
            return Verdict(True, "the Gram matrix of the whole domain is positive definite")
        groups = enumerate_node_subsets(self.kernel, self.domain)
        if groups and all(subsets.is_complete for subsets in groups):
            return Verdict(True, "the Gram matrix of every subset of the domain is invertible")
        return Verdict(
            None, "the kernel's declared properties do not determine whether its Gram matrices are invertible"
        )

    def check_boundedness(self) -> Verdict:
        """Decide (A2): the kernel is bounded."""
        if isinstance(self.domain, Points):
            return Verdict(True, "the domain is finite")
        output_count = self.original_kernel.get_block_size(self.dimension)
        bounds = bound_kappa(self.original_kernel, self.p, self.domain, output_count)
        if bounds.upper < math.inf:
            return Verdict(True, f"kappa is at most {bounds.upper:.6g}")
        if has_unbounded_term(self.kernel, self.domain) and are_terms_semidefinite(self.kernel.terms, self.dimension):
            return Verdict(False, "K(x, x) has polynomial growth")
        return Verdict(None, f"kappa is at least {bounds.lower:.6g}, and the kernel declares no upper bound")

    def check_independence(self) -> Verdict:
        """Decide (A3): an expansion with summable coefficients is the zero function only if they are all zero."""
        if self.closed_form_reason:
            return Verdict(True, self.closed_form_reason)
        if self.dependence_verdict is not None:
            return self.dependence_verdict
        if isinstance(self.domain, Points):
            if self.is_domain_gram_invertible or self.check_invertibility().holds:
                return Verdict(True, "the domain is finite and its Gram matrix is invertible")
        else:
            determining_terms = [
                term for term in self.kernel.terms if _has_determining_spectrum(term.atom, self.domain)
            ]
            if _is_output_span_full(self.kernel, self.dimension, determining_terms):
                reason = "the coefficients are determined by their Fourier transform on the kernel's spectral support"
                return Verdict(True, reason)
        return Verdict(None, "the kernel's declared properties do not determine whether its sections are independent")

    def check_lebesgue_bound(self) -> Verdict:
        """Decide (A4): the Lebesgue function of any nodes is at most 1."""
        is_contractive = all(form is not None and form.is_contractive for form in self.closed_forms)
        # For a diagonal kernel and p > 1, the weights of all outputs need one majorant whose sum is at most 1.
        has_majorant = all(form is not None and form.has_local_weights for form in self.closed_forms)
        is_separable = len(self.closed_forms) == 1 or self.p == 1 or has_majorant
        if self.closed_form_reason and is_contractive and is_separable:
            return Verdict(True, self.closed_form_reason)
        witness = find_lebesgue_witness(self.kernel, self.p, self.domain)
        if witness is not None:
            reason = f"the Lebesgue function of the nodes `witness[:-1]` is {witness.value:.7g} at `witness[-1]`"
            return Verdict(False, reason, copy_readonly(witness.points))
        for form in self.closed_forms:
            if form is not None and form.is_refuted:
                return Verdict(False, f"by the closed form for {form.description}, it fails for dense sets of nodes")
        groups = enumerate_node_subsets(self.kernel, self.domain)
        if groups and all(subsets.is_contractive(self.p) for subsets in groups):
            return Verdict(True, "the Lebesgue function of every subset of the domain is at most 1")
        if isinstance(self.domain, Points) and has_dominant_inverse(self.kernel, self.p, self.domain.X):
            return Verdict(True, "the inverse of the Gram matrix of the whole domain is strictly diagonally dominant")
        return Verdict(None, "no closed form applies, and a search over small sets and grids found no counterexample")


def check_admissibility(kernel: Kernel, p: float, domain: Domain) -> Verdict:
    """Return the verdict on all four assumptions, with the single verdicts in `parts` under "A1" to "A4"."""
    checker = AdmissibilityChecker(kernel, p, domain)
    parts = {
        "A1": checker.check_invertibility(),
        "A2": checker.check_boundedness(),
        "A3": checker.check_independence(),
        "A4": checker.check_lebesgue_bound(),
    }
    for holds, status in ((False, "fails"), (None, "is undecided")):
        for name, part in parts.items():
            if part.holds is holds:
                return Verdict(holds, f"({name}) {status}: {part.reason}", part.witness, parts)
    return Verdict(True, f"(A1) to (A4) hold, {parts['A4'].reason}", None, parts)
