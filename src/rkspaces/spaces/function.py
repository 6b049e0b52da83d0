"""The kernel expansion f(x) = sum_j K(x, z_j) c_j + b, which the functions of all spaces have in common."""

import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from .._progress import track_items
from .._resources import split_range
from ..data.alignment import encode_inputs
from ..data.containers import compute_jointly, is_dask_array
from ..data.conversion import (
    convert_finite,
    convert_per_output,
    convert_points,
    convert_queries,
    copy_readonly,
    get_date_columns,
)
from ..data.dask import map_rows
from ..data.duplicates import find_unique_rows, has_distinct_rows
from ..data.labels import (
    Labels,
    check_label_fields,
    check_labels_equal,
    check_row_indexes,
    find_label_order,
    get_column_labels,
    get_output_names,
)
from ..data.problem import get_label_fields
from ..kernels.base import Kernel, check_is_kernel
from ..kernels.multipole import select_product_kernel
from ..records import Array, Report, Storable
from ..storage import load_model, save_model

MIN_QUERY_BLOCK_SIZE = 1 << 16
"""Functions are evaluated at this number of points at a time, which bounds the temporary memory."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Function(Storable):
    """Represent an immutable kernel expansion ``f(x) = sum_j K(x, z_j) c_j + b``.

    Obtain one from a space's ``fit``, ``interpolate`` or ``function``, or from `load`. Call it to evaluate it.
    Functions of one space can be added, subtracted and scaled. The fields are the whole model: they are what is saved
    and pickled.

    Parameters
    ----------
    kernel : Kernel
        The kernel K.
    centers : ndarray of shape (n_centers, n_inputs)
        The points z_j.
    coef : ndarray of shape (n_centers, n_outputs)
        The coefficients c_j.
    intercept : ndarray of shape (n_outputs,)
        The constant b.
    support : ndarray of shape (n_centers,), optional
        For a fit, the row of each center in ``X``, or in ``centers=`` if that was given.
    reg : float, optional
        The regularization strength of the fit.
    report : Report, optional
        The objective, duality gap and solver of the fit.
    flat : bool, default=False
        Whether predictions drop the output axis, as they do for a one-dimensional ``Y``.
    columns : tuple, optional
        The column labels that a table of queries must have.
    output_names : tuple, optional
        The column labels of ``Y``, by which later per-output arguments are matched.
    date_columns : tuple of int, default=()
        The indices of the inputs that were given as dates.

    Examples
    --------
    >>> import rkspaces as rk
    >>> f = rk.RKHS(rk.Gaussian()).function([0.0, 1.0], [1.0, -1.0])
    >>> (2 * f)([0.0, 0.5]).round(3)
    array([0.787, 0.   ])
    """

    kernel: Kernel
    centers: Array
    coef: Array
    intercept: Array
    support: Array | None = None
    reg: float | None = None
    report: Report | None = None
    flat: bool = False
    columns: Labels = None
    output_names: Labels = None
    date_columns: tuple[int, ...] = ()

    space_fields: ClassVar[tuple[str, ...]] = ("kernel",)
    """The fields that identify the space of the function."""

    __array_ufunc__ = None

    def __post_init__(self) -> None:
        """Make the arrays read-only. An array that does not own its memory is copied first."""
        for name, value in list(vars(self).items()):
            if not isinstance(value, np.ndarray):
                continue
            if value.flags.owndata and value.flags.c_contiguous:
                value.flags.writeable = False
            else:
                object.__setattr__(self, name, copy_readonly(value))

    @classmethod
    def from_arguments(
        cls, kernel: Kernel, centers: ArrayLike, coef: ArrayLike, intercept: Any = None, **other_fields: Any
    ) -> Self:
        """Check and copy an expansion that is given in any container.

        Parameters
        ----------
        kernel : Kernel
            The kernel K.
        centers : array-like of shape (n_centers, n_inputs) or (n_centers,)
            The points z_j.
        coef : array-like of shape (n_centers, n_outputs) or (n_centers,)
            The coefficients c_j.
        intercept : float or array-like of shape (n_outputs,), optional
            The constant b, matched by name to the columns of `coef` if both have names. Zero by default.
        **other_fields : dict
            Further fields of the class, which are not checked.

        Returns
        -------
        Function
            An instance of this class, without a `report`.

        Raises
        ------
        ValueError
            If a value is not finite, or the shapes or row indexes disagree.

        Notes
        -----
        The cost is linear in the size of the arguments.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHSFunction.from_arguments(rk.Gaussian(), [0.0], [2.0], 1.0)([0.0])
        array([3.])
        """
        centers, coef = compute_jointly(centers, coef)
        kernel, centers = kernel.bind_table(centers, coef)
        points = convert_points(centers, "centers", allow_empty=True)
        values = convert_finite(coef, "coef")
        if values.ndim not in (1, 2) or len(values) != len(points) or 0 in values.shape[1:]:
            raise ValueError(f"coef has shape {values.shape}, but must be ({len(points)}, T) or ({len(points)},)")
        check_row_indexes({"centers": centers, "coef": coef})
        flat = values.ndim == 1
        if flat:
            values = values[:, None]
        output_count = values.shape[1]
        output_names = get_output_names(coef)
        constants = convert_per_output(0.0 if intercept is None else intercept, "intercept", output_names)
        if constants.shape not in ((), (output_count,)):
            raise ValueError(f"intercept has shape {constants.shape}, but must be a number or ({output_count},)")
        constants = convert_finite(constants, "intercept")
        kernel = kernel.bind_inputs(points, "centers")
        kernel.check_outputs(output_count, points.shape[1])
        return cls(
            kernel=kernel,
            centers=points,
            coef=values,
            intercept=np.broadcast_to(constants, output_count),
            flat=flat,
            columns=get_column_labels(centers),
            output_names=output_names,
            date_columns=get_date_columns(centers),
            **other_fields,
        )

    def check_fields(self) -> None:
        """Check that the fields are consistent, as `load` does for every model file.

        Raises
        ------
        ValueError
            If a field has an invalid type, shape or value.

        Notes
        -----
        The cost is linear in the size of the fields.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHS(rk.Gaussian()).function([0.0], [1.0]).check_fields()
        """
        reference = Function.from_arguments(check_is_kernel(self.kernel), self.centers, self.coef, self.intercept)
        for name in "centers", "coef", "intercept":
            actual = getattr(self, name)
            expected = getattr(reference, name)
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise ValueError(
                    f"{name} is {actual.dtype} {actual.shape}, but must be {expected.dtype} {expected.shape}"
                )
        check_label_fields(
            self.columns, self.output_names, self.date_columns, self.centers.shape[1], len(self.intercept)
        )

    def convert_queries(self, X: ArrayLike) -> Array:
        """Check and convert points at which the function can be evaluated.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_inputs) or (n_queries,)
            The points, in any container.

        Returns
        -------
        ndarray of shape (n_queries, n_inputs)
            The points as a read-only float64 array.

        Raises
        ------
        ValueError
            If `X` has other columns than the function, or a point is not finite or outside the kernel's domain.

        Notes
        -----
        The cost is linear in the size of `X`.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHS(rk.Gaussian()).function([0.0], [1.0]).convert_queries([1, 2]).shape
        (2, 1)
        """
        X = encode_inputs(X, self)
        points = convert_points(X, dimension=self.centers.shape[1], columns=self.columns, allow_empty=True)
        self.kernel.check_points(points)
        return points

    def evaluate(self, points: Array) -> Array:
        """Compute the values at points that are already checked.

        Parameters
        ----------
        points : ndarray of shape (n_queries, n_inputs)
            A result of `convert_queries`.

        Returns
        -------
        ndarray of shape (n_queries, n_outputs)
            The values, with the output axis even if the function is `flat`.

        Notes
        -----
        The cost is O(n_queries n_centers), in memory that does not grow with either.

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Gaussian()).function([0.0], [2.0])
        >>> f.evaluate(f.convert_queries([0.0]))
        array([[2.]])
        """
        dtype = np.result_type(self.kernel.dtype, self.coef, self.intercept)
        values = np.empty((len(points), len(self.intercept)), dtype)
        for rows in self._split_queries(points):
            kernel = select_product_kernel(self.kernel, points[rows], self.centers)
            np.add(kernel.apply_gram(points[rows], self.centers, self.coef), self.intercept, out=values[rows])
        return values

    def differentiate(self, points: Array) -> Array:
        """Compute the first derivatives at points that are already checked.

        Parameters
        ----------
        points : ndarray of shape (n_queries, n_inputs)
            A result of `convert_queries`.

        Returns
        -------
        ndarray of shape (n_queries, n_outputs, n_inputs)
            The derivatives, with the output axis even if the function is `flat`.

        Notes
        -----
        The cost is O(n_queries n_centers n_inputs).

        Examples
        --------
        >>> import rkspaces as rk
        >>> f = rk.RKHS(rk.Gaussian()).function([0.0], [1.0])
        >>> f.differentiate(f.convert_queries([1.0])).round(3)
        array([[[-0.607]]])
        """
        if len(points) <= MIN_QUERY_BLOCK_SIZE:
            kernel = select_product_kernel(self.kernel, points, self.centers)
            return kernel.compute_jacobian(points, self.centers, self.coef)
        dtype = np.result_type(self.kernel.dtype, self.coef)
        derivatives = np.empty((len(points), len(self.intercept), points.shape[1]), dtype)
        for rows in self._split_queries(points):
            kernel = select_product_kernel(self.kernel, points[rows], self.centers)
            derivatives[rows] = kernel.compute_jacobian(points[rows], self.centers, self.coef)
        return derivatives

    def __call__(self, X: ArrayLike) -> Array:
        """Evaluate the function.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_inputs) or (n_queries,)
            The points. A Dask array gives a lazy result.

        Returns
        -------
        ndarray of shape (n_queries, n_outputs) or (n_queries,)
            The values, with the dimensions of the fitted ``Y``. An entirely empty row of a table gives NaN.

        Raises
        ------
        ValueError
            If `X` has other columns than the function, or a point is not finite or outside the kernel's domain.

        Notes
        -----
        The cost is O(n_queries n_centers), in memory that does not grow with either.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHS(rk.Gaussian()).function([0.0], [2.0])([0.0, 1.0]).round(3)
        array([2.   , 1.213])
        """
        if is_dask_array(X):
            return map_rows(self._drop_fit(), X)
        return self._map_queries(self.evaluate, X)

    def jacobian(self, X: ArrayLike) -> Array:
        """Compute the derivative of each output with respect to each input.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_inputs) or (n_queries,)
            The points. A Dask array gives a lazy result.

        Returns
        -------
        ndarray of shape (n_queries, n_outputs, n_inputs) or (n_queries, n_inputs)
            The derivatives, without the output axis if the fitted ``Y`` was one-dimensional.

        Raises
        ------
        ValueError
            If `X` is invalid for this function, or the kernel has no derivative.

        Notes
        -----
        The cost is O(n_queries n_centers n_inputs).

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.RKHS(rk.Gaussian()).function([0.0], [1.0]).jacobian([1.0]).round(3)
        array([[-0.607]])
        """
        if is_dask_array(X):
            return map_rows(self._drop_fit().jacobian, X)
        return self._map_queries(self.differentiate, X)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the function to one file, atomically, for `load`.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.

        Raises
        ------
        ValueError
            If the function holds Python code, as a `Custom` kernel does.
        OSError
            If the file cannot be written. An existing file is then unchanged.

        Notes
        -----
        The cost and the file size are linear in the size of the fields. An exact ridge fit contains its training data.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> import rkspaces as rk
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "model.rks")
        ...     rk.RKHS(rk.Gaussian()).function([0.0], [2.0]).save(path)
        ...     path.exists()
        True
        """
        save_model(self, path)

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, Function):
            return NotImplemented
        other = self._align_operand(other)
        centers, coef = merge_centers(np.vstack([self.centers, other.centers]), np.vstack([self.coef, other.coef]))
        return self._build_expansion(centers, coef, self.intercept + other.intercept)

    def __mul__(self, number: complex) -> Self:
        if not isinstance(number, numbers.Complex):
            return NotImplemented
        factor = convert_finite(number, "the factor")
        return self._build_expansion(self.centers, self.coef * factor, self.intercept * factor)

    __rmul__ = __mul__

    def __truediv__(self, number: complex) -> Self:
        return self * (1 / number)

    def __neg__(self) -> Self:
        return self * -1.0

    def __sub__(self, other: Self) -> Self:
        return self + -other if isinstance(other, Function) else NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.init}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __repr__(self) -> str:
        center_count, input_count = self.centers.shape
        details = [f"{center_count} centers, {input_count} -> {len(self.intercept)}"]
        details += [f"{name}={getattr(self, name)!r}" for name in self.space_fields]
        if self.reg is not None:
            details.append(f"reg={self.reg:.4g}")
        if self.report is not None:
            if self.report.gap is not None:
                details.append(f"gap={self.report.gap:.1e}")
            details.append(f"solver={self.report.solver!r}")
            if not self.report.converged:
                details.append("NOT CONVERGED")
        return f"<{type(self).__name__}: {', '.join(details)}>"

    def _map_queries(self, compute: Callable[[Array], Array], X: ArrayLike) -> Array:
        """Apply `compute` to the checked points of `X`, and return a row for each row of `X`."""
        queries = convert_queries(encode_inputs(X, self), dimension=self.centers.shape[1], columns=self.columns)
        self.kernel.check_points(queries.points)
        return queries.expand_rows(self._restore_shape(compute(queries.points)))

    def _restore_shape(self, values: Array) -> Array:
        """Drop the output axis, which is the second, if the fitted Y had none."""
        return values[:, 0] if self.flat else values

    def _split_queries(self, points: Array) -> Iterable[slice]:
        """Return blocks of queries. Each is as long as the centers, all of which a one-dimensional sweep visits."""
        block_size = max(MIN_QUERY_BLOCK_SIZE, len(self.centers))
        return track_items(split_range(len(points), block_size), "Predicting")

    def _build_expansion(self, centers: Array, coef: Array, intercept: Array) -> Self:
        """Build a function with the space and the labels of this one, and no fit."""
        space = {name: getattr(self, name) for name in self.space_fields}
        return type(self)(centers=centers, coef=coef, intercept=intercept, **space, **get_label_fields(self))

    def _drop_fit(self) -> Self:
        """Return the bare expansion, which is all that a Dask worker needs."""
        return self * 1.0

    def _permute_outputs(self, order: list[int]) -> Self:
        """Return the bare expansion with its outputs in this `order`, for a scalar kernel."""
        permuted = self._build_expansion(self.centers, self.coef[:, order], self.intercept[order])
        return replace(permuted, output_names=None)

    def _align_operand(self, other: Self) -> Self:
        """Check that `other` lies in the same space, and return it with its outputs in the order of this function."""
        if type(self) is not type(other):
            raise ValueError(f"a {type(self).__name__} and a {type(other).__name__} lie in different spaces")
        for name in self.space_fields:
            value = getattr(self, name)
            other_value = getattr(other, name)
            if value != other_value:
                raise ValueError(f"the functions lie in different spaces: {name} is {value!r} and {other_value!r}")
        shape, other_shape = ((f.centers.shape[1], f.coef.shape[1]) for f in (self, other))
        if shape != other_shape:
            raise ValueError(f"the functions have {shape} and {other_shape} (inputs, outputs), which must agree")
        check_labels_equal(other.columns, self.columns, "the second function")
        if len(self.intercept) == 1:
            return other
        order = find_label_order(other.output_names, self.output_names, "the second function")
        if order is None:
            return other
        if not self.kernel.is_scalar:
            raise ValueError(
                f"the functions have the outputs {self.output_names} and {other.output_names}, which must be in the "
                "same order for a matrix-valued kernel"
            )
        return other._permute_outputs(order)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a function that `Function.save` wrote, in this version or an earlier one.

    Parameters
    ----------
    path : str or path-like
        The model file. No code in it is run.

    Returns
    -------
    Function
        The function, of the class that was saved.

    Raises
    ------
    ValueError
        If the file is not a model file, is damaged, or has a newer format.
    OSError
        If the file cannot be opened.

    Notes
    -----
    The cost is linear in the file size. A ridge fit factorizes its system again when it first needs it.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import rkspaces as rk
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "model.rks")
    ...     rk.RKHS(rk.Gaussian()).function([0.0], [2.0]).save(path)
    ...     rk.load(path)([0.0])
    array([2.])
    """
    return load_model(path, Function)


def merge_centers(centers: Array, coef: Array) -> tuple[Array, Array]:
    """Return the same expansion with distinct centers and without zero rows."""
    if not has_distinct_rows(centers, len(centers)):
        first_rows, inverse = find_unique_rows(centers)
        merged = np.zeros((len(first_rows), coef.shape[1]), coef.dtype)
        np.add.at(merged, inverse, coef)
        centers = centers[first_rows]
        coef = merged
    if coef.all():
        return centers, coef
    nonzero_mask = coef.any(axis=1)
    return centers[nonzero_mask], coef[nonzero_mask]


@dataclass(frozen=True, eq=False, repr=False)
class Path[Fit: Function](Sequence[Fit]):
    """Hold the fits of one data set along a regularization path, as a sequence.

    Parameters
    ----------
    fits : tuple of Function
        The fits, in descending order of ``reg``.

    Examples
    --------
    >>> import rkspaces as rk
    >>> path = rk.RKHS(rk.Gaussian()).path([0.0, 1.0, 2.0], [1.0, 0.0, 1.0], [0.01, 1.0])
    >>> path.regs
    array([1.  , 0.01])
    >>> path[-1].reg
    0.01
    """

    fits: tuple[Fit, ...]

    @property
    def regs(self) -> Array:
        """The value of ``reg`` of each fit."""
        return np.array([fit.reg for fit in self.fits], float)

    def __len__(self) -> int:
        return len(self.fits)

    def __iter__(self) -> Iterator[Fit]:
        return iter(self.fits)

    @overload
    def __getitem__(self, index: int) -> Fit: ...
    @overload
    def __getitem__(self, index: slice) -> Path[Fit]: ...
    def __getitem__(self, index: int | slice) -> Fit | Path[Fit]:
        return Path(self.fits[index]) if isinstance(index, slice) else self.fits[index]

    def __repr__(self) -> str:
        reg_range = f", reg from {self.regs[0]:.4g} to {self.regs[-1]:.4g}" if self.fits else ""
        return f"<Path: {len(self)} fits{reg_range}>"
