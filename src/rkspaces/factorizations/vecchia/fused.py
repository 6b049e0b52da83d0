"""The compiled batch of blocks, for sums of radial kernels times real matrices, also behind maps of the inputs."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._core.gram import Profile
from ..._core.vecchia.blocks import BlockSolver, RadialTerm, multiply_blocks
from ...kernels.base import Atom, Kernel, Term
from ...kernels.mapped import Mapped
from ...kernels.parameters import reduce_gradient
from ...kernels.radial import Matern, Radial, Wendland
from ...linalg.cholesky import PIVOT_RTOL
from ...linalg.pair_products import multiply_by_difference_products
from ...records import Array, IllConditionedError
from ..differentiable import SINGULAR_COVARIANCE_MESSAGE
from ..gradient import KernelGradient, TermGradient
from .blocks import BlockBatch, BlockSolution, Queries


def _is_fusable_atom(atom: Atom) -> bool:
    """Test whether `atom` is a compiled radial kernel behind any maps, of which only the last may be learnable."""
    if not isinstance(atom, Mapped):
        return isinstance(atom, Matern | Wendland)
    if isinstance(atom.base, Mapped) and _has_map_parameter(atom):
        return False
    return _is_fusable_atom(atom.base)


def _has_map_parameter(atom: Mapped) -> bool:
    return len(atom.learnable) > len(atom.base.learnable)


def is_fusable(kernel: Kernel) -> bool:
    """Test whether every term is a compiled radial kernel, possibly of mapped inputs, times a real matrix."""
    summands = kernel.summands
    return bool(summands) and all(_is_fusable_atom(atom) and matrix.dtype.kind != "c" for atom, matrix in summands)


class _RadialView(NamedTuple):
    """The `radial` kernel inside an atom, and the `points` and `queries` at which it has the atom's values.

    `learnable_map` is the last map if it has a parameter, and `preimages` are the points before it.
    """

    radial: Radial
    points: Array
    queries: Array
    learnable_map: Mapped | None
    preimages: Array

    @classmethod
    def from_atom(cls, atom: Atom, points: Array, queries: Array) -> _RadialView:
        learnable_map = None
        preimages = points
        while isinstance(atom, Mapped):
            if _has_map_parameter(atom):
                learnable_map = atom
                preimages, _ = atom._translate_points(points, queries)
            points, queries = atom.map_point_sets(points, queries)
            atom = atom.base
        assert isinstance(atom, Radial)
        return cls(atom, points, queries, learnable_map, preimages)

    def scale_points(self, axes: Array) -> Array:
        """Return some `axes` of the points whose squared distances are the argument of the shape function."""
        length_scales = np.broadcast_to(self.radial.length_scale, self.points.shape[1])
        return self.points[:, axes] * (np.sqrt(self.radial.metric_scale) / length_scales[axes])

    def find_moved_axes(self, other: _RadialView) -> Array:
        """Return the axes in which the points or the length scales of `other` differ."""
        moved_mask = np.broadcast_to(self.radial.length_scale != other.radial.length_scale, self.points.shape[1])
        if other.points is not self.points:
            moved_mask = moved_mask | (other.points != self.points).any(axis=0)
        return np.flatnonzero(moved_mask)

    def get_profile(self, derivative: int = 0) -> Profile:
        return self.radial.profile(self.points.shape[1], derivative)

    def convert_gradients(self, moments: Array, point_sums: Array | None) -> dict[str, Array]:
        """Return the gradient by the atom's parameters, from the sums of `RadialTerm.request_gradient`."""
        length_scale = self.radial.length_scale
        factors = 2 * self.radial.metric_scale / length_scale**2  # a triangle is half of the symmetric matrix
        gradients = {"length_scale": reduce_gradient(length_scale, -moments * factors / length_scale)}
        if self.learnable_map is None or point_sums is None:
            return gradients
        return gradients | self.learnable_map.pull_back_images(self.preimages, point_sums * factors)


def _view_as_real(values: Array) -> Array:
    """Return contiguous `values` with the real and imaginary parts of complex columns as columns of their own."""
    values = np.ascontiguousarray(values)
    return values.view(float) if values.dtype.kind == "c" else values


def _apply_matrix(matrix: Array, product: Array) -> Array:
    """Return the amplitude or the (T, T) `matrix` times the (r, T, k) `product` of an atom."""
    return matrix @ product if matrix.ndim else matrix * product


class FusedBatch(BlockBatch):
    """A batch whose kernel `is_fusable`. Its loops release the GIL."""

    def _view_terms(self, queries: Array | None = None) -> tuple[list[_RadialView], list[RadialTerm]]:
        """Return the view and the compiled form of each summand."""
        X = self.system.X
        views = []
        terms = []
        for term in self.system.kernel.summands:
            view = _RadialView.from_atom(term.atom, X, X if queries is None else queries)
            matrix = np.ascontiguousarray(term.expand_matrix(self.system.output_count, X.shape[1]))
            views.append(view)
            terms.append(RadialTerm(view.get_profile(), view.points, matrix, view.queries))
        return views, terms

    def _build_solver(self, terms: list[RadialTerm], rhs: Array) -> BlockSolver:
        layout = self.layout
        noise = np.ascontiguousarray(self.system.entry_noise)
        return BlockSolver(terms, layout.starts, layout.conditioning_counts, noise, _view_as_real(rhs), PIVOT_RTOL)

    def solve_blocks(self, rhs: Array, *, needs_marginal: bool = False) -> BlockSolution:
        solver = self._build_solver(self._view_terms()[1], rhs)
        values = self._allocate_solution(rhs)
        marginal = self._allocate_solution(rhs) if needs_marginal else None
        real_marginal = None if marginal is None else _view_as_real(marginal)
        log_determinant = solver.solve_blocks(_view_as_real(values), real_marginal)
        if log_determinant is None:
            raise IllConditionedError(SINGULAR_COVARIANCE_MESSAGE)
        return BlockSolution(values, marginal, log_determinant)

    def _multiply_profile(self, view: _RadialView, query_starts: Array, coef: Array, derivative: int = 0) -> Array:
        """Return a `derivative` of the shape function between each block's queries and its points, times `coef`."""
        columns = _view_as_real(coef).reshape(len(coef), -1)
        product = np.empty((len(view.queries), *coef.shape[1:]), coef.dtype)
        out = _view_as_real(product).reshape(len(product), -1)
        profile = view.get_profile(derivative)
        multiply_blocks(profile, view.queries, query_starts, view.points, self.layout.starts, columns, out)
        return product

    def multiply_kernel(self, kernel: Kernel, coef: Array, queries: Queries | None = None) -> Array:
        X = self.system.X
        points, starts = queries or (X, self.layout.starts)
        total = np.zeros((len(points), *coef.shape[1:]), coef.dtype)
        for atom, matrix in kernel.summands:
            total += _apply_matrix(matrix, self._multiply_profile(_RadialView.from_atom(atom, X, points), starts, coef))
        return total

    def multiply_term_changes(self, term: Term, perturbed_terms: Sequence[Term], coef: Array) -> Array:
        """Take the changes to first order, which needs two Gram tiles for any number of parameters."""
        X = self.system.X
        view = _RadialView.from_atom(term.atom, X, X)
        product = self._multiply_profile(view, self.layout.starts, coef)
        changes = np.zeros((*coef.shape, len(perturbed_terms)), coef.dtype)
        moved_views = {}
        for index, (atom, matrix) in enumerate(perturbed_terms):
            if atom is term.atom:
                changes[..., index] = _apply_matrix(matrix - term.matrix, product)
            else:
                moved_views[index] = _RadialView.from_atom(atom, X, X)
        if moved_views:
            atom_changes = self._multiply_atom_changes(view, list(moved_views.values()), coef)
            atom_changes = _apply_matrix(term.matrix, atom_changes.reshape(*coef.shape[:2], -1))
            changes[..., list(moved_views)] = atom_changes.reshape(*coef.shape, -1)
        return changes

    def _multiply_atom_changes(self, view: _RadialView, moved_views: Sequence[_RadialView], coef: Array) -> Array:
        """Return the (r, T k, p) changes of the Gram matrix times `coef` from `view` to each of `moved_views`."""
        moved_axes = [view.find_moved_axes(moved) for moved in moved_views]
        points = view.scale_points(np.concatenate(moved_axes))
        displacements = np.hstack([moved.scale_points(axes) for moved, axes in zip(moved_views, moved_axes)]) - points
        origins = (self.layout.starts[1:] - 1).repeat(self.layout.sizes)
        by_axis = multiply_by_difference_products(
            partial(self._multiply_profile, view, self.layout.starts, derivative=1),
            points - points[origins],
            displacements - displacements[origins],
            coef.reshape(len(coef), -1),
        )
        summation = np.eye(len(moved_views)).repeat(list(map(len, moved_axes)), axis=0)
        return np.tensordot(by_axis, summation, 1)

    def explain_variances(self, queries: Queries, rhs: Array) -> tuple[Array, Array]:
        _, terms = self._view_terms(queries.points)
        values = self._allocate_solution(rhs)
        variances = np.empty((len(queries.points), self.system.output_count))
        if not self._build_solver(terms, rhs).explain_variances(queries.starts, _view_as_real(values), variances):
            raise IllConditionedError(SINGULAR_COVARIANCE_MESSAGE)
        return variances, values

    def differentiate_blocks(self, rhs: Array, count: float) -> KernelGradient:
        output_count = self.system.output_count
        views, terms = self._view_terms()
        triangle_sums = np.zeros((len(terms), output_count, output_count))
        moments = [np.zeros(view.points.shape[1]) for view in views]
        point_sums = [None if view.learnable_map is None else np.zeros(view.points.shape) for view in views]
        for index, (view, term) in enumerate(zip(views, terms)):
            term.request_gradient(view.get_profile(1), triangle_sums[index], moments[index], point_sums[index])
        noise_gradient = np.zeros(self.system.shape)
        if not self._build_solver(terms, rhs).differentiate_blocks(count, noise_gradient):
            raise IllConditionedError(SINGULAR_COVARIANCE_MESSAGE)
        gradients = []
        for index, (view, summand) in enumerate(zip(views, self.system.kernel.summands)):
            sums = triangle_sums[index]
            matrix_gradient = sums + sums.T if summand.matrix.ndim else np.asarray(2 * sums.trace())
            gradients.append(TermGradient(view.convert_gradients(moments[index], point_sums[index]), matrix_gradient))
        return KernelGradient(gradients, noise_gradient)
