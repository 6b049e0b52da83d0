"""The rule for a finite-dimensional K inside a G with Markov terms, whose norms on an interval have closed forms.

Let V be the span of the basis functions. The functions of V in the space of a Markov term, with their norm, form a
space whose kernel has finite rank. Substituting that kernel for the term changes no norm on V.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import beta

from ...kernels.base import Atom
from ...kernels.spectrum import Mode
from ...kernels.structure import Brownian, StateSpace
from ...linalg.decompositions import compute_svd
from ...records import Array, Verdict
from .basis import ExponentialMonomial, Frame
from .components import collect_components, is_sum_of_modes, select_components
from .coordinates import CoordinateTables, ExpandedTerm, expand_features, expand_modes, tabulate_coordinates
from .expansions import BasisExpander
from .matrix_pairs import MatrixPair, ScaledEigensystem
from .problem import RefinementProblem
from .ranks import Range, bound_rank, is_isometric_embedding

EXTRA_NODE_COUNT = 30
"""With this number of Gauss-Legendre nodes beyond the degree and the bandwidth, the quadrature error is negligible."""

MAX_NODE_COUNT = 1000
"""Functions that need more quadrature nodes are not compared."""

MAX_CONDITION = 1e8
"""Basis functions with a larger condition number in the norm of a term are not compared."""


class KernelRoot(NamedTuple):
    """The coordinates R of a kernel R R*, and the factor by which their rounding errors have been amplified."""

    columns: Array
    error_growth: float


class _IntervalBasis:
    """The scaled exponential monomials of `coordinates` on an `interval`, with a quadrature rule for their products."""

    def __init__(self, coordinates: CoordinateTables, interval: tuple[float, float], node_count: int) -> None:
        self.coordinates = coordinates
        self.endpoints = np.array(interval)
        self.width = interval[1] - interval[0]
        nodes, weights = np.polynomial.legendre.leggauss(node_count)
        self.nodes = self.endpoints.mean() + nodes * self.width / 2
        self.weight_roots = np.sqrt(weights * self.width / 2)[:, None]
        self.size = len(coordinates.functions)

    def evaluate_derivatives(self, x: Array, order: int) -> Array:
        """Return the (n, size) derivatives of this `order` at the (n,) points `x`."""
        columns = []
        for function in self.coordinates.functions:
            assert isinstance(function, ExponentialMonomial)
            columns.append(function.evaluate_derivative(x[:, None], self.coordinates.frame, [order])[0])
        return np.column_stack(columns) * self.coordinates.scales

    def compute_orthonormalization(self) -> KernelRoot:
        """Return the matrix that maps coordinates to those of a basis that is orthonormal in L², and its condition."""
        values = self.weight_roots * self.evaluate_derivatives(self.nodes, 0)
        column_norms = np.linalg.norm(values, axis=0)
        _, singular_values, adjoint_vectors = compute_svd(values / column_norms, full_matrices=False)
        transform = singular_values[:, None] * adjoint_vectors * column_norms
        return KernelRoot(transform, singular_values[0] / singular_values[-1])

    def compute_matern_root(self, form: StateSpace) -> KernelRoot | None:
        """Restrict a Matern kernel. In units of its rate, its functions solve (D + 1)^(order + 1) f = white noise."""
        state_size = form.order + 1
        normalization = beta(0.5, form.order + 0.5)
        state_covariance = np.zeros((state_size, state_size))
        for i, j in np.ndindex(state_covariance.shape):
            if (i + j) % 2 == 0:
                moment = beta((i + j + 1) / 2, state_size - (i + j + 1) / 2) / normalization
                state_covariance[i, j] = (-1) ** ((i - j) // 2) * moment
        initial_state = [self.evaluate_derivatives(self.endpoints[:1], k)[0] / form.rate**k for k in range(state_size)]
        whitened_state = np.linalg.solve(np.linalg.cholesky(state_covariance), initial_state)
        innovations = sum(
            math.comb(state_size, k) * self.evaluate_derivatives(self.nodes, k) / form.rate**k
            for k in range(state_size + 1)
        )
        noise_precision = form.rate * normalization / (2 * np.pi)
        return _invert_norm(np.vstack([whitened_state, np.sqrt(noise_precision) * self.weight_roots * innovations]))

    def compute_brownian_root(self, form: Brownian) -> KernelRoot | None:
        """Restrict a Brownian bridge plus a kernel of affine functions. The basis starts with those functions."""
        endpoint_values = self.evaluate_derivatives(self.endpoints, 0)
        affine_interpolant = np.eye(self.size, 2) @ np.linalg.inv(endpoint_values[:, :2])
        endpoint_monomials = np.array([[1, 0], [1, self.width]])
        endpoint_gram = endpoint_monomials @ form.linear @ endpoint_monomials.T + np.diag([0, form.rate * self.width])
        endpoint_root, error_growth = ScaledEigensystem(
            endpoint_gram, np.full(2, abs(endpoint_gram).max())
        ).compute_root()
        affine_root = KernelRoot(affine_interpolant @ endpoint_root, error_growth)
        if self.size == len(self.endpoints):
            return affine_root
        bridge_basis = (np.eye(self.size) - affine_interpolant @ endpoint_values)[:, 2:]
        slopes = self.evaluate_derivatives(self.nodes, 1) @ bridge_basis
        bridge_root = _invert_norm(self.weight_roots * slopes / np.sqrt(form.rate))
        if bridge_root is None:
            return None
        columns = np.hstack([affine_root.columns, bridge_basis @ bridge_root.columns])
        return KernelRoot(columns, max(affine_root.error_growth, bridge_root.error_growth))


def _invert_norm(operator: Array) -> KernelRoot | None:
    """Return the kernel of the coordinates c under the norm ||`operator` c||, unless it is ill-conditioned."""
    column_norms = np.linalg.norm(operator, axis=0)
    if not (np.isfinite(column_norms).all() and column_norms.all()):
        return None
    _, values, adjoint_vectors = compute_svd(operator / column_norms, full_matrices=False)
    if values[0] > MAX_CONDITION * values[-1]:
        return None
    return KernelRoot(adjoint_vectors.conj().T / values / column_norms[:, None], values[0] / values[-1])


def _get_markov_form(atom: Atom, interval: tuple[float, float]) -> StateSpace | Brownian | None:
    """Return the form of `atom` if it is an unmodulated Matern kernel or has a Brownian part."""
    state_space = atom.state_space()
    if state_space is not None and state_space.rate and state_space.waves == ((0.0, 1.0),):
        return state_space
    brownian = atom.brownian(*interval)
    return brownian if brownian is not None and brownian.rate > 0 else None


def _tabulate_finite_terms(problem: RefinementProblem, interval: tuple[float, float]) -> CoordinateTables | None:
    """Tabulate the finite-rank terms in a basis that starts with 1 and x, if they are exponential polynomials."""
    low, high = interval
    frame = Frame(np.array([(low + high) / 2]), np.array([(high - low) / 2]))
    expander = BasisExpander(frame, problem.region.box)
    components = collect_components([(atom, pair) for atom, pair in problem.terms if is_sum_of_modes(atom, 1)], 1)
    expanded_modes = None if components is None else expand_modes(select_components(components, Mode), expander)
    if expanded_modes is None:
        return None
    zero = np.zeros((problem.output_count, problem.output_count))
    affine_functions = [expander.unit, expander.expand_coordinate(0, frame.center[0], frame.scale[0])]
    terms = [ExpandedTerm(affine_functions, (1, 1, 2), MatrixPair.from_matrices(zero, zero)), *expanded_modes]
    for atom, pair in problem.terms:
        if atom.feature_function is not None:
            term = expand_features(problem, (atom, pair), expander)
            if term is None:
                return None
            terms.append(term)
    coordinates = tabulate_coordinates(terms, frame, problem.output_count)
    if coordinates is None or not all(isinstance(f, ExponentialMonomial) for f in coordinates.functions):
        return None
    return coordinates


def _count_quadrature_nodes(coordinates: CoordinateTables) -> float:
    """Return the number of nodes that integrates all products of the basis functions to rounding error."""
    half_width = coordinates.frame.scale[0]
    counts = [
        function.exponent[0] + 2 * abs(function.rate[0]) * half_width
        for function in coordinates.functions
        if isinstance(function, ExponentialMonomial)
    ]
    return max(counts) + EXTRA_NODE_COUNT


def decide_by_markov_norms(problem: RefinementProblem) -> Verdict | None:
    """Decide `problem` on an interval if K is spanned by exponential polynomials, or return None."""
    interval = problem.region.interval
    if interval is None:
        return None
    other_terms = [
        (atom, pair) for atom, pair in problem.terms if not is_sum_of_modes(atom, 1) and atom.feature_function is None
    ]
    if any(pair.old.any() or not atom.definite(1) for atom, pair in other_terms):
        return None
    markov_terms = [(form, pair) for atom, pair in other_terms if (form := _get_markov_form(atom, interval))]
    coordinates = _tabulate_finite_terms(problem, interval) if markov_terms else None
    if coordinates is None or (node_count := _count_quadrature_nodes(coordinates)) > MAX_NODE_COUNT:
        return None

    basis = _IntervalBasis(coordinates, interval, math.ceil(node_count))
    old_roots = [table.compute_root("old") for table in coordinates.tables]
    finite_roots = [table.compute_root("new") for table in coordinates.tables]
    new_roots = [root.columns[0] for root in finite_roots]
    error_growth = _measure_cancellation([*old_roots, *finite_roots])
    for form, pair in markov_terms:
        with np.errstate(all="ignore"):
            root = (
                basis.compute_matern_root(form) if isinstance(form, StateSpace) else basis.compute_brownian_root(form)
            )
        if root is None:
            return None
        output_root, output_error_growth = pair.new_eigensystem.compute_root()
        new_roots.append(np.kron(output_root, root.columns))
        error_growth = max(error_growth, root.error_growth * output_error_growth)

    # If infinite-dimensional terms share output directions, the substitution only bounds the norms from above.
    output_ranges = [pair.compute_range("new") for _, pair in markov_terms]
    has_independent_ranges = bound_rank(output_ranges).low == sum(bound_rank([span]).high for span in output_ranges)
    is_exact = has_independent_ranges and len(markov_terms) == len(other_terms)
    transform, condition = basis.compute_orthonormalization()

    def convert_columns(roots: list[Array]) -> Array:
        """Return the joined `roots` in orthonormal coordinates, as (outputs, basis functions, columns)."""
        columns = np.hstack(roots)
        return transform @ columns.reshape(problem.output_count, basis.size, columns.shape[1])

    old_root = convert_columns([root.columns[0] for root in old_roots])
    return _compare_roots(old_root, convert_columns(new_roots), error_growth + condition, is_exact=is_exact)


def _measure_cancellation(roots: list[Range]) -> float:
    """Return the largest ratio between the magnitude and the value of a column of the `roots`."""
    values = np.concatenate([abs(root.columns[0]).max(axis=0) for root in roots])
    magnitudes = np.concatenate([root.magnitudes.max(axis=0) for root in roots])
    return float((magnitudes[values > 0] / values[values > 0]).max(initial=1))


def _compare_roots(old_root: Array, new_root: Array, error_growth: float, *, is_exact: bool) -> Verdict | None:
    """Compare two kernels in coordinates. The norm of `new_root` is that of G if it `is_exact`, or an upper bound."""
    output_scales = abs(np.concatenate([old_root, new_root], axis=2)).max(axis=(1, 2), keepdims=True, initial=0)
    divisors = np.where(output_scales > 0, output_scales, 1)
    row_count = len(old_root) * old_root.shape[1]
    if not (old_root.size and new_root.size and error_growth < MAX_CONDITION):
        return None
    old_root = (old_root / divisors).reshape(row_count, -1)
    new_root = (new_root / divisors).reshape(row_count, -1)
    old_rank, new_rank = (
        bound_rank([Range(root[None], error_growth * np.broadcast_to(abs(root).max(axis=0), root.shape))])
        for root in (old_root, new_root)
    )
    holds = is_isometric_embedding(old_root, new_root, old_rank, new_rank, error_growth)
    if is_exact and holds:
        return Verdict(True, "by the closed form of the norm of G, each function of K has the same norm under G")
    if is_exact and holds is False:
        return Verdict(False, "by the closed form of its norm, G lacks a function of K or gives it a different norm")
    difference = new_root @ new_root.conj().T - old_root @ old_root.conj().T
    if holds is False and ScaledEigensystem(difference, np.ones(len(difference))).is_semidefinite:
        return Verdict(False, "by the closed forms of the norms of its terms, G gives a function of K a smaller norm")
    return None
