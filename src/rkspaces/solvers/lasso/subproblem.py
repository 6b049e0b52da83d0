"""The interface between the working-set solver and its inner solvers."""

from collections.abc import Callable
from dataclasses import dataclass

from ...designs.base import Design, Solution
from ...records import Array
from .losses import LossFunction


@dataclass(frozen=True)
class Subproblem:
    """The problem restricted to `support` (ascending, possibly empty), with the initial coefficients `coef` (s, T).

    It is solved once the score of each active row is within `tolerance` * `threshold` of `threshold`, and no other
    score exceeds it by more. With `use_qr`, the solver must reduce the problem by QR and return a dual point. `scores`
    are the expected scores of `support` at `coef`, if they are known. `loss` is None for the squared loss.
    """

    design: Design
    support: Array
    coef: Array
    threshold: float
    tolerance: float
    use_qr: bool = False
    p: float = 2.0
    loss: LossFunction | None = None
    scores: Array | None = None


type InnerSolver = Callable[[Subproblem], Solution]
"""An inner solver is created for each fit or path, so it may keep state between rounds."""


def has_euclidean_penalty(design: Design, p: float) -> bool:
    """Return whether the p-norm of a row of coefficients is its 2-norm, as it is for any p with one output."""
    return p == 2 or design.output_count == 1
