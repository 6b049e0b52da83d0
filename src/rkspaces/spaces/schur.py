"""The inverse of a Gram matrix under insertion and deletion of points."""

from collections.abc import Callable
from copy import deepcopy
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._checks import check_number
from .._resources import require_memory
from ..data.conversion import convert_finite, convert_points, copy_readonly
from ..data.labels import Labels, find_label_order, get_column_labels
from ..factorizations.incremental import UpdatableCholesky, UpdatableFactorization, UpdatableQR, is_invertible
from ..kernels.base import Kernel, check_is_kernel
from ..kernels.labeled import LabeledMatrix
from ..kernels.matrices import ONE
from ..records import Array, IllConditionedError
from ..solvers.centers.pivoting import is_known_definite

MIN_POINT_GROWTH = 64
"""The point buffer grows by at least this number of rows, so that single appends rarely copy it."""


class SchurInverse:
    """Maintain the inverse of ``K(points) + shift * I`` while points are appended and removed.

    Parameters
    ----------
    kernel : Kernel
        Any kernel. It need be neither symmetric nor positive definite.
    shift : float, default=0.0
        Non-negative value added to the diagonal of the Gram matrix.
    tol : float, default=0.0
        A point is dependent if its pivot (its Schur complement) is rounding error, or is below `tol` times the
        kernel's value at the point. It must lie in [0, 1).

    Raises
    ------
    ValueError
        If `shift` or `tol` is out of range.

    Notes
    -----
    Appending or removing one of n points costs O(n²) for a scalar kernel and for ``k * A``, and O(n² T³) otherwise.
    A call that raises changes nothing. Calls from several threads are serialized.

    Examples
    --------
    >>> import rkspaces as rk
    >>> inverse = rk.SchurInverse(rk.Exponential())
    >>> inverse.append([0.0, 1.0, 2.0])
    >>> inverse.remove(1)
    >>> inverse.solve([1.0, 1.0]).round(3)
    array([0.881, 0.881])
    """

    def __init__(self, kernel: Kernel, *, shift: float = 0.0, tol: float = 0.0) -> None:
        self._kernel = check_is_kernel(kernel)
        self._shift = check_number(shift, "shift", ends="[)")
        self._tol = check_number(tol, "tol", 0, 1, "[)")
        self._factor: UpdatableFactorization | None = None
        self._output_matrix = ONE
        self._points = np.empty((0, 0))
        self._point_count = 0
        self._columns: Labels = None
        self._output_names = _get_output_names(self._kernel)
        self._lock = RLock()

    @property
    def kernel(self) -> Kernel:
        """The kernel."""
        return self._kernel

    @property
    def points(self) -> Array:
        """A copy of the (n, d) points, in the order of the matrix."""
        with self._lock:
            return copy_readonly(self._points[: self._point_count])

    def __len__(self) -> int:
        return self._point_count

    def __copy__(self) -> SchurInverse:
        return deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = {name: value for name, value in vars(self).items() if name != "_lock"}
            return state | {"_factor": deepcopy(self._factor), "_points": self._points.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=RLock())

    def __repr__(self) -> str:
        return f"<SchurInverse: {self._point_count} points, kernel={self._kernel!r}>"

    def append(self, X: ArrayLike) -> None:
        """Append points after the existing ones.

        Parameters
        ----------
        X : array-like of shape (m, d) or (m,)
            The new points.

        Raises
        ------
        IllConditionedError
            If a new point is linearly dependent on the earlier ones. No point is appended then.
        ValueError
            If `X` is not finite, or its columns differ from those of the existing points.

        Notes
        -----
        The cost is O(m (n + m)²) for n existing points.

        Examples
        --------
        >>> import rkspaces as rk
        >>> inverse = rk.SchurInverse(rk.Gaussian())
        >>> inverse.append([[0.0, 0.0], [1.0, 0.5]])
        >>> len(inverse)
        2
        """
        with self._lock:
            is_first = self._factor is None
            if is_first:
                dimension = None
                kernel, X = self._kernel.bind_table(X)
            else:
                dimension = self._points.shape[1]
                kernel = self._kernel
                X = kernel.encode_categories(X, dimension)
            new_points = convert_points(X, dimension=dimension, columns=self._columns, allow_empty=True)
            if not len(new_points):
                return
            kernel = kernel.bind_inputs(new_points)
            if self._factor is None:
                factor, output_matrix = self._create_factor(kernel, new_points.shape[1])
            else:
                factor = self._factor
                output_matrix = self._output_matrix
            buffer = self._extend_buffer(new_points)
            points = buffer[: self._point_count + len(new_points)]
            dependent_row = self._apply_update(factor.append_points, points, len(new_points))
            if dependent_row is not None:
                message = _format_dependence_error(points, self._point_count, dependent_row // factor.width)
                raise IllConditionedError(message)
            self._kernel = kernel
            self._factor = factor
            self._output_matrix = output_matrix
            self._points = buffer
            self._point_count = len(points)
            if is_first:
                self._columns = get_column_labels(X)

    def remove(self, index: ArrayLike) -> None:
        """Remove points, as `numpy.delete` would.

        Parameters
        ----------
        index : int, array-like of int, or bool mask of shape (n,)
            The points to remove. The indices of later points decrease.

        Raises
        ------
        IndexError
            If an index is out of range.
        IllConditionedError
            If the Gram matrix of the remaining points is singular, which needs an indefinite kernel.

        Notes
        -----
        The cost is O(n²) for each removed point.

        Examples
        --------
        >>> import rkspaces as rk
        >>> inverse = rk.SchurInverse(rk.Gaussian())
        >>> inverse.append([0.0, 1.0, 2.0])
        >>> inverse.remove([0, -1])
        >>> inverse.points
        array([[1.]])
        """
        with self._lock:
            indices = self._convert_indices(index)
            if not indices or self._factor is None:
                return
            width = self._factor.width
            remaining = np.delete(self._points[: self._point_count], indices, axis=0)
            rows = [point * width + output for point in indices for output in range(width)]
            singular_row = self._apply_update(self._factor.remove_rows, rows, remaining)
            if singular_row is not None:
                point = singular_row // width
                raise IllConditionedError(
                    f"without point {point}, at {self._points[point].tolist()}, the Gram matrix is singular, "
                    "so nothing was removed; remove it together with another point"
                )
            self._points[: len(remaining)] = remaining
            self._point_count = len(remaining)

    def solve(self, Y: ArrayLike) -> Array:
        """Compute the coefficients of the interpolant of `Y`.

        Parameters
        ----------
        Y : array-like of shape (n, T), (n, T, k), (n * T,) or (n * T, k)
            One or k right-hand sides. In the flat forms, output t of point i is row ``i * T + t``.

        Returns
        -------
        ndarray
            The coefficients, in the shape of `Y`.

        Raises
        ------
        ValueError
            If `Y` is not finite or has none of these shapes.

        Notes
        -----
        The cost is O(n²) for each column.

        Examples
        --------
        >>> import rkspaces as rk
        >>> inverse = rk.SchurInverse(rk.Gaussian(), shift=1.0)
        >>> inverse.append([0.0])
        >>> inverse.solve([[4.0, 6.0]]).round(12)
        array([[2., 3.]])
        """
        rhs = convert_finite(Y, "Y")
        labels = get_column_labels(Y)
        if len(labels or ()) == len(self._output_names or ()):
            order = find_label_order(labels, self._output_names, "Y")
            if order is not None:
                return self._solve_array(rhs[:, order])[:, np.argsort(order)]
        return self._solve_array(rhs)

    def _solve_array(self, rhs: Array) -> Array:
        """Solve for a finite `rhs` whose outputs have the order of the kernel."""
        with self._lock:
            factor = self._factor
            point_count = self._point_count
            if factor is None or not point_count:
                if rhs.shape[:1] != (0,):
                    raise ValueError(f"Y has shape {rhs.shape}, but there are no points yet")
                return rhs.copy()
            blocks = self._split_rhs(rhs, factor.width)
            columns = np.array(blocks.swapaxes(1, 2), np.result_type(rhs, factor.dtype), order="C")
            columns = columns.reshape(point_count * factor.width, -1)
            solution = factor.solve_system(columns.view(factor.dtype)).view(columns.dtype)
        solution = solution.reshape(point_count, factor.width, blocks.shape[1], -1)
        if self._output_matrix.ndim:
            solution = np.linalg.inv(self._output_matrix) @ solution
        else:
            solution = solution / self._output_matrix
        return self._cast_result(solution.swapaxes(1, 2).reshape(rhs.shape), rhs)

    def inverse(self) -> Array:
        """Compute the inverse of the shifted Gram matrix.

        Returns
        -------
        ndarray of shape (n * T, n * T)
            A new array, in which output t of point i is row ``i * T + t``.

        Raises
        ------
        MemoryError
            If the inverse exceeds the memory limit.

        Notes
        -----
        The cost is O(n³). `solve` is cheaper and more accurate.

        Examples
        --------
        >>> import rkspaces as rk
        >>> inverse = rk.SchurInverse(rk.Gaussian(), shift=3.0)
        >>> inverse.append([0.0])
        >>> inverse.inverse()
        array([[0.25]])
        """
        with self._lock:
            point_count = self._point_count
            if self._factor is None or not point_count:
                return np.empty((0, 0), self._kernel.dtype)
            width = self._factor.width
            order = self._factor.order * len(np.atleast_1d(self._output_matrix))
            require_memory(self._kernel.dtype.itemsize * order**2, f"an inverse of order {order:,}", "use solve")
            inverse = self._factor.compute_inverse()
        if self._output_matrix.ndim or self._output_matrix != 1:
            output_inverse = np.linalg.inv(np.atleast_2d(self._output_matrix))
            blocks = inverse.reshape(point_count, 1, width, point_count, 1, width)
            inverse = blocks * output_inverse[:, None, None, :, None]
        return self._cast_result(inverse.reshape(order, order))

    def slogdet(self) -> tuple[complex, float]:
        """Compute the determinant of the shifted Gram matrix, as `numpy.linalg.slogdet` does.

        Returns
        -------
        sign : float or complex
            The sign or phase of the determinant.
        logabsdet : float
            The natural logarithm of its absolute value.

        Notes
        -----
        The cost is O(n).

        Examples
        --------
        >>> import rkspaces as rk
        >>> inverse = rk.SchurInverse(rk.Gaussian())
        >>> inverse.append([0.0])
        >>> inverse.slogdet()
        (1.0, 0.0)
        """
        with self._lock:
            if self._factor is None or not self._point_count:
                return 1.0, 0.0
            factor_order = self._factor.order
            factor_sign, factor_logdet = self._factor.compute_signed_log_determinant()
        output_matrix = np.atleast_2d(self._output_matrix)
        output_sign, output_logdet = np.linalg.slogdet(output_matrix)
        sign = factor_sign ** len(output_matrix) * output_sign**factor_order
        logdet = len(output_matrix) * factor_logdet + factor_order * output_logdet
        return self._cast_result(np.asarray(sign)).item(), float(logdet)

    def _create_factor(self, kernel: Kernel, dimension: int) -> tuple[UpdatableFactorization, Array]:
        """Return an empty factor of a kernel k, and the matrix A for which the whole kernel is kron(A, k)."""
        separable_form = None if self._shift else kernel.split_separable()
        kernel, output_matrix = separable_form or (kernel, ONE)
        if separable_form and len(kernel.terms) == 1 and not kernel.terms[0].matrix.ndim:
            term = kernel.terms[0]
            kernel = term.atom
            output_matrix = output_matrix * term.matrix
        if output_matrix.ndim and not is_invertible(output_matrix):
            raise IllConditionedError(
                "the kernel's output matrix is singular, so every point is dependent; pass shift > 0"
            )
        factor_class = UpdatableCholesky if is_known_definite(kernel, dimension) else UpdatableQR
        return factor_class(kernel, dimension, self._shift, self._tol), output_matrix

    def _extend_buffer(self, new_points: Array) -> Array:
        """Return the point buffer, reallocated if it is full, with `new_points` after the existing points."""
        buffer = self._points
        old_count = self._point_count
        new_count = old_count + len(new_points)
        if new_count > len(buffer):
            buffer = np.empty((old_count + new_count + MIN_POINT_GROWTH, new_points.shape[1]))
            buffer[:old_count] = self._points[:old_count].reshape(old_count, new_points.shape[1])
        buffer[old_count:new_count] = new_points
        return buffer

    def _apply_update(self, update: Callable[..., int | None], *arguments: Any) -> int | None:
        """Call `update`, and recompute the factor if it is interrupted, since it may then be incomplete."""
        try:
            return update(*arguments)
        except KeyboardInterrupt:
            if self._factor is not None:
                self._factor.refactorize_points(self._points[: self._point_count])
            raise

    def _convert_indices(self, index: ArrayLike) -> list[int]:
        """Return the distinct non-negative indices that `index` selects, in ascending order."""
        point_count = self._point_count
        selection = np.asarray(index)
        if selection.dtype.kind == "b" and selection.shape == (point_count,):
            selection = np.flatnonzero(selection)
        if selection.ndim > 1 or (selection.size and selection.dtype.kind not in "iu"):
            raise ValueError(f"index is {index!r}, but must be an integer, a list of integers or a mask of the points")
        indices = selection.reshape(-1).tolist()
        for point in indices:
            if not -point_count <= point < point_count:
                raise IndexError(f"index is {point}, but there are {point_count} points")
        return sorted({point % point_count for point in indices})

    def _split_rhs(self, rhs: Array, width: int) -> Array:
        """Reshape `rhs` to (n, T / width, width, k)."""
        point_count = self._point_count
        dimension = self._points.shape[1]
        block_size = self._kernel.get_block_size(dimension)
        if rhs.ndim in (2, 3) and len(rhs) == point_count and rhs.size:
            self._kernel.check_outputs(rhs.shape[1], dimension)
            return rhs.reshape(point_count, rhs.shape[1] // width, width, -1)
        if rhs.ndim in (1, 2) and len(rhs) == point_count * block_size and rhs.size:
            return rhs.reshape(point_count, block_size // width, width, -1)
        raise ValueError(
            f"Y has shape {rhs.shape}, but must be ({point_count}, T) or have {point_count * block_size} rows"
        )

    def _cast_result(self, result: Array, rhs: Array = ONE) -> Array:
        """Drop the imaginary rounding error of `result` if the kernel and `rhs` are real."""
        return result.real if self._kernel.is_real and rhs.dtype.kind != "c" else result


def _get_output_names(kernel: Kernel) -> Labels:
    """Return the labels of the first matrix of `kernel` that has any."""
    labeled_matrices = (matrix for _, matrix in kernel.summands if isinstance(matrix, LabeledMatrix))
    return next((matrix.labels for matrix in labeled_matrices), None)


def _format_dependence_error(points: Array, old_count: int, row: int) -> str:
    """Describe why `row` of the new points, which follow the first `old_count` `points`, was refused."""
    index = old_count + row
    point = points[index]
    earlier_points = points[:index]
    cause = "has a singular diagonal block"
    if index:
        nearest = int(np.argmin(((earlier_points - point) ** 2).sum(axis=1)))
        name = f"point {nearest}" if nearest < old_count else f"row {nearest - old_count} of X"
        if (earlier_points[nearest] == point).all():
            cause = f"is dependent: it repeats {name}"
        else:
            cause = f"is dependent on the earlier points (nearest: {name})"
    return (
        f"point {index} (row {row} of X, at {point.tolist()}) {cause}, so nothing was appended; "
        "omit it, reduce the length scale, or pass shift > 0"
    )
