"""Penalties that are convex increasing functions of the norm."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._checks import check_number
from ...records import Storable
from .convex import TEST_POINTS, ElementwiseFunction, bound_conjugate, check_convexity, evaluate_function

MAX_RADIUS_DOUBLINGS = 40
"""The conjugate of a user-defined penalty counts as infinite if its maximizer is beyond 2^this times the norm."""


class NormPenalty(ABC):
    """The function phi in the objective loss + reg * phi(||f||)."""

    @abstractmethod
    def compute_value(self, norm: float) -> float:
        """Compute the penalty ``phi(norm)``.

        Parameters
        ----------
        norm : float
            The nonnegative norm of a function.

        Returns
        -------
        float
            The penalty, without the factor `reg`.

        Notes
        -----
        The cost is O(1).

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Power(2).compute_value(3.0)
        9.0
        """

    @abstractmethod
    def compute_derivative(self, norm: float) -> float:
        """Compute the derivative ``phi'(norm)``.

        Parameters
        ----------
        norm : float
            The nonnegative norm of a function.

        Returns
        -------
        float
            The derivative, or a subgradient at a kink.

        Notes
        -----
        The cost is O(1).

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Power(2).compute_derivative(3.0)
        6.0
        """

    @abstractmethod
    def compute_conjugate(self, slope: float, norm: float) -> float:
        """Compute an upper bound on the convex conjugate, the supremum of ``slope * t - phi(t)`` over ``t >= 0``.

        Parameters
        ----------
        slope : float
            The argument of the conjugate.
        norm : float
            A typical value of t, at which a numerical search starts.

        Returns
        -------
        float
            The bound, which may be infinite.

        Notes
        -----
        The cost is O(1), with one root search for a user-defined penalty.

        Examples
        --------
        >>> import rkspaces as rk
        >>> rk.Power(2).compute_conjugate(6.0, 1.0)
        9.0
        """


@dataclass(frozen=True)
class Power(NormPenalty, Storable):
    """Penalize a power of the norm, ``reg * ||f||^exponent``.

    Parameters
    ----------
    exponent : float, default=2.0
        The exponent, which must be at least 1.

    Raises
    ------
    ValueError
        If `exponent` is below 1 or not finite.

    Notes
    -----
    A fit with a penalty costs several warm-started fits without one.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> rk.group_lasso(np.ones((1, 1)), [3.0], reg=1.0, penalty=rk.Power(2)).coef.round(2)
    array([1.])
    """

    exponent: float = 2.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "exponent", check_number(self.exponent, "exponent", 1, ends="[)"))

    def compute_value(self, norm: float) -> float:
        return _evaluate_scalar_function(lambda t: t**self.exponent, norm)

    def compute_derivative(self, norm: float) -> float:
        return _evaluate_scalar_function(lambda t: self.exponent * t ** (self.exponent - 1), norm)

    def compute_conjugate(self, slope: float, norm: float) -> float:
        exponent = self.exponent
        if exponent == 1:
            return 0.0 if slope <= 1 else np.inf
        return _evaluate_scalar_function(
            lambda u: (exponent - 1) * (u / exponent) ** (exponent / (exponent - 1)), slope
        )


@dataclass(frozen=True)
class Penalty(NormPenalty):
    """Penalize a user-defined function of the norm, ``reg * function(||f||)``.

    Parameters
    ----------
    function : callable
        A convex, nondecreasing and nonnegative function, which maps an array of norms to one of the same shape.
    derivative : callable
        Its derivative, likewise elementwise. At a kink it may return any subgradient.

    Raises
    ------
    TypeError
        If `function` or `derivative` is not callable.
    ValueError
        If test points show that `function` is not convex with this `derivative`, or if either is negative at 0.

    Notes
    -----
    A fit with a penalty costs several warm-started fits without one. A model with this penalty can be pickled if the
    functions can, but it cannot be saved.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> penalty = rk.Penalty(lambda t: t + t**2 / 2, lambda t: 1 + t)
    >>> rk.group_lasso(np.ones((1, 1)), [5.0], reg=1.0, penalty=penalty).coef.round(2)
    array([2.])
    """

    function: ElementwiseFunction
    derivative: ElementwiseFunction

    def __post_init__(self) -> None:
        check_convexity(self.function, self.derivative, np.r_[0, TEST_POINTS], "penalty")
        value = self.compute_value(0)
        derivative = self.compute_derivative(0)
        if not (value >= 0 and derivative >= 0):
            raise ValueError(
                f"the penalty has the value {value:g} and the derivative {derivative:g} at 0, but both must be "
                "nonnegative"
            )

    def compute_value(self, norm: float) -> float:
        return _evaluate_scalar_function(self.function, norm)

    def compute_derivative(self, norm: float) -> float:
        return _evaluate_scalar_function(self.derivative, norm)

    def compute_conjugate(self, slope: float, norm: float) -> float:
        for radius in (norm or 1.0) * 2.0 ** np.arange(MAX_RADIUS_DOUBLINGS):
            if self.compute_derivative(radius) >= slope:
                return float(bound_conjugate(self.function, self.derivative, np.array([slope]), radius)[0])
        return np.inf


def _evaluate_scalar_function(function: ElementwiseFunction, argument: float) -> float:
    """Evaluate `function` in NumPy arithmetic, in which an overflow gives infinity instead of an exception."""
    return float(evaluate_function(function, np.array([argument], float))[0])


def resolve_penalty(penalty: Any) -> NormPenalty | None:
    """Validate the argument `penalty`, and return it, or None if it is the norm itself."""
    if penalty is None or isinstance(penalty, NormPenalty):
        return None if penalty == Power(1) else penalty
    raise ValueError(f"penalty is {penalty!r}, but must be None, a rk.Power, or a rk.Penalty(function, derivative)")
