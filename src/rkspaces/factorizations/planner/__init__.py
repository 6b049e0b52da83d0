"""Every choice of a ridge solver, and every cost constant behind it.

`rules` selects the factorization of a system from the ordered table `RULES`, `replanning` decides when an existing one
is replaced or updated, `search` covers many values of `reg`, and `problem_size` limits what an estimator solves
exactly. To add a factorization, subclass `Factorization` in a new module and add one `Rule` to `RULES`.
"""

from .cost_model import DEFAULT_COST_MODEL, CostModel
from .problem_size import SizePlan, plan_problem_size
from .replanning import (
    append_rows,
    call_with_fallback,
    can_retry_with_cholesky,
    select_append_factorization,
    select_factorization,
    update_kernel,
)
from .request import LIKELIHOOD_WORKLOAD, FactorizationPlan, Workload
from .rules import factorize_system, plan_factorization
from .search import (
    SEARCH_SHIFT_COUNT,
    SpectralPlan,
    is_inverse_within_budget,
    plan_spectral_search,
    select_shifted_inverse,
)

__all__ = [
    "DEFAULT_COST_MODEL",
    "LIKELIHOOD_WORKLOAD",
    "SEARCH_SHIFT_COUNT",
    "CostModel",
    "FactorizationPlan",
    "SizePlan",
    "SpectralPlan",
    "Workload",
    "append_rows",
    "call_with_fallback",
    "can_retry_with_cholesky",
    "factorize_system",
    "is_inverse_within_budget",
    "plan_factorization",
    "plan_problem_size",
    "plan_spectral_search",
    "select_append_factorization",
    "select_factorization",
    "select_shifted_inverse",
    "update_kernel",
]
