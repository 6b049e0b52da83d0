"""Kernels whose products use the fast multipole method wherever it is cheaper than the direct sum.

The kernels of users and of fitted functions always multiply directly, so that proofs can rely on them. A caller that
accepts an error above rounding asks for `accelerate_kernel`, and multiplies by the result as by any kernel.
"""

import math
from dataclasses import field, replace
from functools import partial

import numpy as np
from scipy.special import kve

from ..data.duplicates import find_unique_rows
from ..linalg.arrays import compute_row_norms
from ..multipole.function import RadialFunction
from ..multipole.planner import (
    MIN_PAIR_COUNT,
    MULTIPOLE_DIMENSIONS,
    ProductSettings,
    is_multipole_candidate,
    multiply_by_multipoles,
    plan_multipole_product,
)
from ..multipole.product import MultipoleProduct
from ..records import Array
from .base import Atom, Kernel, Product, Term, build_kernel, define_kernel, find_category_columns
from .categorical import Categorical
from .derived import Derived
from .input_maps import SelectedInputs
from .mapped import Mapped
from .parameters import broadcast_to_inputs
from .products import pack_coefficients
from .radial import Exponential, Gaussian, Matern
from .transformed import Transformed

SMOOTH_FAMILIES = Matern, Gaussian, Exponential
"""The compiled families that are analytic off the diagonal and decrease with the distance."""

MAX_LOG_MODULUS = 700.0
"""The exponential of a larger number overflows."""

MAX_CATEGORY_COUNT = 8
"""A product with a `Categorical` has a set of columns for each category, so with more it multiplies directly."""

type _Plan = tuple[Array, Array, MultipoleProduct | None]


@define_kernel
class MultipoleMatern(Matern):
    """A Matern atom with multipole products.

    It keeps the last plan for each derivative. With `product_settings`, that plan serves further products at the same
    points. Without, each product is planned anew for an error relative to its result.
    """

    product_settings: ProductSettings | None = None
    plans: dict[tuple[int, int], _Plan] = field(default_factory=dict)

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        targets, sources = (Z, X) if adjoint else (X, Z)
        product = self._multiply_by_multipoles(targets, sources, V, 0, 0)
        return super().multiply_gram(X, Z, V, adjoint) if product is None else product

    def _multiply_shape(self, X: Array, Z: Array, V: Array, derivative: int, degree: int) -> Array:
        product = self._multiply_by_multipoles(X, Z, V, derivative, degree)
        return super()._multiply_shape(X, Z, V, derivative, degree) if product is None else product

    def find_product(self, X: Array, Z: Array, derivative: int = 0, degree: int = 0) -> MultipoleProduct | None:
        """Return the multipole product at these points, or None for the direct one.

        Without `product_settings`, it is that of the last product.
        """
        plan = self.plans.get((derivative, degree))
        if plan is not None and _are_equal(plan[0], X) and _are_equal(plan[1], Z):
            return plan[2]
        settings = self.product_settings
        if settings is None or not is_multipole_candidate(X, Z, settings.product_count):
            return None
        function = self._build_function(X.shape[1], derivative, degree)
        product = plan_multipole_product(function, X, X if _are_equal(X, Z) else Z, settings)
        self.plans[derivative, degree] = X, Z, product
        return product

    def _multiply_by_multipoles(self, X: Array, Z: Array, V: Array, derivative: int, degree: int) -> Array | None:
        if self.product_settings is not None:
            product = self.find_product(X, Z, derivative, degree)
            return None if product is None else product.multiply_values(V)
        if not is_multipole_candidate(X, Z):
            return None
        function = self._build_function(X.shape[1], derivative, degree)
        result, product = multiply_by_multipoles(function, X, X if _are_equal(X, Z) else Z, V) or (None, None)
        self.plans[derivative, degree] = X, Z, product
        return result

    def _build_function(self, dimension: int, derivative: int, degree: int) -> RadialFunction:
        return RadialFunction(
            profile=self.profile(dimension, derivative),
            length_scales=broadcast_to_inputs(self.length_scale, dimension),
            difference_count=degree,
            is_entire=self.nu == math.inf,
            bound_modulus=None if derivative else partial(_bound_matern_modulus, self.nu),
        )


@define_kernel
class CategoryProduct(Product):
    """The product of an accelerated scalar atom, which is the first factor, and a `Categorical` on some inputs.

    The rows of one category are a product with the first factor alone, whose coefficients are weighted by the
    correlation of each center with that category. No weight exceeds 1, so the error bound of that factor applies.
    """

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        smooth, categorical = self.factors
        targets, sources = (Z, X) if adjoint else (X, Z)
        first_rows, categories = find_unique_rows(targets[:, find_category_columns(categorical, X.shape[1])])
        if len(first_rows) > MAX_CATEGORY_COUNT:
            return super().multiply_gram(X, Z, V, adjoint)
        weighted_V = categorical.tile(sources, targets[first_rows])[:, :, None] * V[:, None]
        products = smooth.multiply_gram(X, Z, weighted_V.reshape(len(V), -1), adjoint)
        return products.reshape(len(targets), len(first_rows), -1)[np.arange(len(targets)), categories]


def _split_category_product(atom: Atom) -> tuple[Atom, Atom] | None:
    """Return the other factor and the categorical one, if `atom` is such a pair with few recorded categories."""
    if not (isinstance(atom, Product) and len(atom.factors) == 2 and atom.scalar):
        return None
    for other, factor in atom.factors, atom.factors[::-1]:
        if isinstance(factor, SelectedInputs) and isinstance(factor.base, Categorical) and factor.base.labels:
            category_count = math.prod(map(len, factor.base.labels))
            return (other, factor) if 0 < category_count <= MAX_CATEGORY_COUNT else None
    return None


def _are_equal(a: Array, b: Array) -> bool:
    return a is b or np.array_equal(a, b)


def _bound_matern_modulus(nu: float, max_modulus: float, max_imaginary: float) -> float:
    """Bound the Matern kernel k at complex arguments, as `RadialFunction.bound_modulus` requires.

    With s = sqrt(2 nu) r, k(s) = exp(-s) E[(1 + 2 s / t)^(nu - 1/2)] for t ~ Gamma(2 nu). For Re s >= 0 its modulus is
    therefore at most 1 if nu <= 1/2, and at most exp(|s|) k(|s|) otherwise.
    """
    if nu <= 0.5:
        return 1.0
    if nu == math.inf:
        log_modulus = max_imaginary**2 / 2
    else:
        s = math.sqrt(2 * nu) * max_modulus
        # Since k <= 1, the bound exp(s) holds where the scaled Bessel function overflows.
        log_modulus = min(s, (1 - nu) * math.log(2) + nu * math.log(s) + np.log(kve(nu, s)) - math.lgamma(nu))
    return math.exp(log_modulus) if log_modulus < MAX_LOG_MODULUS else math.inf


def accelerate_kernel(kernel: Kernel, settings: ProductSettings | None = None) -> Kernel:
    """Return `kernel` with multipole products in `apply_gram`, `apply_adjoint` and `compute_jacobian`.

    With `settings`, repeated products at the same points share their trees, so the points must not be modified in
    between. Without, each product is accurate to `RESULT_RTOL` of its result. The returned kernel cannot be saved.
    """
    atoms = [_accelerate_atom(atom, settings) for atom, _ in kernel.terms]
    if all(atom is term.atom for atom, term in zip(atoms, kernel.terms)):
        return kernel
    return build_kernel([Term(atom, term.matrix) for atom, term in zip(atoms, kernel.terms)])


def select_product_kernel(kernel: Kernel, X: Array, Z: Array) -> Kernel:
    """Return the kernel for one product at these points: accelerated if they are numerous, and otherwise `kernel`."""
    return accelerate_kernel(kernel) if len(X) * len(Z) >= MIN_PAIR_COUNT else kernel


def find_multipole_dimension(kernel: Kernel, X: Array) -> int | None:
    """Return the largest dimension of the kernel's multipole products, or None if a term of infinite rank has none."""
    dimensions = []
    for atom, _ in kernel.terms:
        dimension = _count_multipole_inputs(atom, X[:1])
        if dimension in MULTIPOLE_DIMENSIONS:
            dimensions.append(dimension)
        elif atom.compute_rank(X[:1]) is None:
            return None
    return max(dimensions, default=None)


def _count_multipole_inputs(atom: Atom, point: Array) -> int:
    """Return the dimension in which the smooth family inside `atom` is evaluated, or 0 if there is none."""
    if factors := _split_category_product(atom):
        return _count_multipole_inputs(factors[0], point)
    if isinstance(atom, Mapped):
        return _count_multipole_inputs(atom.base, atom.map_points(point))
    if isinstance(atom, Transformed):
        return _count_multipole_inputs(atom.base, atom.compute_images(point)[:1])
    if isinstance(atom, Derived):
        return _count_multipole_inputs(atom.base, point)
    return point.shape[1] if type(atom) in SMOOTH_FAMILIES else 0


def _accelerate_atom(atom: Atom, settings: ProductSettings | None) -> Atom:
    if isinstance(atom, Matern) and type(atom) in SMOOTH_FAMILIES:
        return MultipoleMatern(atom.nu, atom.length_scale, settings)
    if isinstance(atom, Derived):
        base = _accelerate_atom(atom.base, settings)
        return atom if base is atom.base else replace(atom, base=base)
    if factors := _split_category_product(atom):
        smooth = _accelerate_atom(factors[0], settings)
        return atom if smooth is factors[0] else CategoryProduct((smooth, factors[1]))
    return atom


def bound_product_errors(kernel: Kernel, X: Array, Z: Array, coef: Array, q: float, *, adjoint: bool = False) -> Array:
    """Return a proved bound on the q-norm of each row's error in `kernel.apply_gram(X, Z, coef)`, or its adjoint.

    `kernel` comes from `accelerate_kernel`; if that had no settings, this must be its last product. `coef` is (m, T).
    The bound is 0 where the product is direct, and inf where none is known, as for derivatives.
    """
    targets, sources = (Z, X) if adjoint else (X, Z)
    bounds = np.zeros(len(targets))
    for atom, matrix in kernel.terms:
        width = atom.width(X.shape[1])
        V = pack_coefficients(coef[:, :, None], matrix.T.conj() if adjoint else matrix, width)
        atom_bounds = _bound_atom_errors(atom, targets, sources, compute_row_norms(V, q))
        bounds += atom_bounds.reshape(len(targets), width).sum(axis=1)
    return bounds


def _bound_atom_errors(atom: Atom, targets: Array, sources: Array, magnitudes: Array) -> Array:
    row_count = len(targets) * atom.width(targets.shape[1])
    match atom:
        case MultipoleMatern():
            product = atom.find_product(targets, sources)
            return np.zeros(row_count) if product is None else product.bound_errors(magnitudes)
        case CategoryProduct():
            return _bound_atom_errors(atom.factors[0], targets, sources, magnitudes)
        case Mapped():
            return _bound_atom_errors(atom.base, *atom.map_point_sets(targets, sources), magnitudes)
        case Transformed():
            return _bound_atom_errors(atom.base, atom.compute_images(targets), atom.compute_images(sources), magnitudes)
    return np.full(row_count, np.inf if _may_use_multipoles(atom) else 0.0)


def _may_use_multipoles(atom: Atom) -> bool:
    if isinstance(atom, MultipoleMatern):
        return atom.product_settings is not None or any(plan[2] for plan in atom.plans.values())
    return isinstance(atom, Derived) and _may_use_multipoles(atom.base)
