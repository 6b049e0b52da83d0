"""The sets of inputs on which a property of a kernel is analyzed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._checks import check_count
from ..data.conversion import convert_finite, convert_points, copy_readonly
from ..data.duplicates import find_unique_rows
from ..data.labels import find_label_order, get_labels
from ..records import Array


@dataclass(frozen=True, eq=False, init=False)
class Box:
    """Define the closed box of the points between two corners.

    Parameters
    ----------
    low, high : float, date or array-like of shape (d,)
        The corners. A number stands for the same value in every input, and a date for its Unix seconds. If both
        corners are labeled series, `high` is put in the order of `low`.

    Raises
    ------
    ValueError
        If a corner is not finite, the shapes do not match, or `low` is not below `high` in every input.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Box(0, [1, 2])
    Box([0.0, 0.0], [1.0, 2.0])
    """

    low: Array
    high: Array

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        lower = np.atleast_1d(convert_finite(low, "low", real=True))
        upper = np.atleast_1d(convert_finite(high, "high", real=True))
        are_vectors = lower.ndim == upper.ndim == 1 and lower.size > 0 and upper.size > 0
        if not are_vectors or len({lower.size, upper.size} - {1}) > 1:
            raise ValueError(
                f"low and high have shapes {lower.shape} and {upper.shape}, but must be numbers or both (d,)"
            )
        if lower.size == upper.size > 1:
            order = find_label_order(get_labels(high, 0), get_labels(low, 0), "high")
            if order is not None:
                upper = upper[order]
        lower, upper = np.broadcast_arrays(lower, upper)
        if (lower >= upper).any():
            raise ValueError(
                f"low is {lower.tolist()} and high is {upper.tolist()}, but low must be below high in each input"
            )
        object.__setattr__(self, "low", copy_readonly(lower))
        object.__setattr__(self, "high", copy_readonly(upper))

    @property
    def dimension(self) -> int:
        """The number of inputs."""
        return len(self.low)

    def contains(self, X: Array) -> Array:
        """Test which points lie in the box.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points, as float64.

        Returns
        -------
        ndarray of shape (n,)
            True for each point in the box or on its boundary.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Box(0, 1).contains(np.array([[1.0], [1.5]])).tolist()
        [True, False]
        """
        return np.asarray(((self.low <= X) & (self.high >= X)).all(axis=1))

    def __repr__(self) -> str:
        return f"Box({self.low.squeeze().tolist()}, {self.high.squeeze().tolist()})"


@dataclass(frozen=True)
class Reals:
    """Define the whole space R^d.

    Parameters
    ----------
    dimension : int, default 1
        The number of inputs d.

    Raises
    ------
    ValueError
        If `dimension` is not a positive integer.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Reals(2)
    Reals(dimension=2)
    """

    dimension: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "dimension", check_count(self.dimension, "dimension"))

    def contains(self, X: Array) -> Array:
        """Test which points lie in the space, as all do.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points, as float64.

        Returns
        -------
        ndarray of shape (n,)
            True for each point.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Reals().contains(np.zeros((2, 1))).tolist()
        [True, True]
        """
        return np.ones(len(X), bool)


@dataclass(frozen=True, eq=False, init=False)
class Points:
    """Define a finite set of points.

    Parameters
    ----------
    X : array-like of shape (n, d) or (n,)
        The points. Dates are converted to Unix seconds, and duplicate rows are dropped.

    Raises
    ------
    ValueError
        If `X` is empty or not finite.

    Notes
    -----
    Finding the duplicates costs O(n d log n).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.Points([0, 1, 1, 2])
    Points(3 in 1-D)
    """

    X: Array

    def __init__(self, X: ArrayLike) -> None:
        points = convert_points(X)
        first_indices, _ = find_unique_rows(points)
        object.__setattr__(self, "X", copy_readonly(points[first_indices]))

    @property
    def dimension(self) -> int:
        """The number of inputs."""
        return int(self.X.shape[1])

    def contains(self, X: Array) -> Array:
        """Test which points belong to the set.

        Parameters
        ----------
        X : ndarray of shape (n, d)
            The points, as float64.

        Returns
        -------
        ndarray of shape (n,)
            True for each point that equals a point of the set exactly.

        Notes
        -----
        The cost is that of sorting both sets of points together.

        Examples
        --------
        >>> import numpy as np
        >>> import rkspaces as rk
        >>> rk.Points([0, 1]).contains(np.array([[1.0], [0.5]])).tolist()
        [True, False]
        """
        # Distinct rows are numbered in order of appearance, so the points of the set get the first numbers.
        _, labels = find_unique_rows(np.vstack([self.X, X]))
        return labels[len(self.X) :] < len(self.X)

    def __repr__(self) -> str:
        return f"Points({len(self.X)} in {self.dimension}-D)"


type Domain = Box | Reals | Points


def check_is_domain(domain: Any, dimension: int | None = None) -> Domain:
    """Return the argument `domain` after checking its type, and its number of inputs if `dimension` is given."""
    if not isinstance(domain, Box | Reals | Points):
        raise TypeError(f"domain is a {type(domain).__name__}, but must be rk.Box, rk.Reals or rk.Points")
    if dimension is not None and domain.dimension != dimension:
        raise ValueError(f"domain has dimension {domain.dimension}, but the points have {dimension} inputs")
    return domain
