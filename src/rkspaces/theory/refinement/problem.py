"""A pair of kernels on a region, in the normal form that the rules use."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...kernels.base import Atom, Kernel
from ...kernels.domains import Points
from ...records import Array
from .matrix_pairs import MatrixPair, sum_pairs
from .regions import Region

MAX_MATRIX_ORDER = 1500
"""The order of the largest matrix that a rule decomposes."""

MAX_LISTED_NAMES = 3
"""The number of names that the reason of a verdict lists."""

type PairedTerm = tuple[Atom, MatrixPair]


@dataclass(frozen=True, eq=False)
class RefinementProblem:
    """The decision problem of whether `G` refines `K` on `region`."""

    K: Kernel
    G: Kernel
    region: Region

    @property
    def dimension(self) -> int:
        return self.region.dimension

    @cached_property
    def output_count(self) -> int:
        return max(self.K.get_block_size(self.dimension), self.G.get_block_size(self.dimension))

    @cached_property
    def terms(self) -> list[PairedTerm]:
        """Each atom with its matrices in K and in G, unless both are zero."""
        groups: dict[Hashable, tuple[Atom, list[Array], list[Array]]] = {}
        for kernel, is_new in ((self.K, False), (self.G, True)):
            for term in kernel.summands:
                _, old_matrices, new_matrices = groups.setdefault(term.atom.key, (term.atom, [], []))
                matrices = new_matrices if is_new else old_matrices
                matrices.append(term.expand_matrix(self.output_count, self.dimension))
        terms = [(atom, _pair_summands(old, new)) for atom, old, new in groups.values()]
        return [(atom, pair) for atom, pair in terms if pair.old.any() or pair.new.any()]

    @property
    def changed_terms(self) -> list[PairedTerm]:
        return [(atom, pair) for atom, pair in self.terms if not pair.is_unchanged]

    def restrict_to_points(self, points: Array) -> RefinementProblem:
        return RefinementProblem(self.K, self.G, Region.from_domain(Points(points)))


def _pair_summands(old_matrices: list[Array], new_matrices: list[Array]) -> MatrixPair:
    """Return the pair of the two sums. A summand that is in both lists cancels exactly in the difference."""
    zero = np.zeros((old_matrices + new_matrices)[0].shape)
    added = list(new_matrices)
    removed = []
    common = []
    for matrix in old_matrices:
        index = next((i for i, other in enumerate(added) if np.array_equal(matrix, other)), None)
        if index is None:
            removed.append(matrix)
        else:
            common.append(added.pop(index))
    changed_pair = MatrixPair.from_matrices(sum(removed, zero), sum(added, zero))
    return sum_pairs([changed_pair, *(MatrixPair.from_matrices(matrix, matrix) for matrix in common)])


def format_names(names: Iterable[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` distinct `names`, and append the count of the others."""
    distinct_names = list(dict.fromkeys(names))
    text = ", ".join(distinct_names[:MAX_LISTED_NAMES])
    if len(distinct_names) > MAX_LISTED_NAMES:
        text += f" and {len(distinct_names) - MAX_LISTED_NAMES} more"
    return text


def format_point_count(count: int) -> str:
    return "the point" if count == 1 else f"the {count:,} points"
