"""The decision procedure: a sequence of rules, of which the first conclusive one gives the verdict."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels.base import Kernel, check_is_kernel
from ...kernels.domains import Domain, Reals, check_is_domain
from ...records import Array, Verdict
from .components import get_declared_spectrum, get_polynomial_degree
from .features import decide_by_features
from .finite import decide_on_points
from .interval import decide_by_brownian_bridges
from .lifted import reduce_to_base_kernels
from .markov_norms import decide_by_markov_norms
from .matrix_pairs import ScaledEigensystem, are_differences_semidefinite, are_ranges_independent
from .membership import decide_by_membership
from .problem import RefinementProblem, format_names
from .ranks import MARGIN
from .regions import SAMPLE_COUNT, Region
from .spectral import decide_by_spectra
from .witness import refute_by_negative_eigenvalue

VALIDATION_SAMPLE_COUNT = 12
"""The number of points at which the arguments are validated."""

KERNEL_VALUE_RTOL = 1e-9
"""The relative error that is allowed in the values of a kernel that is not declared positive semi-definite."""

MIN_NONZERO_DIAGONAL = 1e-20
"""An atom whose diagonal does not exceed this value on a sample may be zero up to rounding."""

type Rule = Callable[[RefinementProblem], Verdict | None]
"""A rule returns None if it does not apply."""


def is_refinement(K: Kernel, G: Kernel, domain: Domain) -> Verdict:
    """Decide whether the kernel `G` refines the kernel `K` on a domain.

    `G` refines `K` if the space of `G` contains that of `K` and gives each of its functions the same norm. That holds
    exactly if ``G - K`` is positive semi-definite and its space intersects that of `K` only in 0.

    Parameters
    ----------
    K : Kernel
        The positive semi-definite kernel of the smaller space.
    G : Kernel
        The positive semi-definite kernel of the larger space, for the same number of outputs.
    domain : Box, Reals or Points
        The set on which the functions are defined. The verdict depends on it.

    Returns
    -------
    Verdict
        `holds` is True only with a proof and False only with a refutation, up to the rounding errors of the kernels'
        matrices; otherwise it is None. If ``G - K`` is found not to be positive semi-definite, `witness` has shape
        (n_points, n_features) and contains points at which its Gram matrix has a negative eigenvalue.

    Raises
    ------
    TypeError
        If `K` or `G` is not a kernel, or `domain` is not a domain.
    ValueError
        If a kernel is not defined or not positive semi-definite on `domain`, or the numbers of outputs differ.

    See Also
    --------
    refinements : Construct a chain of refinements.
    matrix_order : Decide the same order for two matrices.

    Notes
    -----
    On a `Box` or `Reals`, the built-in kernels are compared through their spectra, at a cost of O(T^3) per frequency
    band and monomial for T outputs. On n `Points` the cost is up to O((n T)^3), and a verdict that needs the rank of a
    matrix of order above 1,500 is undecided.

    Examples
    --------
    >>> import rkspaces as rk
    >>> K = rk.Exponential()
    >>> G = K + rk.Constant()
    >>> rk.is_refinement(K, G, rk.Reals(1)).holds
    True

    On a bounded interval, the space of `K` already contains the constants.

    >>> rk.is_refinement(K, G, rk.Box(0, 2)).holds
    False
    """
    problem = build_problem(
        check_is_kernel(K, "K"), check_is_kernel(G, "G"), Region.from_domain(check_is_domain(domain))
    )
    verdict = decide_refinement(problem)
    if verdict.holds or _is_termwise_semidefinite(problem):
        return verdict
    refutation = refute_by_negative_eigenvalue(problem)
    if refutation is None:
        return verdict
    if verdict.holds is None:
        return refutation
    return replace(refutation, reason=f"{verdict.reason}; {refutation.reason}")


def require_refinement(K: Kernel, G: Kernel, domain: Any, requirement: str, error_hint: str = "") -> Verdict:
    """Raise ValueError unless `G` is proved to refine `K`. The message has `requirement` and `error_hint`."""
    verdict = is_refinement(K, G, domain)
    if not verdict.holds:
        status = "undecided" if verdict.holds is None else "false"
        raise ValueError(f"{requirement} on {domain!r}, but that is {status}: {verdict.reason}{error_hint}")
    return verdict


def build_problem(K: Kernel, G: Kernel, region: Region) -> RefinementProblem:
    """Check that `K` and `G` are positive semi-definite kernels on `region` for the same outputs, and pair them."""
    sample = region.draw_points(VALIDATION_SAMPLE_COUNT)
    points = sample if region.points is None else region.points
    problem = RefinementProblem(K.bind_inputs(points, "the domain"), G.bind_inputs(points, "the domain"), region)
    dimension = region.dimension
    for name, kernel in (("K", problem.K), ("G", problem.G)):
        try:
            kernel.check_outputs(problem.output_count, dimension)
        except ValueError:
            old_count = problem.K.get_block_size(dimension)
            new_count = problem.G.get_block_size(dimension)
            raise ValueError(f"K has {old_count} outputs and G has {new_count}, but they must agree") from None
        kernel.check_definite(dimension)
        is_declared_semidefinite = all(atom.definite(dimension) for atom, _ in kernel.terms)
        if not is_declared_semidefinite and _violates_semidefiniteness(kernel.compute_gram(sample)):
            raise ValueError(f"{name} is not positive semi-definite on the domain, so it has no Hilbert space")
    return problem


def _violates_semidefiniteness(gram: Array) -> bool:
    """Return whether `gram` is non-Hermitian or has a negative eigenvalue, beyond the error of its entries."""
    magnitude = abs(gram).max()
    if abs(gram - gram.conj().T).max() > KERNEL_VALUE_RTOL * magnitude:
        return True
    eigenvalues = ScaledEigensystem(gram, np.full(len(gram), magnitude)).values
    return bool(eigenvalues.min(initial=0) < -KERNEL_VALUE_RTOL * MARGIN)


def _is_termwise_semidefinite(problem: RefinementProblem) -> bool:
    """Return whether G - K is a sum of positive semi-definite terms.

    An atom that is not declared positive semi-definite is tested on a sample, unless it is the only term of G, which
    is positive semi-definite by assumption.
    """
    if len(problem.G.terms) != 1:
        for atom, _ in problem.terms:
            if atom.definite(problem.dimension):
                continue
            gram = atom.compute_gram(problem.region.draw_points(SAMPLE_COUNT))
            if ScaledEigensystem(gram).is_semidefinite is False:
                return False
    return bool(are_differences_semidefinite(pair for _, pair in problem.terms))


def _decide_by_terms(problem: RefinementProblem) -> Verdict | None:
    """Apply two rules that hold for all atoms: new output directions refine, and a multiple of a term does not."""
    if not problem.K.terms:
        return Verdict(True, "K is zero, and every space contains 0")
    if not _is_termwise_semidefinite(problem):
        return None
    if are_ranges_independent([pair.expand_blocks(atom.width(problem.dimension)) for atom, pair in problem.terms]):
        return Verdict(True, "G - K is positive semi-definite, and its output directions are independent of those of K")
    for atom, pair in problem.changed_terms:
        if are_ranges_independent([pair]) is False:
            diagonal = atom.compute_diagonal_blocks(problem.region.draw_points(SAMPLE_COUNT))
            if abs(diagonal).max() > MIN_NONZERO_DIAGONAL:
                return Verdict(False, f"K and G - K both have a term {atom!r} in the same output direction")
    return None


def _decide_by_degree(problem: RefinementProblem) -> Verdict | None:
    """Decide on R for polynomials of one input, which their values at more points than their degree determine."""
    points = problem.region.points
    if points is None or problem.dimension > 1:
        return None
    degrees = [get_polynomial_degree(atom, 1) for atom, _ in problem.terms]
    if any(degree is None or degree >= len(points) for degree in degrees):
        return None
    return decide_by_spectra(replace(problem, region=Region.from_domain(Reals(1))))


def _decide_by_base_kernels(problem: RefinementProblem) -> Verdict | None:
    reduction = reduce_to_base_kernels(problem)
    if reduction is None:
        return None
    base_problem, description = reduction
    verdict = decide_refinement(base_problem)
    return replace(verdict, reason=f"{description}, {verdict.reason}")


FINITE_REGION_RULES: tuple[Rule, ...] = (_decide_by_base_kernels, _decide_by_degree, decide_on_points, _decide_by_terms)
INFINITE_REGION_RULES: tuple[Rule, ...] = (
    _decide_by_base_kernels,
    decide_by_spectra,
    decide_by_brownian_bridges,
    decide_by_features,
    decide_by_membership,
    decide_by_markov_norms,
    _decide_by_terms,
)


def decide_refinement(problem: RefinementProblem) -> Verdict:
    """Return the first conclusive verdict of the rules, or else the first undecided one."""
    if not problem.changed_terms:
        return Verdict(True, "K and G are the same kernel")
    rules = INFINITE_REGION_RULES if problem.region.points is None else FINITE_REGION_RULES
    undecided_verdicts = []
    for rule in rules:
        verdict = rule(problem)
        if verdict is None:
            continue
        if verdict.holds is not None:
            return verdict
        undecided_verdicts.append(verdict)
    if undecided_verdicts:
        return undecided_verdicts[0]
    return Verdict(None, _explain_missing_rule(problem))


def _explain_missing_rule(problem: RefinementProblem) -> str:
    """Return the reason for a `problem` to which no rule applies."""
    atoms = [atom for atom, _ in problem.terms if get_declared_spectrum(atom, problem.dimension) is None]
    if atoms:
        names = format_names(map(repr, atoms))
        return f"the intersection of the space of {names} with those of the other terms is unknown"
    return (
        "on a bounded domain the space of a rough kernel contains every smooth function, and no rule compares the "
        "norms of this pair"
    )
