"""The properties of a kernel that the fast multipole product requires."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from .._core.gram import Profile
from ..records import Array


@dataclass(frozen=True, eq=False)
class RadialFunction:
    """A function of r = |u / `length_scales`| for u = x - z, times each product of `difference_count` entries of u.

    The `profile` evaluates the radial factor, which must be analytic for r > 0 and decrease in modulus. `is_entire`
    declares it analytic at u = 0 too. `bound_modulus(max_modulus, max_imaginary)`, if given, bounds the factor for
    complex u / `length_scales` that has at most that Euclidean norm, and one non-real entry with at most that
    imaginary part.
    """

    profile: Profile
    length_scales: Array
    difference_count: int = 0
    is_entire: bool = False
    bound_modulus: Callable[[float, float], float] | None = None

    @property
    def dimension(self) -> int:
        return len(self.length_scales)

    @cached_property
    def component_powers(self) -> Array:
        """The (components, d) powers of u, in the order of the tile product's output."""
        products = combinations_with_replacement(range(self.dimension), self.difference_count)
        return np.array([np.bincount(np.array(axes, int), minlength=self.dimension) for axes in products])

    def evaluate_components(self, differences: Array) -> Array:
        """Return the (components, n) values at the (n, d) `differences`."""
        values = np.empty((1, len(differences)))
        self.profile.fill_tile(np.zeros((1, self.dimension)), np.ascontiguousarray(differences), values)
        if not self.difference_count:
            return values
        return values * np.prod(differences ** self.component_powers[:, None, :], axis=2)
