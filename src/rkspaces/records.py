"""The records that calls return beside a function, and the library's warning and error classes."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

PACKAGE_PREFIX = os.path.dirname(__file__) + os.sep


class ConvergenceWarning(UserWarning):
    """Warn that a fit stopped before it reached its tolerance.

    Examples
    --------
    >>> import warnings
    >>> import rkspaces as rk
    >>> with warnings.catch_warnings(action="error", category=rk.ConvergenceWarning):
    ...     f = rk.RKBS(rk.Gaussian()).fit([0, 1, 2], [0, 1, 0], reg=0.01)
    >>> f.report.converged
    True
    """


class IllConditionedError(np.linalg.LinAlgError):
    """Signal that a linear system cannot be solved in double precision. The message names the parameter to change.

    Examples
    --------
    >>> import rkspaces as rk
    >>> try:
    ...     rk.RKHS(rk.Constant()).interpolate([0, 1], [0, 1])
    ... except rk.IllConditionedError:
    ...     print("no interpolant")
    no interpolant
    """


def warn_unconverged(message: str) -> None:
    """Issue a `ConvergenceWarning` at the line of the user's program that called the library."""
    warnings.warn(message, ConvergenceWarning, stacklevel=2, skip_file_prefixes=(PACKAGE_PREFIX,))


STORABLE_CLASSES: dict[str, type] = {}
"""The package's subclasses of `Storable` by name. A model file may name only those in `storage.STORED_FIELDS`."""


class Storable:
    """Marks a frozen dataclass that a model file can hold, as its class name and its fields."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}."):
            STORABLE_CLASSES[cls.__name__] = cls


@dataclass(frozen=True, eq=False)
class Validation(Storable):
    """Record how `reg` was chosen.

    Parameters
    ----------
    method : str
        The validation scheme.
    regs : ndarray of shape (k,)
        The values of `reg` that were tried, in descending order.
    errors : ndarray of shape (k,)
        The held-out error of each value.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> x = np.linspace(0, 6, 30)
    >>> f = rk.RKHS(rk.Matern(1.5)).fit(x, np.sin(x) + 0.1 * np.cos(50 * x))
    >>> f.report.validation.method
    'leave-one-out'
    """

    method: str
    regs: Array
    errors: Array

    def __repr__(self) -> str:
        return f"Validation({self.method!r}, {len(self.regs)} values, least error {np.nanmin(self.errors):.4g})"


@dataclass(frozen=True)
class Report(Storable):
    """Record how a fit was computed.

    Parameters
    ----------
    objective : float
        The value of the objective at the returned coefficients.
    gap : float or None
        The duality gap divided by `objective`, or None for a heuristic.
    converged : bool
        Whether the solver reached its tolerance.
    iterations : int
        The number of iterations, or 0 for a direct solve.
    solver : str
        The name of the algorithm.
    restricted : bool, default False
        Whether the centers were restricted to points that the caller gave.
    validation : Validation or None, default None
        How `reg` was chosen, if the caller did not give it.
    approximate : bool, default False
        Whether the fit approximates the stated problem, as it does with ``neighbors=``.

    Examples
    --------
    >>> import rkspaces as rk
    >>> report = rk.RKBS(rk.Gaussian()).fit([0, 1, 2], [0, 1, 0], reg=0.01).report
    >>> bool(report.converged and report.gap <= 1e-6)
    True
    """

    objective: float
    gap: float | None
    converged: bool
    iterations: int
    solver: str
    restricted: bool = False
    validation: Validation | None = None
    approximate: bool = False


@dataclass(frozen=True, eq=False)
class Bounds:
    """Enclose a supremum in the interval [`lower`, `upper`].

    Parameters
    ----------
    lower : float
        A value that is attained.
    upper : float
        A proved upper bound, or inf if none is known.
    at : ndarray of shape (d,) or None, default None
        The point at which `lower` is attained.

    Examples
    --------
    >>> import rkspaces as rk
    >>> bounds = rk.RKBS(rk.Exponential()).lebesgue_constant([0, 1], rk.Box(0, 1))
    >>> round(bounds.lower, 4), round(bounds.upper, 4)
    (1.0, 1.0)
    """

    lower: float
    upper: float
    at: Array | None = None


@dataclass(frozen=True, eq=False)
class Verdict:
    """State whether a claim is proved, refuted or undecided.

    Its truth value is `holds`. Testing the truth of an undecided verdict raises a `ValueError`.

    Parameters
    ----------
    holds : bool or None
        True if the claim is proved, False if it is refuted, and None if it is undecided.
    reason : str
        The argument, or why none applies.
    witness : ndarray of shape (m, d) or None, default None
        Points that refute the claim, if any were found.
    parts : mapping of str to Verdict, optional
        The verdicts on the conditions that make up the claim.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.is_refinement(rk.Gaussian(), rk.Gaussian(), rk.Reals(1)).holds
    True
    """

    holds: bool | None
    reason: str
    witness: Array | None = None
    parts: Mapping[str, Verdict] = field(default_factory=dict)

    def __bool__(self) -> bool:
        if self.holds is None:
            raise ValueError(f"the verdict is undecided, so test `.holds` instead: {self.reason}")
        return self.holds

    def __repr__(self) -> str:
        status = {True: "proved", False: "refuted", None: "undecided"}[self.holds]
        return f"Verdict({status}: {self.reason})"
