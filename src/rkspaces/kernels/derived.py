"""The base class of the kernels that are built on another kernel."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from ..data.labels import Labels
from ..records import Array
from .base import Atom, LengthScale, Term, check_is_kernel, define_kernel
from .labeled import ColumnUse
from .matrices import ONE
from .structure import ParameterRanges


@define_kernel
class Derived(Atom):
    """A linear image of the kernel `base`. It distributes over the terms, so in a normal form `base` is an atom."""

    base: Any

    scalar = False

    def __post_init__(self) -> None:
        check_is_kernel(self.base, "the kernel")

    def _check_scalar_base(self) -> None:
        """Raise a ValueError if `base` is matrix-valued."""
        if not self.base.is_scalar:
            raise ValueError(f"{type(self).__name__} takes a scalar kernel, but {self.base!r} is matrix-valued")

    def _bind_functions(self, point: Array) -> Self:
        base = self.base._bind_functions(point)
        return self if base is self.base else replace(self, base=base)

    def _list_column_uses(self, columns: tuple[int, ...], names: Labels) -> set[ColumnUse]:
        return self.base._list_column_uses(columns, names)

    @property
    def _has_atomic_base(self) -> bool:
        """Whether `base` is its own only summand."""
        return len(self.base.summands) == 1 and self.base.summands[0].atom is self.base

    @cached_property
    def summands(self) -> tuple[Term, ...]:
        if self._has_atomic_base:
            return (Term(self, ONE),)
        return tuple(Term(replace(self, base=atom), matrix) for atom, matrix in self.base.summands)

    @property
    def key(self) -> Hashable:
        return super().key if self._has_atomic_base else self._build_terms_key()

    @property
    def parameters(self) -> dict[str, Any]:
        return self.base.parameters

    def with_parameters(self, **values: Any) -> Atom:
        return replace(self, base=self.base.with_parameters(**values))

    def get_length_scales(self) -> dict[str, LengthScale]:
        return self.base.get_length_scales()

    @property
    def learnable(self) -> ParameterRanges:
        return self.base.learnable

    @property
    def real(self) -> bool:
        return self.base.real

    def conjugate(self) -> Atom | None:
        conjugate_base = self.base.conjugate()
        return None if conjugate_base is None else replace(self, base=conjugate_base)

    @property
    def hermitian(self) -> bool:
        return self.base.hermitian

    def definite(self, dimension: int) -> bool | None:
        return self.base.definite(dimension)

    def check_domain(self, X: Array, name: str) -> None:
        self.base.check_domain(X, name)

    def __repr__(self) -> str:
        return super().__repr__().replace("base=", "", 1)
