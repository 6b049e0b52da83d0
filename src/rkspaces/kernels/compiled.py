"""The base class of the scalar families that the compiled loops evaluate, and the division of their work into tasks."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .._core.gram import Profile
from .._resources import run_tasks, split_range
from ..linalg.blas import multiply_matrices
from ..records import Array
from .base import Atom
from .parameters import check_input_count
from .structure import VALUE, Order
from .symmetric import multiply_symmetric

TASK_COST = 1 << 25
"""The number of point pairs times their cost in one thread task, which then takes a few milliseconds."""

SHAPE_COST = 12
"""The cost of applying the shape function to one pair, in units of one input's difference."""

PANEL_ROWS = 256
CHUNK_ROWS = 32
"""The numbers of points in a panel and in a vector chunk of the compiled loops. A task holds whole ones."""

TRIANGLE_STRIP_ROWS = 128
"""The height of a strip of a triangular Gram matrix. `Profile.fill_mirrored` requires a multiple of 8."""

MIN_SYMMETRIC_POINT_COUNT = 1000
"""From this size on, evaluating each pair once outweighs the cost of storing the tiles."""

MIN_FUSED_POINT_COUNT = 16
MAX_FUSED_COLUMN_COUNT = 48
"""With fewer points the fused product cannot fill its vector lanes, and with more columns BLAS is faster."""

BLAS_TILE_ROWS = 1024
BLAS_TILE_SIZE = 1 << 19
"""The maximum height and entry count of a tile that is stored for BLAS."""


def split_row_tasks(n: int, m: int, pair_cost: int) -> list[slice]:
    """Split n rows against m columns into tasks of about `TASK_COST`, where one pair costs `pair_cost` inputs."""
    row_count = TASK_COST // (m * (pair_cost + SHAPE_COST))
    granularity = PANEL_ROWS if row_count >= PANEL_ROWS else CHUNK_ROWS
    return split_range(n, max(row_count // granularity, 1) * granularity)


def _run_triangle_strips(fill_strip: Callable[[slice], None], n: int, d: int) -> None:
    """Call `fill_strip` on each strip of rows of an n x n lower triangle, in threads if the matrix is large."""
    # The longest strips start first, so that the threads finish together.
    strips = split_range(n, TRIANGLE_STRIP_ROWS)[::-1]
    if n * n * (d + SHAPE_COST) > TASK_COST:
        run_tasks(fill_strip, strips)
    else:
        for rows in strips:
            fill_strip(rows)


def evaluate_profile(profile: Profile, X: Array, Z: Array) -> Array:
    """Return the (n, m) tile of `profile`."""
    out = np.empty((len(X), len(Z)))
    if out.size:
        profile.fill_tile(np.ascontiguousarray(X), np.ascontiguousarray(Z), out)
    return out


def multiply_profile(profile: Profile, X: Array, Z: Array, V: Array, degree: int = 0) -> Array:
    """Return the fused product of `profile` with `V`.

    With a `degree` of 1 or 2, return side by side the products of the tile times each monomial of that degree in x - z.
    """
    V = np.ascontiguousarray(V)
    if V.dtype.kind == "c":
        return multiply_profile(profile, X, Z, V.view(float), degree).view(complex)
    monomial_count = math.comb(X.shape[1] + degree - 1, degree)
    out = np.empty((len(X), V.shape[1] * monomial_count))
    tasks = split_row_tasks(len(X), len(Z), X.shape[1] + out.shape[1])
    run_tasks(lambda rows: profile.multiply_tile(X[rows], Z, V, out[rows], degree), tasks)
    return out


class Compiled(Atom):
    """A real scalar atom that a `Profile` describes."""

    hermitian = True
    thread_safe = True

    def _build_profile(self, dimension: int, derivative: int) -> Profile:
        """Build the result of `profile`."""
        raise NotImplementedError

    def profile(self, dimension: int, derivative: int = 0) -> Profile:
        """Return the description of the kernel that the compiled loops and the Cython interface take.

        Parameters
        ----------
        dimension : int
            The number of inputs.
        derivative : int, default 0
            The order of the derivative of the shape function, for the radial kernels and `Polynomial`.

        Returns
        -------
        Profile
            An object that owns a `Formula`. It is built once for each pair of arguments.

        Examples
        --------
        >>> import rkspaces as rk
        >>> type(rk.Gaussian().profile(2)).__name__
        'Profile'
        """
        key = "profile", dimension, derivative
        if key not in self._cache:
            self._cache[key] = self._build_profile(dimension, derivative)
        return self._cache[key]

    def definite(self, dimension: int) -> bool | None:
        return True

    def check_domain(self, X: Array, name: str) -> None:
        check_input_count(vars(self), X, name)

    def tile(self, X: Array, Z: Array) -> Array:
        return evaluate_profile(self.profile(X.shape[1]), X, Z)

    def partials(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        return self.tile(X, Z)[None] if list(orders) == [VALUE] else self._compute_derivatives(X, Z, orders)

    def _compute_derivatives(self, X: Array, Z: Array, orders: Sequence[Order]) -> Array:
        """Compute `partials` when `orders` holds more than the value."""
        return super().partials(X, Z, orders)

    def fill_gram(self, X: Array, Z: Array | None, out: Array, lower: bool = False) -> None:
        n, d = X.shape
        profile = self.profile(d)
        if Z is None and lower:
            _run_triangle_strips(lambda rows: profile.fill_tile(X[rows], X[: rows.stop], out[rows]), n, d)
        elif Z is None and self.hermitian:
            _run_triangle_strips(lambda rows: profile.fill_mirrored(X, out, rows.start, rows.stop), n, d)
        else:
            centers = X if Z is None else Z
            run_tasks(lambda rows: profile.fill_tile(X[rows], centers, out[rows]), split_row_tasks(n, len(centers), d))

    def multiply_gram(self, X: Array, Z: Array, V: Array, adjoint: bool = False) -> Array:
        if adjoint and not self.hermitian:
            return super().multiply_gram(X, Z, V, adjoint)
        profile = self.profile(X.shape[1])
        if X is Z and self.hermitian and len(X) >= MIN_SYMMETRIC_POINT_COUNT:
            return multiply_symmetric(profile.fill_tile, X, V)
        if adjoint:
            X, Z = Z, X
        if len(X) >= MIN_FUSED_POINT_COUNT and V.shape[1] <= MAX_FUSED_COLUMN_COUNT:
            return multiply_profile(profile, X, Z, V)
        out = np.zeros((len(X), V.shape[1]), V.dtype)
        for rows in split_range(len(X), BLAS_TILE_ROWS):
            for columns in split_range(len(Z), BLAS_TILE_SIZE // (rows.stop - rows.start)):
                out[rows] += multiply_matrices(self.tile(X[rows], Z[columns]), V[columns])
        return out
