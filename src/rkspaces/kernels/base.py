"""The classes of the kernel algebra: `Kernel`, `Atom`, `Sum` and `Product`.

Every kernel is an immutable sum of terms (atom, matrix). The operators of `Kernel` return its subclasses, so the four
classes share this module. The computations are in `terms`, `evaluate`, `products` and `blocks`.
"""

import dataclasses
import itertools
import math
import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple, Self, dataclass_transform

import numpy as np
from numpy.typing import ArrayLike

from .._resources import require_memory
from ..data.categories import count_columns, encode_categories, read_categories
from ..data.containers import is_plain
from ..data.conversion import convert_points, copy_readonly
from ..data.labels import Labels, get_column_labels, get_output_names
from ..records import STORABLE_CLASSES, Array, Storable
from . import blocks, evaluate, products
from .labeled import ColumnUse, DataLabels, LabeledArray, multiply_term_matrices
from .matrices import ONE, convert_matrix, expand_matrix, is_hermitian
from .parameters import build_prefixes, format_setting, select_by_prefix
from .spectrum import Spectrum, multiply_spectra
from .structure import (
    MAX_FEATURE_COUNT,
    VALUE,
    Brownian,
    Envelope,
    FeatureMap,
    Order,
    ParameterRanges,
    StateSpace,
    split_order,
)
from .terms import (
    check_output_count,
    check_semidefinite,
    collect_parameters,
    compute_block_size,
    factor_common_matrix,
    get_matrix_name,
    is_self_conjugate,
    merge_terms,
)

FINITE_DIFFERENCE_STEP = 1e-5
"""The relative step of a central difference: about the cube root of the machine epsilon, which minimizes its error."""

MAX_EXPANDED_TERM_COUNT = 10_000
"""A product of m sums has exponentially many terms, and each is evaluated separately, so a larger one is refused."""


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(dataclasses.field,))
def define_kernel[C](cls: type[C]) -> type[C]:
    """Make `cls` a frozen dataclass that keeps the equality, the hash and the `repr` of `Kernel`."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


class Term(NamedTuple):
    """The kernel kron(`matrix`, `atom`(x, z)). A 0-d `matrix` is that multiple of an identity of any order."""

    atom: Atom
    matrix: Array

    @classmethod
    def from_values(cls, atom: Atom, matrix: Any) -> Self:
        """Build a term from an unchecked number or `matrix`."""
        return cls(atom, convert_matrix(matrix))

    @property
    def has_unit_amplitude(self) -> bool:
        """Whether the term equals its atom."""
        return not self.matrix.ndim and bool(self.matrix == 1)

    def expand_matrix(self, output_count: int, dimension: int) -> Array:
        """Return the matrix as a 2-D array, for a kernel with `output_count` outputs and `dimension` inputs."""
        return expand_matrix(self.matrix, output_count // self.atom.width(dimension))


class LengthScale(NamedTuple):
    """A length-scale parameter: its `value` (a number or (d,)) and the `atom` that holds it.

    `transforms` are the maps, outermost first, that take the inputs to the points whose distances `value` divides.
    """

    value: Any
    atom: Atom
    transforms: tuple[Callable[[Array], Array], ...] = ()

    def transform_points(self, X: Array) -> Array:
        """Return the points whose distances `value` divides: `X`, or its images inside a `Transformed`."""
        for transform in self.transforms:
            X = transform(X)
        return X


class Lifting(NamedTuple):
    """The linear operator that maps the functions of the atom `base` to those of a matrix-valued atom.

    The image of f is (f, grad f) if `kind` is "jet", grad f if "gradient", and (f(T_1 x), f(T_2 x), ...) for the `maps`
    if "composition". For "curl", the images are the divergence-free fields whose potentials are functions of `base`.
    A map is a function, or a pair (matrix, offset).
    """

    kind: Literal["jet", "gradient", "curl", "composition"]
    base: Atom
    maps: tuple[Any, ...] = ()


class Kernel(Storable):
    """Represent a function K(x, z) of an evaluation point and a center, whose value is a number or a T x T matrix.

    Kernels are immutable. They add and subtract, and multiply by numbers, matrices and scalar kernels. To write a new
    one, subclass `Atom`.

    Notes
    -----
    Calling a kernel and `diagonal` convert and check their input. The other methods take float64 arrays of shape
    (n, d) that have passed `bind_inputs` or `check_points`.

    Examples
    --------
    >>> import rkspaces as rk
    >>> kernel = rk.Gaussian(2.0) * [[2, 1], [1, 2]] + rk.Constant()
    >>> kernel([0.0, 1.0, 2.0]).shape
    (6, 6)
    """

    # NumPy then leaves `matrix * kernel` to `__rmul__`.
    __array_ufunc__ = None

    # Terms and properties

    @property
    def summands(self) -> tuple[Term, ...]:
        """The pairs (atom, matrix) as written, with products expanded. They define the `parameters`."""
        raise NotImplementedError

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The normal form: the `summands`, with equal atoms merged and zero terms dropped."""
        return tuple(itertools.starmap(Term, merge_terms(self.summands)))

    @property
    def is_scalar(self) -> bool:
        """Whether the value is a number, so that the kernel serves any number of outputs."""
        return all(atom.scalar and not matrix.ndim for atom, matrix in self.summands)

    @cached_property
    def is_real(self) -> bool:
        """Whether every value is real, which includes complex terms in conjugate pairs."""
        return not _has_complex_term(self.terms) or is_self_conjugate(self.terms)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values: float64 or complex128."""
        return np.dtype(float if self.is_real else complex)

    @cached_property
    def is_hermitian(self) -> bool:
        """Whether K(z, x) = K(x, z)* is known."""
        return all(atom.hermitian and is_hermitian(matrix) for atom, matrix in self.terms)

    @cached_property
    def _matrix_orders(self) -> frozenset[int]:
        """The orders of the matrices of the scalar atoms."""
        return frozenset(len(matrix) for atom, matrix in self.summands if matrix.ndim and atom.scalar)

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        """Results that depend on the input dimension. Like every cached property, it is not pickled."""
        return {}

    def get_block_size(self, dimension: int) -> int:
        """Return the order of the matrix K(x, z).

        Parameters
        ----------
        dimension : int
            The number of inputs.

        Returns
        -------
        int
            The order T, which is 1 for a scalar kernel.

        Raises
        ------
        ValueError
            If the terms have incompatible orders.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.WithGradient(rk.Gaussian()).get_block_size(3)
        4
        """
        return compute_block_size(self.summands, dimension)

    def split_separable(self) -> tuple[Kernel, Array] | None:
        """Factor the kernel as kron(A, k(x, z)), where the kernel k has no matrices.

        Returns
        -------
        tuple of (Kernel, ndarray) or None
            The kernel k and the matrix A, which is 0-d if the kernel has no matrix. None if the matrices of the
            terms are not proportional.

        Examples
        --------
        >>> import rkspaces as rk
        >>> scalar_kernel, matrix = (rk.Gaussian() * [[2, 1], [1, 2]]).split_separable()
        >>> scalar_kernel, matrix.tolist()
        (Gaussian(length_scale=1), [[2.0, 1.0], [1.0, 2.0]])
        """
        factorization = factor_common_matrix(self.terms)
        if factorization is None:
            return None
        amplitudes, matrix = factorization
        scalar_terms = [Term(term.atom, amplitude) for term, amplitude in zip(self.terms, amplitudes)]
        return build_kernel(scalar_terms), matrix

    def features(self, X: Array) -> FeatureMap | None:
        """Compute the features of a kernel of finite rank r.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points.

        Returns
        -------
        FeatureMap or None
            The (n T, r) `values` F and the (r, r) `weights` W with K(X, X) = F W F*. None if an atom has no
            `feature_map`.

        Notes
        -----
        The result takes O(n T r + r²) memory. `compute_rank` gives r alone.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> values, weights = rk.Polynomial(2).features(np.array([[3.0]]))
        >>> values.tolist(), weights.diagonal().tolist()
        ([[1.0, 3.0, 9.0]], [1.0, 2.0, 1.0])
        """
        if not is_plain(X):
            kernel, table = self.bind_table(X)
            return kernel.features(convert_points(table, allow_empty=True))
        kernel = self._get_bound_kernel(X)
        return evaluate.compute_features(kernel.terms, X, kernel.get_block_size(X.shape[1]), kernel.is_real)

    def compute_rank(self, X: Array) -> int | None:
        """Count the `features` without computing them. The count bounds the rank of every Gram matrix.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            Points in the domain. Only the first is used.

        Returns
        -------
        int or None
            The number of features, or None if the kernel has no feature map.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> (rk.Polynomial(1) * np.eye(2)).compute_rank(np.zeros((1, 3)))
        8
        """
        kernel = self._get_bound_kernel(X)
        dimension = X.shape[1]
        block_size = kernel.get_block_size(dimension)
        rank = 0
        for atom, _ in kernel.terms:
            feature_count = atom._count_features(X[:1])
            if feature_count is None:
                return None
            rank += feature_count * (block_size // atom.width(dimension))
        # A real kernel with complex terms has the real and the imaginary part of each feature.
        return 2 * rank if kernel.is_real and _has_complex_term(kernel.terms) else rank

    # Checks

    def check_points(self, X: Array, name: str = "X") -> None:
        """Check that the kernel is defined at the points.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points.
        name : str, default "X"
            The name of `X` in error messages.

        Raises
        ------
        ValueError
            If `X` has the wrong number of inputs or a point outside the domain.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Gaussian([1, 2]).check_points(np.zeros((5, 3)))
        Traceback (most recent call last):
        ValueError: length_scale has 2 entries, but X has 3 inputs
        """
        for atom, _ in self.summands:
            atom.check_domain(X, name)

    def bind_inputs(self, X: Array, name: str = "X") -> Kernel:
        """Check the points, and return the kernel whose block size and dtype are fixed for such points.

        `Custom` and `Features` count as real and scalar until they are bound. Binding calls their function at the
        first point and records the shape and the type of its result in a copy. Calling a kernel binds it, and so does
        every fit.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points.
        name : str, default "X"
            The name of `X` in error messages.

        Returns
        -------
        Kernel
            An equal kernel. It is this object unless a function returned matrices or complex values.

        Raises
        ------
        ValueError
            If `check_points` fails, or a function returns an invalid result.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> kernel = rk.Custom(lambda X, Z: np.kron(X @ Z.T, np.eye(2)))
        >>> kernel.bind_inputs(np.ones((1, 3))).get_block_size(3)
        2
        """
        self.check_points(X, name)
        return self._get_bound_kernel(X)

    def _get_bound_kernel(self, X: Array) -> Kernel:
        """Return the result of `_bind_functions`, which is computed once for each input dimension."""
        key = "bound", X.shape[1]
        if key not in self._cache:
            # Without a point, the functions are called at the center of the unit cube.
            point = X[:1] if len(X) else np.full((1, X.shape[1]), 0.5)
            bound = self._bind_functions(point)
            self._cache[key] = None if bound is self else bound  # None avoids a reference cycle
        return self._cache[key] or self

    def _bind_functions(self, point: Array) -> Self:
        """Return this kernel, or a copy in which each user function is bound at the (1, d) `point`."""
        return self

    def bind_table(self, X: Any, Y: Any = None) -> tuple[Kernel, Any]:
        """Match the kernel to the labels of the data, and encode the text in its category columns.

        This resolves the names in `select_inputs`, puts labeled parameters in the order of the columns of `X` and
        labeled matrices in that of `Y`, and records the labels in each `Categorical`. Calling a kernel does this, and
        so does every fit.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The points, as the caller gave them.
        Y : array-like of shape (n, T) or (n,), optional
            The targets. Only their column names are read.

        Returns
        -------
        kernel : Kernel
            The kernel that reads the columns by position.
        X : array-like
            The result of `encode_categories`.

        Raises
        ------
        ValueError
            If a name is not that of a column, or a column of text is also read as a number.

        Notes
        -----
        The cost is O(n) for each category column.

        Examples
        --------
        >>> import pandas as pd
        >>> import rkspaces as rk
        >>> X = pd.DataFrame({"depth": [1.0], "time": [2.0]})
        >>> rk.Gaussian({"time": 5.0, "depth": 0.1}).bind_table(X)[0]
        Gaussian(length_scale=[0.1, 5])
        """
        if not self._has_labels:
            return self, X
        names = get_column_labels(X)
        dimension = count_columns(X)
        uses = self._list_column_uses(tuple(range(dimension)), names)
        categories = [read_categories(X, column) if (column, True) in uses else () for column in range(dimension)]
        for column, labels in enumerate(categories):
            if labels and isinstance(labels[-1], str | bytes) and (column, False) in uses:
                raise ValueError(
                    f"column {names[column] if names else column!r} of X has the category {labels[-1]!r}, but a part "
                    f"of the kernel {self!r} reads it as a number; restrict that part with select_inputs"
                )
        kernel = self._bind_labels(DataLabels(names, get_output_names(Y), tuple(categories)))
        return kernel, kernel.encode_categories(X, dimension)

    def encode_categories(self, X: Any, dimension: int) -> Any:
        """Replace the text in the columns that only a `Categorical` reads by integer codes.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The points, as the caller gave them.
        dimension : int
            The number d of inputs. Points with another number are returned unchanged.

        Returns
        -------
        array-like
            The points with their row and column labels. The code of a label does not depend on the other labels.

        Raises
        ------
        ValueError
            If the names in `select_inputs` have not been resolved by `bind_table`.

        Notes
        -----
        The cost is O(n) for each category column.

        Examples
        --------
        >>> import rkspaces as rk
        >>> codes = rk.Categorical().encode_categories(["oak", "pine", "oak"], 1)
        >>> bool(codes[0] == codes[2] != codes[1])
        True
        """
        if not self._has_labels:
            return X
        columns = find_category_columns(self, dimension, exclusive=True)
        return encode_categories(X, columns) if columns and count_columns(X) == dimension else X

    @cached_property
    def _has_labels(self) -> bool:
        """Whether the kernel has labeled parameters, column names or categories, which `bind_table` must match."""
        return _contains_labels(tuple(self.settings.values()))

    def _bind_labels(self, labels: DataLabels) -> Self:
        """Return the kernel that reads data with these `labels` by position."""
        if not self._has_labels:
            return self
        return type(self)(**{name: _bind_setting(value, name, labels) for name, value in self.settings.items()})

    def _list_column_uses(self, columns: tuple[int, ...], names: Labels) -> set[ColumnUse]:
        """Return how the kernel reads its inputs, which are the `columns` of the data and have these `names`."""
        return {use for atom, _ in self.summands for use in atom._list_column_uses(columns, names)}

    def check_outputs(self, outputs: int, dimension: int) -> None:
        """Check that the kernel serves a number of outputs.

        Parameters
        ----------
        outputs : int
            The number of outputs.
        dimension : int
            The number of inputs.

        Raises
        ------
        ValueError
            If the values of the kernel are matrices of another order.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.CurlFree(rk.Gaussian()).check_outputs(3, dimension=2)
        Traceback (most recent call last):
        ValueError: the kernel's values are 2 x 2 matrices, but 3 outputs need 3 x 3
        """
        check_output_count(self.summands, outputs, dimension)

    def check_definite(self, dimension: int) -> None:
        """Check that no term is known to be indefinite.

        Parameters
        ----------
        dimension : int
            The number of inputs.

        Raises
        ------
        ValueError
            If an atom declares that it is not positive semi-definite, or a matrix is not.

        Notes
        -----
        The cost is one T x T eigenvalue problem for each term.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Step().check_definite(1)
        Traceback (most recent call last):
        ValueError: Step() is not positive semi-definite, as an RKHS requires; an RKBS accepts any kernel
        """
        check_semidefinite(self.terms, dimension)

    # Evaluation

    def __call__(self, X: ArrayLike, Z: ArrayLike | None = None, *, out: Array | None = None) -> Array:
        """Compute the Gram matrix.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The evaluation points.
        Z : array-like of shape (m, d) or (m,), optional
            The centers. The default is `X`.
        out : ndarray of shape (n T, m T), optional
            A writable array in C order, of the kernel's `dtype`, that receives the result.

        Returns
        -------
        ndarray of shape (n T, m T)
            The values, where row i T + t belongs to output t at point i. T is 1 for a scalar kernel.

        Raises
        ------
        ValueError
            If a point is not finite or lies outside the domain, or if `out` is invalid.
        MemoryError
            If the result exceeds `memory_limit`.

        Notes
        -----
        The cost is O(n m (d + T²)) for each term.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Gaussian()([0.0, 1.0]).round(3).tolist()
        [[1.0, 0.607], [0.607, 1.0]]
        """
        kernel, table = self.bind_table(X)
        points = convert_points(table, allow_empty=True)
        kernel = kernel.bind_inputs(points)
        dimension = points.shape[1]
        centers = None
        if Z is not None and Z is not X:
            Z = kernel.encode_categories(Z, dimension)
            centers = convert_points(Z, "Z", dimension=dimension, columns=get_column_labels(X), allow_empty=True)
            kernel.check_points(centers, "Z")
        block_size = kernel.get_block_size(dimension)
        row_count = len(points) * block_size
        column_count = row_count if centers is None else len(centers) * block_size
        if out is None:
            description = f"a {row_count:,} x {column_count:,} Gram matrix"
            require_memory(kernel.dtype.itemsize * row_count * column_count, description, "take fewer points at a time")
        else:
            _check_out(out, (row_count, column_count), kernel.dtype, points, centers)
        return kernel.compute_gram(points, centers, out=out)

    def diagonal(self, X: ArrayLike) -> Array:
        """Compute K(x, x) at each point.

        Parameters
        ----------
        X : array-like of shape (n, d) or (n,)
            The points.

        Returns
        -------
        ndarray of shape (n,) or (n, T, T)
            One number for each point if the kernel is scalar, else one matrix.

        Raises
        ------
        ValueError
            If a point is not finite or lies outside the domain.

        Notes
        -----
        The cost is linear in n.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Polynomial(1).diagonal([1.0, 2.0]).tolist()
        [2.0, 5.0]
        """
        kernel, table = self.bind_table(X)
        points = convert_points(table, allow_empty=True)
        return kernel.bind_inputs(points).compute_diagonal(points)

    def compute_diagonal(self, X: Array) -> Array:
        """Compute K(x, x) at checked points.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points.

        Returns
        -------
        ndarray of shape (n,) or (n, T, T)
            One number for each point if the kernel is scalar, else one matrix.

        Notes
        -----
        The cost is linear in n.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Polynomial(1).compute_diagonal(np.array([[1.0], [2.0]])).tolist()
        [2.0, 5.0]
        """
        values = evaluate.compute_diagonal(self.terms, X, self.get_block_size(X.shape[1]), self.is_real)
        return values[:, 0, 0] if self.is_scalar else values

    def compute_gram(self, X: Array, Z: Array | None = None, *, out: Array | None = None, lower: bool = False) -> Array:
        """Compute the Gram matrix of checked points.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points.
        Z : ndarray of shape (m, d), optional
            The centers. The default is `X`.
        out : ndarray of shape (n T, m T), optional
            An array or a view with contiguous rows that receives the result.
        lower : bool, default False
            If true and `Z` is None, the entries above the diagonal are unspecified.

        Returns
        -------
        ndarray of shape (n T, m T)
            The values, in C order unless `out` is given.

        Notes
        -----
        The cost is O(n m (d + T²)) for each term, and half of that for a Hermitian kernel with `Z=None`.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Polynomial(1).compute_gram(np.array([[1.0], [2.0]])).tolist()
        [[2.0, 3.0], [3.0, 5.0]]
        """
        X = np.ascontiguousarray(X)
        if Z is not None:
            Z = np.ascontiguousarray(Z)
        block_size = self.get_block_size(X.shape[1])
        if out is None:
            center_count = len(X if Z is None else Z)
            out = np.empty((len(X) * block_size, center_count * block_size), self.dtype)
        if out.size and self.terms:
            hermitian = Z is None and not lower and self.is_hermitian
            evaluate.fill_gram(
                self.terms, X, Z, out, block_size=block_size, is_real=self.is_real, lower=lower, hermitian=hermitian
            )
        else:
            out[...] = 0
        return out

    def apply_gram(self, X: Array, Z: Array, coef: Array) -> Array:
        """Compute sum_j K(x_i, z_j) c_j without storing the Gram matrix.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points.
        Z : ndarray of shape (m, d)
            The centers.
        coef : ndarray of shape (m, T) or (m, T, k)
            The coefficients, for one product or for k products.

        Returns
        -------
        ndarray of shape (n, T) or (n, T, k)
            The sum at each evaluation point.

        Notes
        -----
        The cost is O(n m (d + T k)) for each scalar atom. It is linear in n + m, after sorting, for the Markov
        kernels of one input, and for polynomials of low rank.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> X = np.array([[1.0], [2.0]])
        >>> rk.Polynomial(1).apply_gram(X, X, np.ones((2, 1))).tolist()
        [[5.0], [8.0]]
        """
        return products.multiply_terms(self.terms, X, Z, coef, is_real=self.is_real, adjoint=False)

    def apply_adjoint(self, X: Array, Z: Array, values: Array) -> Array:
        """Compute sum_i K(x_i, z_j)* r_i without storing the Gram matrix.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points.
        Z : ndarray of shape (m, d)
            The centers.
        values : ndarray of shape (n, T) or (n, T, k)
            The vectors r_i, for one product or for k products.

        Returns
        -------
        ndarray of shape (m, T) or (m, T, k)
            The sum at each center.

        Notes
        -----
        The cost is that of `apply_gram`.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> X = np.array([[1.0], [2.0]])
        >>> rk.Step().apply_adjoint(X, X, np.ones((2, 1))).tolist()
        [[2.0], [1.0]]
        """
        return products.multiply_terms(self.terms, X, Z, values, is_real=self.is_real, adjoint=True)

    def compute_jacobian(self, X: Array, Z: Array, coef: Array) -> Array:
        """Compute the derivative of `apply_gram` with respect to the evaluation point.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points.
        Z : ndarray of shape (m, d)
            The centers.
        coef : ndarray of shape (m, T)
            The coefficients.

        Returns
        -------
        ndarray of shape (n, T, d)
            The derivative of each output with respect to each input.

        Raises
        ------
        ValueError
            If an atom is not differentiable.

        Notes
        -----
        The cost is about d times that of `apply_gram`.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Polynomial(1).compute_jacobian(np.zeros((1, 2)), np.array([[3.0, 4.0]]), np.ones((1, 1))).tolist()
        [[[3.0, 4.0]]]
        """
        return products.multiply_term_gradients(self.terms, X, Z, coef, is_real=self.is_real)

    # Parameters

    @property
    def parameters(self) -> dict[str, Any]:
        """The numeric settings by name, such as `length_scale`, `matrix` or, in a sum, `term0__amplitude`."""
        return collect_parameters(self.summands)

    def with_parameters(self, **values: Any) -> Kernel:
        """Return a kernel of the same form with some parameters replaced.

        Parameters
        ----------
        **values : float, duration or array-like
            The new values, under their names in `parameters`. They are converted as in the constructors.

        Returns
        -------
        Kernel
            The new kernel. This one is unchanged.

        Raises
        ------
        ValueError
            If a name is unknown or a value is invalid.

        Examples
        --------
        >>> import rkspaces as rk
        >>> (rk.Gaussian() + rk.Constant()).with_parameters(term0__length_scale=3, term1__amplitude=2)
        Gaussian(length_scale=3) + 2 * Constant()
        """
        self._check_parameter_names(values)
        terms = []
        for prefix, (atom, matrix) in self._enumerate_summands():
            term_values = select_by_prefix(prefix, values)
            new_matrix = term_values.pop(get_matrix_name(matrix), matrix)
            new_atom = atom.with_parameters(**term_values) if term_values else atom
            terms.append(Term(new_atom, new_matrix))
        return Sum(tuple(terms))

    def get_length_scales(self) -> dict[str, LengthScale]:
        """Return the parameters that are length scales.

        Returns
        -------
        dict of str to LengthScale
            Under each name in `parameters`, the `value`, the `atom` that holds it, and a method `transform_points`
            that maps the inputs to the points whose distances the value divides.

        Examples
        --------
        >>> import rkspaces as rk
        >>> scales = (rk.Constant() + rk.Matern(1.5, 3.0)).get_length_scales()
        >>> {name: scale.value for name, scale in scales.items()}
        {'term1__length_scale': 3.0}
        """
        return {
            prefix + name: scale
            for prefix, (atom, _) in self._enumerate_summands()
            for name, scale in atom.get_length_scales().items()
        }

    def _enumerate_summands(self) -> Iterable[tuple[str, Term]]:
        """Pair each summand with the prefix of its parameter names."""
        return zip(build_prefixes("term", len(self.summands)), self.summands)

    def _check_parameter_names(self, values: Mapping[str, Any]) -> None:
        """Raise a ValueError if a key of `values` is not in `parameters`."""
        if unknown := sorted(values.keys() - self.parameters.keys()):
            raise ValueError(f"the kernel has no parameter {unknown[0]!r}; it has {list(self.parameters)}")

    # Algebra

    def select_inputs(self, inputs: Iterable[int | str] | int | str) -> Kernel:
        """Return the kernel that applies this one to some of the columns, and ignores the others.

        Parameters
        ----------
        inputs : sequence of int or str
            The distinct columns, in the order in which this kernel gets them. An integer is an index from 0, and
            anything else is a column name of a data frame. One column needs no list.

        Returns
        -------
        Kernel
            A kernel with the same `parameters`.

        Raises
        ------
        ValueError
            If `inputs` is empty, or has a negative index or a duplicate. An unknown column is refused when the
            kernel gets data.

        Notes
        -----
        The cost is that of this kernel in len(`inputs`) inputs.

        Examples
        --------
        >>> import rkspaces as rk
        >>> k = rk.Gaussian().select_inputs([0]) + rk.Exponential().select_inputs([1])
        >>> k([[0, 0]], [[1, 0], [0, 1]]).round(3).tolist()
        [[1.607, 1.368]]
        """
        # The class derives from `Atom` in a module that imports this one, so it is found by its registered name.
        return STORABLE_CLASSES["SelectedInputs"](self, inputs)

    def __add__(self, other: Kernel) -> Sum:
        """Add a kernel."""
        return Sum.from_kernels(self, other) if isinstance(other, Kernel) else NotImplemented

    def __radd__(self, other: int) -> Kernel:
        """Add the kernel to 0, the start value of `sum`."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __mul__(self, other: Kernel | ArrayLike) -> Kernel:
        """Multiply by a number, a matrix or a kernel. At least one factor must be scalar."""
        if isinstance(other, Kernel):
            return _multiply_kernels(self, other)
        factor = convert_matrix(other)
        if factor.ndim and not self.is_scalar:
            raise ValueError(f"{self!r} is matrix-valued already, but only a scalar kernel is multiplied by a matrix")
        return Sum(tuple(Term(atom, multiply_term_matrices(matrix, factor)) for atom, matrix in self.summands))

    __rmul__ = __mul__

    def __truediv__(self, number: complex) -> Kernel:
        """Divide by a number."""
        return self * (1 / number)

    def __neg__(self) -> Kernel:
        """Negate the kernel."""
        return self * -1.0

    def __sub__(self, other: Kernel) -> Kernel:
        """Subtract a kernel."""
        return self + -other if isinstance(other, Kernel) else NotImplemented

    # Identity and state

    @property
    def key(self) -> Hashable:
        """A hashable value that is equal for kernels with the same normal form."""
        return self._build_terms_key()

    def _build_terms_key(self) -> Hashable:
        """Build the `key` from the normal form."""
        if len(self.terms) == 1 and self.terms[0].has_unit_amplitude:
            return self.terms[0].atom.key
        return frozenset((atom.key, build_key(matrix)) for atom, matrix in self.terms)

    def __eq__(self, other: object) -> bool:
        """Compare the normal forms."""
        return isinstance(other, Kernel) and self.key == other.key

    def __hash__(self) -> int:
        """Hash the normal form."""
        return hash(self.key)

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that construct this kernel."""
        if dataclasses.is_dataclass(self):
            return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}
        return self.__getstate__()

    def _set_fields(self, **values: Any) -> None:
        """Store converted settings in the frozen instance during construction."""
        vars(self).update(values)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the cached properties."""
        cached_names = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the attributes, and make the arrays read-only again."""
        arrays = {name: copy_readonly(value) for name, value in state.items() if type(value) is np.ndarray}
        self._set_fields(**state | arrays)

    def __deepcopy__(self, memo: Any) -> Self:
        """Return the kernel itself, since it is immutable."""
        return self

    def __repr__(self) -> str:
        """Format the constructor call."""
        arguments = (f"{name}={format_setting(value)}" for name, value in self.settings.items())
        return f"{type(self).__name__}({', '.join(arguments)})"


class Atom(Kernel):
    """Represent a kernel that is not split further; subclass it to write a new kernel.

    A subclass is a frozen dataclass with one method, `tile`. Everything else is optional. A property that a subclass
    declares is trusted, and `rkspaces.testing.check_kernel` tests it. A property that it omits can cost a fast solver
    or a proof, but never makes a result wrong.

    Notes
    -----
    In the shapes below, b is the `width`: the order of each value, which is 1 for a scalar atom.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import rkspaces as rk
    >>> @dataclass(frozen=True, eq=False, repr=False)
    ... class Cauchy(rk.Atom):
    ...     length_scale: float = 1.0
    ...     hermitian = stationary = True
    ...
    ...     def tile(self, X, Z):
    ...         return 1 / (1 + ((X[:, None] - Z) ** 2).sum(axis=2) / self.length_scale**2)
    >>> (2 * Cauchy())([0.0], [1.0]).tolist()
    [[1.0]]
    """

    def tile(self, X: Array, Z: Array) -> Array:
        """Compute the values at one cache-sized block of points and centers.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points, as float64.
        Z : ndarray of shape (m, d)
            The centers, as float64.

        Returns
        -------
        ndarray of shape (n b, m b)
            The values, where row i b + a belongs to component a at point i.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Gaussian().tile(np.zeros((1, 1)), np.array([[0.0], [1.0]])).round(3).tolist()
        [[1.0, 0.607]]
        """
        raise NotImplementedError(f"{type(self).__name__} must define tile(X, Z)")

    # Shape and symmetry

    @property
    def scalar(self) -> bool:
        """Whether each value is a number. If not, `width` gives the order of the matrix."""
        return True

    def width(self, dimension: int) -> int:
        """Return the order b of each value.

        Parameters
        ----------
        dimension : int
            The number of inputs.

        Returns
        -------
        int
            The order, 1 by default.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.CurlFree(rk.Gaussian()).width(3)
        3
        """
        return 1

    @property
    def is_repeatable(self) -> bool:
        """Whether independent copies of the atom may serve a multiple of `width` outputs."""
        return self.scalar

    @property
    def real(self) -> bool:
        """Whether every value is real."""
        return True

    def conjugate(self) -> Atom | None:
        """Return the atom whose values are the complex conjugates.

        Returns
        -------
        Atom or None
            The conjugate atom, or None if it is unknown. By default a real atom returns itself.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Fourier([2.0], [1.0]).terms[0].atom.conjugate()
        Wave(frequency=-2)
        """
        return self if self.real else None

    @property
    def hermitian(self) -> bool:
        """Whether k(z, x) = k(x, z)* is known."""
        return False

    @property
    def stationary(self) -> bool:
        """Whether the value is known to depend on x - z alone."""
        return False

    def definite(self, dimension: int) -> bool | None:
        """Declare whether the atom is positive semi-definite on its domain.

        Parameters
        ----------
        dimension : int
            The number of inputs.

        Returns
        -------
        bool or None
            The answer, or None (the default) if it is unknown.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Gaussian().definite(2), rk.Step().definite(1)
        (True, False)
        """
        return None

    def strictly_definite(self, dimension: int) -> bool:
        """Declare whether the Gram matrix of any distinct points is positive definite.

        Parameters
        ----------
        dimension : int
            The number of inputs.

        Returns
        -------
        bool
            True if that is known. The default is False.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Gaussian().strictly_definite(2), rk.Polynomial(3).strictly_definite(2)
        (True, False)
        """
        return False

    def check_domain(self, X: Array, name: str) -> None:
        """Check that the atom is defined at the points. By default it is defined everywhere.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points.
        name : str
            The name of `X` in error messages.

        Raises
        ------
        ValueError
            If `X` has the wrong number of inputs or a point outside the domain.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Step().check_domain(np.zeros((4, 2)), "centers")
        Traceback (most recent call last):
        ValueError: centers has 2 inputs, but Step() takes one
        """

    # Derivatives

    @property
    def differentiability(self) -> float:
        """The bound below which all derivatives of that total order exist everywhere and `partials` computes them."""
        return 1

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        """Compute partial derivatives of the tile.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points.
        Z : ndarray of shape (m, d)
            The centers.
        orders : sequence of tuple
            For each derivative, the inputs of x and the inputs of z to differentiate by. ``((0,), (2,))`` is
            d²/dx_0 dz_2, and ``((), ())`` is the value.

        Returns
        -------
        ndarray of shape (len(orders), n b, m b)
            The derivatives.

        Raises
        ------
        ValueError
            If a derivative is requested from an atom that does not override this method.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Polynomial(1).partials(np.array([[2.0]]), np.array([[3.0]]), [((), ()), ((0,), ())]).tolist()
        [[[7.0]], [[3.0]]]
        """
        if any(order != VALUE for order in orders):
            raise ValueError(f"{self!r} has no derivatives")
        return np.array([self.tile(X, Z)] * len(orders))

    def _compute_jet_tile(self, X: Array, Z: Array) -> Array | None:
        """Return the (n, d + 1, m, d + 1) tile of `WithGradient(self)` in closed form, or None if it has none."""
        return None

    def _multiply_jet(self, X: Array, Z: Array, V: Array) -> Array | None:
        """Return the (n, d + 1, k) product of `WithGradient(self)` with (m, d + 1, k) `V` in O(n m d k), or None."""
        return None

    # Parameters

    @property
    def parameters(self) -> dict[str, Any]:
        """The numeric fields by name."""
        return {name: value for name, value in self.settings.items() if isinstance(value, numbers.Real | np.ndarray)}

    def with_parameters(self, **values: Any) -> Atom:
        self._check_parameter_names(values)
        return type(self)(**self.settings | values)

    def get_length_scales(self) -> dict[str, LengthScale]:
        parameters = self.parameters
        return {name: LengthScale(value, self) for name, value in parameters.items() if name.endswith("length_scale")}

    @property
    def learnable(self) -> ParameterRanges:
        """The `parameters` that `learn` may change, each with its range: "positive", "real" or "fraction" (0 to 1)."""
        return {}

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        """Compute the gradient of Re sum(weights * partials(X, Z, orders)) with respect to the parameters.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points.
        Z : ndarray of shape (m, d)
            The centers.
        weights : ndarray of shape (len(orders), n b, m b)
            The weight of each entry.
        orders : sequence of tuple, optional
            The derivatives, as in `partials`. The default is the value alone.

        Returns
        -------
        dict of str to ndarray
            The gradient for each `learnable` parameter, in the shape of that parameter.

        Notes
        -----
        The default takes central differences, at two calls of `partials` for each entry of each parameter.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> gradients = rk.Gaussian().pullback(np.zeros((1, 1)), np.ones((1, 1)), np.ones((1, 1, 1)))
        >>> round(float(gradients["length_scale"]), 3)
        0.607
        """
        gradients = {}
        for name, kind in self.learnable.items():
            value = np.asarray(self.parameters[name], float)
            low, high = (0, 1) if kind == "fraction" else (-np.inf, np.inf)
            gradients[name] = np.empty(value.shape)
            for index in np.ndindex(value.shape):
                step = np.zeros(value.shape)
                step[index] = FINITE_DIFFERENCE_STEP * (abs(value[index]) or 1)
                upper = np.minimum(value + step, high)
                lower = np.maximum(value - step, low)
                forward = self.with_parameters(**{name: upper[()]})
                backward = self.with_parameters(**{name: lower[()]})
                difference = forward.partials(X, Z, orders) - backward.partials(X, Z, orders)
                gradients[name][index] = (weights * difference).real.sum() / (upper - lower)[index]
        return gradients

    # Structure

    def feature_map(self, X: Array) -> FeatureMap | None:
        """Compute the features of an atom of finite rank r.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points.

        Returns
        -------
        FeatureMap or None
            The named pair of the (n b, r) `values` F and the (r, r) `weights` W with tile(X, X) = F W F*. The weights
            must not depend on `X`. The default is None.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Cosine(1.0).feature_map(np.zeros((1, 1))).values.tolist()
        [[1.0, 0.0]]
        """
        return None

    def _count_features(self, point: Array) -> int | None:
        """Return the number of features of `feature_map` at the (1, d) `point`, or None if there is no map."""
        features = self.feature_map(point)
        return None if features is None else len(features.weights)

    @property
    def feature_function(self) -> Callable[[Array], Any] | None:
        """The user's function that computes the feature values, which atoms with other weights may share."""
        return None

    def spectrum(self, dimension: int) -> Spectrum | None:
        """Declare a scalar atom as a sum of waves, monomials and spectral densities.

        Parameters
        ----------
        dimension : int
            The number of inputs.

        Returns
        -------
        tuple or None
            Pairs (piece, positive weight), where a piece is a `Mode`, `Density`, `Shell` or `Comb` from
            `rkspaces.kernels.spectrum`. The default is None.

        Examples
        --------
        >>> import rkspaces as rk
        >>> [(mode.frequency, weight) for mode, weight in rk.Cosine(2.0).spectrum(1)]
        [((2.0,), 0.5), ((-2.0,), 0.5)]
        """
        return None

    def get_lifting(self) -> Lifting | None:
        """Return the operator that maps the functions of another atom to those of this matrix-valued one.

        Returns
        -------
        Lifting or None
            The `kind` of operator, the `base` atom and any `maps`. The default is None.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.CurlFree(rk.Gaussian()).get_lifting().kind
        'gradient'
        """
        return None

    def state_space(self) -> StateSpace | None:
        """Declare the atom in one input as a Matern profile times a sum of waves.

        Returns
        -------
        StateSpace or None
            The `order` nu - 1/2 and the decay `rate` of the profile, and the `waves` as pairs (frequency, amplitude).
            The default is None.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Exponential(2.0).state_space()
        StateSpace(order=0, rate=0.5, waves=((0.0, 1.0),))
        """
        return None

    def brownian(self, low: float, high: float) -> Brownian | None:
        """Declare the atom on an interval as a Brownian motion plus a bilinear part.

        Parameters
        ----------
        low, high : float
            The ends of the interval.

        Returns
        -------
        Brownian or None
            The `rate` and the (2, 2) matrix `linear` with k(x, z) = rate min(u, v) + (1, u) linear (1, v)', where
            u = x - low and v = z - low. The default is None.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Wendland(4.0).brownian(0.0, 1.0).linear.tolist()
        [[1.0, -0.25], [-0.25, 0.0]]
        """
        return None

    def envelope(self, dimension: int) -> Envelope | None:
        """Declare the decay of a radial atom that decreases to 0.

        Parameters
        ----------
        dimension : int
            The number of inputs.

        Returns
        -------
        Envelope or None
            The (d,) `scales` of the inputs, the `profile` as a function of the scaled distance, and a
            `curvature_bound`. The default is None.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Exponential().envelope(1).profile(np.array([0.0, 1.0])).round(3).tolist()
        [1.0, 0.368]
        """
        return None

    def peak(self, low: Array, high: Array) -> Array | None:
        """Return a point at which k(x, x) is at least as large as anywhere in a box.

        The same must hold for each derivative that is taken equally in x and in z. The point may lie outside the box.

        Parameters
        ----------
        low, high : ndarray of shape (d,)
            The corners of the box.

        Returns
        -------
        ndarray of shape (d,) or None
            The point. By default it is the origin for a stationary atom, and None for any other.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Polynomial(2).peak(np.array([-3.0]), np.array([1.0])).tolist()
        [3.0]
        """
        return np.zeros(len(low)) if self.stationary else None

    @property
    def is_step(self) -> bool:
        """Whether the value is 1 where x >= z and 0 elsewhere."""
        return False

    @property
    def is_one(self) -> bool:
        """Whether the value is 1 everywhere."""
        return False

    # Bulk evaluation. These defaults call `tile` block by block; the compiled families override them.

    @property
    def thread_safe(self) -> bool:
        """Whether `tile` may run in several threads at once."""
        return False

    def fill_gram(self, X: Array, Z: Array | None, out: Array, lower: bool = False) -> None:
        """Write the Gram matrix to an array.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points, in C order, with n >= 1.
        Z : ndarray of shape (m, d) or None
            The centers, in C order. None stands for `X`.
        out : ndarray of shape (n b, m b)
            The destination, with contiguous rows.
        lower : bool, default False
            If true and `Z` is None, only the lower triangle needs to be written.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> out = np.empty((2, 2))
        >>> rk.Step().fill_gram(np.array([[0.0], [1.0]]), None, out)
        >>> out.tolist()
        [[1.0, 0.0], [1.0, 1.0]]
        """
        blocks.fill_by_blocks(self.tile, X, Z, out, lower=lower, hermitian=self.hermitian, thread_safe=self.thread_safe)

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        """Multiply the Gram matrix by a matrix, in working memory that does not grow with n and m.

        `Kernel.apply_gram` calls this method when no faster algorithm applies.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points, in C order.
        Z : ndarray of shape (m, d)
            The centers, in C order.
        V : ndarray of shape (m b, k), or (n b, k) with `adjoint`
            The right operand.
        adjoint : bool, default False
            If true, multiply by the conjugate transpose.

        Returns
        -------
        ndarray of shape (n b, k), or (m b, k) with `adjoint`
            The product.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> X = np.array([[0.0], [1.0]])
        >>> rk.Step().multiply_gram(X, X, np.ones((2, 1))).tolist()
        [[1.0], [2.0]]
        """
        if not adjoint:
            return blocks.multiply_by_blocks(self.tile, X, Z, V, real=self.real, thread_safe=self.thread_safe)

        def compute_adjoint_tile(centers: Array, points: Array) -> Array:
            return self.tile(points, centers).T.conj()

        return blocks.multiply_by_blocks(compute_adjoint_tile, Z, X, V, real=self.real, thread_safe=self.thread_safe)

    def _get_max_fused_order(self, dimension: int) -> int:
        """Return the total derivative order up to which `multiply_partials` stores no tiles."""
        return 0

    def multiply_partials(self, X: Array, Z: Array, V: Array, orders: Sequence[Order]) -> Array:
        """Compute ``partials(X, Z, orders) @ V`` in working memory that does not grow with n and m.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points, in C order.
        Z : ndarray of shape (m, d)
            The centers, in C order.
        V : ndarray of shape (m b, k)
            The right operand.
        orders : sequence of tuple
            The derivatives, as in `partials`.

        Returns
        -------
        ndarray of shape (len(orders), n b, k)
            The product with each derivative.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> X = np.array([[1.0], [2.0]])
        >>> rk.Polynomial(1).multiply_partials(X, X, np.ones((2, 1)), [((0,), ())]).tolist()
        [[[3.0], [3.0]]]
        """

        def compute_partials(points: Array, centers: Array) -> Array:
            return self.partials(points, centers, orders)

        return blocks.multiply_by_blocks(
            compute_partials, X, Z, V, real=self.real, thread_safe=self.thread_safe, stack_shape=(len(orders),)
        )

    def multiply_gradient(self, X: Array, Z: Array, V: Array) -> Array:
        """Compute the derivatives of ``tile(X, Z) @ V`` with respect to the evaluation point.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The evaluation points, in C order.
        Z : ndarray of shape (m, d)
            The centers, in C order.
        V : ndarray of shape (m b, k)
            The right operand.

        Returns
        -------
        ndarray of shape (d, n b, k)
            The derivative with respect to each input.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Polynomial(1).multiply_gradient(np.zeros((1, 2)), np.array([[3.0, 4.0]]), np.ones((1, 1))).tolist()
        [[[3.0]], [[4.0]]]
        """
        return self.multiply_partials(X, Z, V, [((axis,), ()) for axis in range(X.shape[1])])

    def compute_diagonal_blocks(self, X: Array) -> Array:
        """Compute the value at (x, x) for each point.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points, with n >= 1.

        Returns
        -------
        ndarray of shape (n, b, b)
            The values, possibly as a read-only view.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Polynomial(1).compute_diagonal_blocks(np.array([[2.0]])).tolist()
        [[[5.0]]]
        """
        width = self.width(X.shape[1])
        if self.stationary:
            return np.broadcast_to(self.tile(X[:1], X[:1]), (len(X), width, width))
        return blocks.compute_diagonal_by_blocks(self.tile, X, width)

    # The atom as a kernel

    def _list_column_uses(self, columns: tuple[int, ...], names: Labels) -> set[ColumnUse]:
        return set() if self.is_one else {ColumnUse(column, is_category=False) for column in columns}

    @property
    def summands(self) -> tuple[Term, ...]:
        """The single pair (atom, 1)."""
        return (Term(self, ONE),)

    @property
    def key(self) -> Hashable:
        """A hashable value that is equal for atoms of the same class with equal settings."""
        return build_key((type(self), *self.settings.values()))


@define_kernel
class Sum(Kernel):
    """A sum of terms (atom, matrix), which `+` and `*` return."""

    parts: tuple[Term, ...]

    def __post_init__(self) -> None:
        self._set_fields(parts=tuple(Term.from_values(atom, matrix) for atom, matrix in self.parts))
        self._check_matrix_orders()

    @classmethod
    def from_kernels(cls, first: Kernel, second: Kernel) -> Self:
        """Build the sum of two kernels, without converting their terms again."""
        total = cls.__new__(cls)
        total._set_fields(parts=first.summands + second.summands)
        total._set_fields(_matrix_orders=first._matrix_orders | second._matrix_orders)
        total._check_matrix_orders()
        return total

    def _check_matrix_orders(self) -> None:
        """Raise a ValueError if the matrices of two scalar atoms differ in their order."""
        orders = sorted(self._matrix_orders)
        if len(orders) > 1:
            raise ValueError(f"the terms have matrices of order {orders[0]} and {orders[1]}, which must be equal")

    @property
    def summands(self) -> tuple[Term, ...]:
        return self.parts

    def _bind_functions(self, point: Array) -> Self:
        parts = tuple(Term(atom._bind_functions(point), matrix) for atom, matrix in self.parts)
        is_unchanged = all(new.atom is old.atom for new, old in zip(parts, self.parts))
        return self if is_unchanged else type(self)(parts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_fields(**state)
        self.__post_init__()

    def __repr__(self) -> str:
        return " + ".join(map(_format_term, self.parts)) or "0"


@define_kernel
class Product(Atom):
    """The pointwise product of atoms, of which at most one is matrix-valued."""

    factors: tuple[Atom, ...]

    def _enumerate_factors(self) -> Iterable[tuple[str, Atom]]:
        """Pair each factor with the prefix of its parameter names."""
        return zip(build_prefixes("factor", len(self.factors)), self.factors)

    def _drop_factor(self, index: int) -> Atom:
        """Return the product of all factors except the one at `index`."""
        return _build_product(self.factors[:index] + self.factors[index + 1 :])

    def _bind_functions(self, point: Array) -> Self:
        factors = tuple(factor._bind_functions(point) for factor in self.factors)
        is_unchanged = all(new is old for new, old in zip(factors, self.factors))
        return self if is_unchanged else type(self)(factors)

    def _list_column_uses(self, columns: tuple[int, ...], names: Labels) -> set[ColumnUse]:
        return {use for factor in self.factors for use in factor._list_column_uses(columns, names)}

    def tile(self, X: Array, Z: Array) -> Array:
        if self.scalar:
            return reduce(np.multiply, (factor.tile(X, Z) for factor in self.factors))
        return self.partials(X, Z, [VALUE])[0]

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        factor_orders = _list_factor_orders(orders)
        first = _compute_partial_blocks(self.factors[0], X, Z, factor_orders)
        rest = _compute_partial_blocks(self._drop_factor(0), X, Z, factor_orders)
        values = np.array([sum(first[a] * rest[b] for a, b in split_order(order)) for order in orders])
        return values.reshape(len(orders), len(X) * self.width(X.shape[1]), -1)

    def pullback(self, X: Array, Z: Array, weights: Array, orders: Sequence[Order] = (VALUE,)) -> dict[str, Array]:
        factor_orders = _list_factor_orders(orders)
        width = self.width(X.shape[1])
        weight_blocks = weights.reshape(-1, len(X), width, len(Z), width)
        gradients: dict[str, Array] = {}
        for index, (prefix, factor) in enumerate(self._enumerate_factors()):
            if not factor.learnable:
                continue
            rest = _compute_partial_blocks(self._drop_factor(index), X, Z, factor_orders)
            weights_by_order = dict.fromkeys(factor_orders, np.zeros(()))
            for order, weight in zip(orders, weight_blocks):
                for factor_order, rest_order in split_order(order):
                    weights_by_order[factor_order] = weights_by_order[factor_order] + weight * rest[rest_order]
            stacked = np.array(list(weights_by_order.values()))
            factor_weights = stacked.sum(axis=(2, 4)) if factor.scalar else stacked.reshape(-1, *weights.shape[1:])
            factor_gradients = factor.pullback(X, Z, factor_weights, factor_orders)
            gradients |= {prefix + name: gradient for name, gradient in factor_gradients.items()}
        return gradients

    def _collect_named_values[V](self, get_values: Callable[[Atom], Mapping[str, V]]) -> dict[str, V]:
        """Merge the mappings that `get_values` returns for the factors, with the prefix of each factor."""
        return {
            prefix + name: value
            for prefix, factor in self._enumerate_factors()
            for name, value in get_values(factor).items()
        }

    @property
    def parameters(self) -> dict[str, Any]:
        return self._collect_named_values(lambda factor: factor.parameters)

    @property
    def learnable(self) -> ParameterRanges:
        return self._collect_named_values(lambda factor: factor.learnable)

    def get_length_scales(self) -> dict[str, LengthScale]:
        return self._collect_named_values(lambda factor: factor.get_length_scales())

    def with_parameters(self, **values: Any) -> Atom:
        self._check_parameter_names(values)
        named_factors = self._enumerate_factors()
        factors = [factor.with_parameters(**select_by_prefix(prefix, values)) for prefix, factor in named_factors]
        return Product(tuple(factors))

    @property
    def scalar(self) -> bool:
        return all(factor.scalar for factor in self.factors)

    def width(self, dimension: int) -> int:
        widths = [factor.width(dimension) for factor in self.factors]
        if math.prod(widths) > max(widths):
            raise ValueError("two factors of a product are matrix-valued, but all except one must be scalar")
        return max(widths)

    @property
    def is_repeatable(self) -> bool:
        return all(factor.is_repeatable for factor in self.factors)

    @property
    def real(self) -> bool:
        return all(factor.real for factor in self.factors)

    def conjugate(self) -> Atom | None:
        conjugates = [conjugate for factor in self.factors if (conjugate := factor.conjugate()) is not None]
        return Product(tuple(conjugates)) if len(conjugates) == len(self.factors) else None

    @property
    def hermitian(self) -> bool:
        return all(factor.hermitian for factor in self.factors)

    @property
    def stationary(self) -> bool:
        return all(factor.stationary for factor in self.factors)

    @property
    def thread_safe(self) -> bool:
        return all(factor.thread_safe for factor in self.factors)

    @property
    def differentiability(self) -> float:
        return min(factor.differentiability for factor in self.factors)

    def definite(self, dimension: int) -> bool | None:
        if any(factor.is_step for factor in self.factors):
            return False
        return all(factor.definite(dimension) for factor in self.factors) or None

    def strictly_definite(self, dimension: int) -> bool:
        # By the Schur product theorem, one strictly definite factor suffices if the others have a positive diagonal,
        # as scalar stationary ones do.
        other_factors = [factor for factor in self.factors if not factor.strictly_definite(dimension)]
        if len(other_factors) == len(self.factors):
            return False
        return all(factor.scalar and factor.stationary and factor.definite(dimension) for factor in other_factors)

    def check_domain(self, X: Array, name: str) -> None:
        for factor in self.factors:
            factor.check_domain(X, name)

    def _count_features(self, point: Array) -> int | None:
        total = 1
        for factor in self.factors:
            feature_count = factor._count_features(point)
            if feature_count is None:
                return None
            total *= feature_count
        return total if total <= MAX_FEATURE_COUNT else None

    def feature_map(self, X: Array) -> FeatureMap | None:
        if self._count_features(X[:1]) is None:
            return None
        n, d = X.shape
        values: Array = np.ones((n, 1, 1))
        weights: Array = np.ones((1, 1))
        for factor in self.factors:
            features = factor.feature_map(X)
            assert features is not None
            weights = np.kron(weights, features.weights)
            pairs = values[..., None] * features.values.reshape(n, factor.width(d), 1, len(features.weights))
            values = pairs.reshape(*pairs.shape[:2], len(weights))
        return FeatureMap(values.reshape(-1, len(weights)), weights)

    def spectrum(self, dimension: int) -> Spectrum | None:
        return multiply_spectra(factor.spectrum(dimension) for factor in self.factors)

    def state_space(self) -> StateSpace | None:
        forms = [form for factor in self.factors if (form := factor.state_space()) is not None]
        if len(forms) < len(self.factors):
            return None
        # A product of several Matern profiles is a Matern profile only if all of them are exponentials.
        damped_forms = [form for form in forms if form.rate]
        if len(damped_forms) > 1 and any(form.order for form in damped_forms):
            return None
        amplitudes: dict[float, float] = {}
        for waves in itertools.product(*(form.waves for form in forms)):
            frequency = math.fsum(frequency for frequency, _ in waves)
            amplitude = math.prod(amplitude for _, amplitude in waves)
            amplitudes[frequency] = amplitudes.get(frequency, 0.0) + amplitude
        order = sum(form.order for form in damped_forms)
        rate = sum(form.rate for form in damped_forms)
        return StateSpace(order, rate, tuple(amplitudes.items()))

    @property
    def key(self) -> Hashable:
        return Product, frozenset(Counter(factor.key for factor in self.factors).items())

    def __repr__(self) -> str:
        return " * ".join(map(repr, self.factors))


def check_is_kernel(kernel: Any, name: str = "kernel") -> Kernel:
    """Return the argument `kernel`, and raise a TypeError that calls it `name` if it is not a `Kernel`."""
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"{name} is {kernel!r}, but must be a kernel such as rk.Gaussian(1.0); wrap a function in rk.Custom"
        )
    return kernel


def find_category_columns(kernel: Kernel, dimension: int, *, exclusive: bool = False) -> list[int]:
    """Return the inputs that a `Categorical` reads; with `exclusive`, only those that nothing reads as a number."""
    if not kernel._has_labels:
        return []
    key = "column uses", dimension
    if key not in kernel._cache:
        kernel._cache[key] = kernel._list_column_uses(tuple(range(dimension)), None)
    uses = kernel._cache[key]
    return sorted(column for column, is_category in uses if is_category and not (exclusive and (column, False) in uses))


def is_numeric_column(kernel: Kernel, column: int, dimension: int) -> bool:
    """Return whether a part of `kernel` reads the input `column` as a number."""
    return ColumnUse(column, is_category=False) in kernel._list_column_uses(tuple(range(dimension)), None)


def bind_names(kernel: Kernel, columns: Labels, output_names: Labels, dimension: int) -> Kernel:
    """Return `kernel` as `bind_table` does for data with these names and `dimension` inputs."""
    return kernel._bind_labels(DataLabels(columns, output_names, ((),) * dimension)) if kernel._has_labels else kernel


def build_kernel(terms: Sequence[Term]) -> Kernel:
    """Return the sum of the `terms`, or the atom itself if there is one term of amplitude 1."""
    if len(terms) == 1 and terms[0].has_unit_amplitude:
        return terms[0].atom
    return Sum(tuple(terms))


def build_key(value: Any) -> Hashable:
    """Return a hashable value that is equal for equal settings. A function is equal only to itself."""
    match value:
        case Kernel():
            return value.key
        case np.ndarray():
            return value.shape, tuple(value.ravel().tolist())
        case tuple() | list():
            return tuple(map(build_key, value))
    return value if isinstance(value, Hashable) else id(value)


def _contains_labels(setting: Any) -> bool:
    """Test whether a constructor argument is or holds a labeled array, or a kernel that has labels."""
    match setting:
        case tuple():
            return any(map(_contains_labels, setting))
        case Kernel():
            return setting._has_labels
    return isinstance(setting, LabeledArray)


def _bind_setting(setting: Any, name: str, labels: DataLabels) -> Any:
    """Return the constructor argument `name` with each labeled array and kernel in it matched to `labels`."""
    match setting:
        case Term(atom, matrix):
            return Term(atom._bind_labels(labels), _bind_setting(matrix, "the kernel's matrix", labels))
        case tuple():
            return tuple(_bind_setting(item, name, labels) for item in setting)
        case Kernel():
            return setting._bind_labels(labels)
        case LabeledArray():
            return setting.reorder_entries(labels, name)
    return setting


def _check_out(out: Any, shape: tuple[int, int], dtype: np.dtype[Any], X: Array, Z: Array | None) -> None:
    """Raise a ValueError unless `out` can receive the Gram matrix of `X` and `Z`."""
    if not (isinstance(out, np.ndarray) and out.shape == shape and out.dtype == dtype and out.flags.carray):
        raise ValueError(f"out must be a writable {dtype} array of shape {shape} in C order")
    if np.may_share_memory(out, X) or (Z is not None and np.may_share_memory(out, Z)):
        raise ValueError("out must not share memory with X or Z")


def _has_complex_term(terms: Sequence[Term]) -> bool:
    """Test whether any atom or matrix is complex."""
    return any(not atom.real or matrix.dtype.kind == "c" for atom, matrix in terms)


def _format_term(term: Term) -> str:
    """Format a `term` as the expression that builds it."""
    if term.has_unit_amplitude:
        return repr(term.atom)
    if term.matrix.ndim:
        return f"{term.atom!r} * {format_setting(term.matrix)}"
    return f"{format_setting(term.matrix)} * {term.atom!r}"


def _multiply_kernels(first: Kernel, second: Kernel) -> Kernel:
    """Expand the product of two kernels into terms."""
    if not (first.is_scalar or second.is_scalar):
        raise ValueError("both kernels are matrix-valued, but one factor of a product must be scalar")
    first_count = len(first.summands)
    second_count = len(second.summands)
    if min(first_count, second_count) > 1 and first_count * second_count > MAX_EXPANDED_TERM_COUNT:
        raise ValueError(
            f"the product of sums of {first_count:,} and {second_count:,} terms has {first_count * second_count:,} "
            f"terms, but the maximum is {MAX_EXPANDED_TERM_COUNT:,}; to keep it factored, multiply the Gram matrices "
            "of the sums in the function of an rk.Custom"
        )
    pairs = itertools.product(first.summands, second.summands)
    terms = [Term(_multiply_atoms(a.atom, b.atom), multiply_term_matrices(a.matrix, b.matrix)) for a, b in pairs]
    return build_kernel(terms)


def _multiply_atoms(first: Atom, second: Atom) -> Atom:
    """Return the product of two atoms, with nested products flattened and constant factors dropped."""
    factors = _get_factors(first) + _get_factors(second)
    varying_factors = tuple(factor for factor in factors if not factor.is_one)
    return _build_product(varying_factors or factors[:1])


def _get_factors(atom: Atom) -> tuple[Atom, ...]:
    """Return the factors of a product, or any other `atom` as its only factor."""
    return atom.factors if isinstance(atom, Product) else (atom,)


def _build_product(factors: tuple[Atom, ...]) -> Atom:
    """Return the product of the `factors`, or a single factor itself."""
    return factors[0] if len(factors) == 1 else Product(factors)


def _list_factor_orders(orders: Sequence[Order]) -> list[Order]:
    """List the derivatives of a factor that the Leibniz rule needs for the `orders` of a product."""
    return sorted({factor_order for order in orders for factor_order, _ in split_order(order)})


def _compute_partial_blocks(atom: Atom, X: Array, Z: Array, orders: Sequence[Order]) -> dict[Order, Array]:
    """Return each derivative of `atom` as (n, b, m, b), so that scalar and matrix-valued factors broadcast."""
    width = atom.width(X.shape[1])
    values = atom.partials(X, Z, orders).reshape(-1, len(X), width, len(Z), width)
    return dict(zip(orders, values))
