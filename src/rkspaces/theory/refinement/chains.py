"""Chains of kernels, each proved to refine or to coarsen its predecessor (section 6)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from ..._checks import check_count, check_number
from ...data.conversion import convert_points
from ...kernels.base import Atom, Kernel, Term, build_kernel, check_is_kernel
from ...kernels.cusp import MAX_EXPONENT, Cusp
from ...kernels.derived import Derived
from ...kernels.domains import Domain, Points, Reals, check_is_domain
from ...kernels.matrices import convert_matrix
from ...kernels.polynomials import Constant, Polynomial, Trend
from ...kernels.transformed import Transformed
from ...kernels.waves import Cosine
from ...records import Array
from .candidates import (
    COARSENING_STRATEGIES,
    REFINEMENT_STRATEGIES,
    CandidateOptions,
    Strategy,
    order_refinement_strategies,
    select_cusp_exponent,
)
from .decide import build_problem, decide_refinement
from .problem import RefinementProblem
from .regions import SAMPLE_COUNT, Region
from .tables import tabulate_terms

DEFAULT_STEPS = 4

MAX_REFINEMENT_STEPS = 100
"""Each step tests O(steps) candidates with O(steps) terms, so a chain of this length can take minutes."""

MAX_MEAN_SAMPLE_COUNT = 100
"""The number of points over which K(x, x) is averaged for the default matrix of new terms."""


@dataclass(frozen=True, eq=False, repr=False)
class Chain(Sequence[Kernel]):
    """Store a sequence of kernels, each proved to refine or to coarsen its predecessor.

    `refinements` and `coarsenings` return a chain. It supports `len`, indexing, slicing and iteration.

    Parameters
    ----------
    kernels : tuple of Kernel
        The kernels, starting with the one that was passed in.
    steps : tuple of str
        For each kernel after the first, a description of the change from its predecessor.
    reason : str
        The reason why the chain ends.
    free_cusps : tuple of Cusp, default ()
        The cusps that the steps add at default positions. `select_refinement` locates them from its data.
    free_terms : tuple of Kernel, default ()
        The polynomials and waves that the steps add with the default matrix. `select_refinement` increases their weight
        if they dominate its data.

    See Also
    --------
    select_refinement : Select a kernel of a chain by cross-validation.

    Notes
    -----
    The kernels are stored, so indexing takes constant time.

    Examples
    --------
    >>> import rkspaces as rk
    >>> chain = rk.refinements(rk.Gaussian(), rk.Box(-1, 1), steps=2)
    >>> len(chain)
    3
    >>> chain.steps
    ('add the constants', 'add degree 1')
    >>> chain[1] == rk.Gaussian() + rk.Constant()
    True
    """

    kernels: tuple[Kernel, ...]
    steps: tuple[str, ...]
    reason: str
    free_cusps: tuple[Cusp, ...] = ()
    free_terms: tuple[Kernel, ...] = ()

    def __len__(self) -> int:
        return len(self.kernels)

    @overload
    def __getitem__(self, index: int) -> Kernel: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Kernel, ...]: ...
    def __getitem__(self, index: int | slice) -> Kernel | tuple[Kernel, ...]:
        return self.kernels[index]

    def __repr__(self) -> str:
        descriptions = (repr(self.kernels[0]), *self.steps)
        lines = [f"{index}: {description}" for index, description in enumerate(descriptions)]
        return "\n".join([*lines, f"end: {self.reason}"])


def refinements(
    K: Kernel,
    domain: Domain,
    by: str | None = None,
    *,
    steps: int | None = None,
    matrix: ArrayLike | None = None,
    frequencies: ArrayLike | None = None,
    around: ArrayLike | None = None,
    exponent: float | None = None,
) -> Chain:
    """Construct a chain of successively larger kernels that are proved to refine `K` on a domain.

    Parameters
    ----------
    K : Kernel
        The positive semi-definite kernel at which the chain starts.
    domain : Box, Reals or Points
        The set on which each step is proved.
    by : {"degrees", "frequencies", "bands", "outputs", "cusps"}, optional
        What each step adds. By default, each step uses the first of these that gives a proved refinement, starting
        with the one that extends the existing terms of `K`. Cusps refine Matern and Wendland kernels on a box; they
        start at evenly spread points, and `select_refinement` moves them to the kinks of its data.
    steps : int, optional
        The maximum number of steps, from 1 to 100. The default is 4, or the number of `frequencies` if they are given.
    matrix : float or array-like of shape (n_outputs, n_outputs), optional
        The positive semi-definite factor of each new term. The default is the mean of ``K(x, x)``, which
        `select_refinement` increases for polynomials and waves that dominate its data.
    frequencies : array-like of shape (n_frequencies,) or (n_frequencies, n_features), optional
        Angular frequencies to add in order, instead of harmonics.
    around : array-like of shape (n_samples,) or (n_samples, n_features), optional
        Points whose bounding box sets the center and scale of new terms. The default is `domain`, or [-1, 1] in each
        input if `domain` is `Reals`.
    exponent : float, optional
        The exponent of each new `Cusp`. The default is 1, or the smallest Matern order nu of `K` if that is less.

    Returns
    -------
    Chain
        `K` and up to `steps` refinements. If the chain is shorter, its `reason` states why.

    Raises
    ------
    TypeError
        If `K` is not a kernel, or `domain` is not a domain.
    ValueError
        If `K` is not a positive semi-definite kernel on `domain`, `by` is unknown or conflicts with `frequencies`, more
        than 100 steps are requested, or `matrix`, `frequencies`, `around` or `exponent` is invalid.

    See Also
    --------
    coarsenings : Construct a chain of smaller kernels.
    select_refinement : Select a kernel of a chain by cross-validation.

    Notes
    -----
    Each candidate costs one call of `is_refinement`, and the total cost grows up to cubically with `steps`.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.refinements(rk.Gaussian(), rk.Box(0, 10), steps=3).steps
    ('add the constants', 'add degree 1', 'add degree 2')
    >>> rk.refinements(rk.Cosine(2), rk.Reals(1), steps=2).steps
    ('add the frequency 4', 'add the frequency 6')
    >>> rk.refinements(rk.Matern(2.5), rk.Box(0, 10), steps=1).steps
    ('add a cusp at 5',)
    """
    domain = check_is_domain(domain)
    frequency_array = None
    if frequencies is not None:
        frequency_array = convert_points(frequencies, "frequencies", dimension=domain.dimension)
        if by not in (None, "frequencies"):
            raise ValueError(f"by is {by!r}, but must be None or 'frequencies' when frequencies is given")
    step_count = _resolve_step_count(steps, frequency_array)
    builder = _ChainBuilder(check_is_kernel(K, "K"), domain, is_refining=True)
    options = builder.build_options(matrix, frequency_array, around)
    options = replace(options, cusp_exponent=builder.resolve_cusp_exponent(exponent, is_required=by == "cusps"))
    default_names = order_refinement_strategies(builder.base_kernel, options)
    chain = builder.build_chain(_select_strategies(REFINEMENT_STRATEGIES, default_names, by), options, step_count)
    old_atoms = {atom for atom, _ in chain[0].terms}
    new_atoms = [atom for atom, _ in chain[-1].terms if atom not in old_atoms]
    if matrix is None:
        chain = replace(chain, free_terms=tuple(atom for atom in new_atoms if _is_trend(atom)))
    if isinstance(domain, Points):  # on a finite set, the proof depends on the positions of the cusps
        return chain
    return replace(chain, free_cusps=tuple(atom for atom in new_atoms if isinstance(atom, Cusp)))


def coarsenings(K: Kernel, domain: Domain, by: str | None = None, *, steps: int = DEFAULT_STEPS) -> Chain:
    """Construct a chain of successively smaller nonzero kernels that `K` is proved to refine on a domain.

    Parameters
    ----------
    K : Kernel
        The positive semi-definite kernel at which the chain starts.
    domain : Box, Reals or Points
        The set on which each step is proved.
    by : {"degrees", "frequencies", "cusps", "terms", "bands", "outputs"}, optional
        What each step drops. By default, each step uses the first of these that gives a proved coarsening.
    steps : int, default 4
        The maximum number of steps.

    Returns
    -------
    Chain
        `K` and up to `steps` coarsenings. If the chain is shorter, its `reason` states why.

    Raises
    ------
    TypeError
        If `K` is not a kernel, or `domain` is not a domain.
    ValueError
        If `K` is not a positive semi-definite kernel on `domain`, `by` is unknown, or `steps` is invalid.

    See Also
    --------
    refinements : Construct a chain of larger kernels.

    Notes
    -----
    Each candidate costs one call of `is_refinement`. The first candidate of a step is usually accepted.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.coarsenings(rk.Gaussian() + rk.Polynomial(3), rk.Box(0, 1), steps=2).steps
    ('drop degree 3', 'drop degree 2')
    """
    step_count = check_count(steps, "steps")
    strategies = _select_strategies(COARSENING_STRATEGIES, list(COARSENING_STRATEGIES), by)
    builder = _ChainBuilder(check_is_kernel(K, "K"), check_is_domain(domain), is_refining=False)
    return builder.build_chain(strategies, builder.build_options(), step_count)


def _is_trend(atom: Atom) -> bool:
    """Return whether `atom` is a polynomial or a wave that a step adds, or is derived from one."""
    if isinstance(atom, Derived):
        return all(_is_trend(base_atom) for base_atom, _ in atom.base.terms)
    return isinstance(atom, Constant | Polynomial | Trend | Cosine)


def _resolve_step_count(steps: int | None, frequencies: Array | None) -> int:
    """Return the validated number of steps of `refinements`."""
    if steps is not None:
        return check_count(steps, "steps", high=MAX_REFINEMENT_STEPS)
    if frequencies is None:
        return DEFAULT_STEPS
    if len(frequencies) > MAX_REFINEMENT_STEPS:
        raise ValueError(
            f"frequencies has {len(frequencies):,} entries, but a chain has at most {MAX_REFINEMENT_STEPS} steps; "
            "pass fewer frequencies, or set steps"
        )
    return len(frequencies)


def _select_strategies(
    strategies: Mapping[str, Strategy], default_names: Sequence[str], by: Any
) -> dict[str, Strategy]:
    """Return the strategy named `by`, or those in `default_names` if `by` is None."""
    if by is None:
        return {name: strategies[name] for name in default_names}
    if not isinstance(by, str) or by not in strategies:
        raise ValueError(f"by is {by!r}, but must be None or one of {', '.join(map(repr, strategies))}")
    return {by: strategies[by]}


def _split_derived_kernel(kernel: Kernel) -> tuple[Kernel, Callable[[Kernel], Kernel]]:
    """Return a base kernel and the function that derives `kernel` from it.

    If all terms are derived in one way, the steps of a chain apply to the base kernel, so that a curl-free kernel, for
    example, stays curl-free. Otherwise the base kernel is `kernel` and the function is the identity.
    """
    derived_atoms = [atom for atom, _ in kernel.terms if isinstance(atom, Derived) and atom.get_lifting()]
    templates = {replace(atom, base=Constant()) for atom in derived_atoms}
    if len(templates) != 1 or len(derived_atoms) < len(kernel.terms):
        return kernel, lambda base_kernel: base_kernel
    template = templates.pop()

    def derive_kernel(base_kernel: Kernel) -> Kernel:
        return build_kernel(replace(template, base=base_kernel).summands)

    base_terms = [Term(lifting.base, matrix) for atom, matrix in kernel.terms if (lifting := atom.get_lifting())]
    return build_kernel(base_terms), derive_kernel


class _ChainBuilder:
    """A greedy search that extends a chain by the first candidate that is proved."""

    def __init__(self, kernel: Kernel, domain: Domain, *, is_refining: bool) -> None:
        self.domain = domain
        self.region = Region.from_domain(domain)
        self.kernel = build_problem(kernel, kernel, self.region).K
        self.is_refining = is_refining
        self.base_kernel, self.derive_kernel = _split_derived_kernel(self.kernel)
        self.sample = self.region.draw_points(SAMPLE_COUNT)

    def build_options(
        self, matrix: Any = None, frequencies: Array | None = None, around: Any = None
    ) -> CandidateOptions:
        """Validate the arguments of `refinements` that describe new terms, and fill in their defaults."""
        if around is not None:
            points = convert_points(around, "around", dimension=self.domain.dimension)
        elif self.region.points is not None:
            points = self.region.points
        else:
            points = self.sample
        template = self.derive_kernel(Constant())
        if isinstance(template, Transformed):
            points = template.compute_images(points)
        if around is None and isinstance(self.domain, Reals):
            high = np.ones(points.shape[1])
            low = -high
        else:
            high = points.max(axis=0)
            low = points.min(axis=0)
        if matrix is None:
            matrix = self._compute_default_matrix(points)
        matrix = convert_matrix(matrix, "matrix")
        extended_kernel = self.derive_kernel(self.base_kernel + Constant() * matrix)
        build_problem(self.kernel, extended_kernel, self.region)  # validates the size and definiteness of `matrix`
        center = (low + high) / 2
        radius = np.where(high > low, (high - low) / 2, 1)
        return CandidateOptions(matrix, center, radius, frequencies)

    def resolve_cusp_exponent(self, exponent: Any, *, is_required: bool) -> float | None:
        """Return the validated or default `exponent`, or None if the kernel is derived and so takes no cusps."""
        if exponent is not None:
            exponent = check_number(exponent, "exponent", 0, MAX_EXPONENT, "(]")
        if self.base_kernel is self.kernel:
            return exponent or select_cusp_exponent(self.kernel, self.domain.dimension)
        if is_required:
            raise ValueError(f"by is 'cusps', but K is the derived kernel {self.kernel!r}, whose steps exclude cusps")
        return None

    def _compute_default_matrix(self, points: Array) -> Array:
        """Return the mean of the base kernel's diagonal over a subset of `points`, or 1 if that is zero."""
        stride = len(points) // MAX_MEAN_SAMPLE_COUNT + 1
        mean = self.base_kernel.compute_diagonal(points[::stride]).mean(axis=0)
        return mean if mean.any() else np.ones(())

    def build_chain(self, strategies: Mapping[str, Strategy], options: CandidateOptions, step_count: int) -> Chain:
        """Take up to `step_count` steps."""
        base_kernel = self.base_kernel
        kernels = [self.kernel]
        descriptions: list[str] = []
        for _ in range(step_count):
            step, failure_reason = self._find_step(base_kernel, strategies, options)
            if step is None:
                reason = self._explain_termination(kernels[-1], list(strategies), failure_reason)
                return Chain(tuple(kernels), tuple(descriptions), reason)
            description, base_kernel = step
            descriptions.append(description)
            kernels.append(self.derive_kernel(base_kernel))
        return Chain(tuple(kernels), tuple(descriptions), f"the limit steps={step_count} is reached")

    def _find_step(
        self, base_kernel: Kernel, strategies: Mapping[str, Strategy], options: CandidateOptions
    ) -> tuple[tuple[str, Kernel] | None, str]:
        """Return the first proved candidate, if any, and a clause that explains the first rejected one, if any."""
        failure_reason = ""
        current_kernel = self.derive_kernel(base_kernel)
        for generate_candidates in strategies.values():
            for description, candidate in generate_candidates(base_kernel, options):
                candidate_kernel = self.derive_kernel(candidate)
                if self.is_refining:
                    problem = RefinementProblem(current_kernel, candidate_kernel, self.region)
                else:
                    problem = RefinementProblem(candidate_kernel, current_kernel, self.region)
                if not self._is_proper_step(problem):
                    continue
                verdict = decide_refinement(problem)
                if verdict.holds:
                    return (description, candidate), failure_reason
                failure_reason = failure_reason or f"; the attempt to {description} fails because {verdict.reason}"
        return None, failure_reason

    def _is_proper_step(self, problem: RefinementProblem) -> bool:
        """Return whether the kernels differ, and a coarsening is nonzero and does not make a real kernel complex."""
        if not self.is_refining:
            becomes_complex = problem.G.is_real and not problem.K.is_real
            if becomes_complex or not self._is_nonzero(problem.K):
                return False
        return self._is_nonzero(problem.G - problem.K)

    def _is_nonzero(self, kernel: Kernel) -> bool:
        return bool(kernel.terms) and bool(kernel.compute_diagonal(self.sample).any())

    def _explain_termination(self, last_kernel: Kernel, strategy_names: Sequence[str], failure_reason: str) -> str:
        """Return the `reason` of a chain that ends at `last_kernel` before its step limit."""
        names = ", ".join(strategy_names)
        if not self.is_refining:
            return f"no further coarsening by {names} is proved" + (failure_reason or "; the kernel has none to drop")
        reason = f"no further refinement by {names} is proved{failure_reason}"
        X = self.region.points
        if X is None:
            return (
                f"{reason}. On an infinite set every kernel has a refinement, and a continuous kernel has a continuous "
                "one (Propositions 6.1 and 6.3), but here it requires functions outside these families"
            )
        problem = RefinementProblem(last_kernel, last_kernel, self.region)
        tabulation = tabulate_terms(problem, X)
        if tabulation is not None and tabulation.bound_rank("old").low == len(X) * problem.output_count:
            return (
                "there is none: the kernel is strictly positive definite at these points, so its space contains every "
                "function on them (Propositions 6.1 and 6.2)"
            )
        return reason
