"""The input and the output of the planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...records import Array
from ..base import Capability, Factorization
from ..reductions import ReductionCache
from ..system import System
from .cost_model import CostModel

type Builder = Callable[[], Factorization]


class Workload(NamedTuple):
    """What a factorization will be used for."""

    rhs_count: int = 1
    """The number of (n, T) right-hand sides."""
    is_reused: bool = False
    """Whether many further solves are expected, so that a cheap setup is no reason to accept slow solves."""
    shift_count: int = 1
    """The number of systems that differ only in reg and are factorized with the same `ReductionCache`."""
    query_count: int = 0
    """The number of points at which the Schur complement is evaluated."""
    solve_count: int = 1
    """The number of calls over which the right-hand sides and the queries are spread."""
    capabilities: frozenset[Capability] = frozenset()
    """The capabilities that are required, in addition to EXACT."""
    row_groups: Sequence[Array] = ()
    """The (g, s) arrays of rows whose inverse blocks are requested."""
    allow_approximation: bool = False
    """Whether a factorization without the capability EXACT is acceptable."""

    @property
    def required_capabilities(self) -> frozenset[Capability]:
        return self.capabilities if self.allow_approximation else self.capabilities | {Capability.EXACT}


LIKELIHOOD_WORKLOAD = Workload(capabilities=frozenset({Capability.LOG_DETERMINANT, Capability.GRADIENT}))
"""One evaluation of the marginal likelihood and its gradient."""


class Request(NamedTuple):
    """The argument of a rule. `cache` is None unless a shared reduction is expected to reduce the total cost."""

    system: System
    workload: Workload
    cache: ReductionCache | None
    cost_model: CostModel


@dataclass(frozen=True)
class Rule:
    """One solver: its `name`, the `capabilities` that it can offer, and the function that decides on it.

    `plan_request` returns None if the solver does not apply or is too slow. It may test the matrix numerically, at a
    small fraction of the cost of a dense factorization, and pass the result to its builder.
    """

    name: str
    capabilities: frozenset[Capability]
    plan_request: Callable[[Request], Builder | None]

    def supports_capabilities(self, required: frozenset[Capability]) -> bool:
        """Return whether the solver offers `required`. One with GRADIENT does extra work, so that must be required."""
        if not required <= self.capabilities:
            return False
        return Capability.GRADIENT in required or Capability.GRADIENT not in self.capabilities


class FactorizationPlan(NamedTuple):
    """The `name` of the selected rule, and the function that builds its factorization."""

    name: str
    build_factorization: Builder
