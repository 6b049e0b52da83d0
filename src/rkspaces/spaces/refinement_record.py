"""The record of `select_refinement`."""

from dataclasses import dataclass

from ..records import Array, Storable


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Storable):
    """Record the validation error of each kernel that `select_refinement` compared.

    Parameters
    ----------
    steps : tuple of str
        The name of each kernel of the chain.
    regs : ndarray of shape (n_kernels,)
        The value of ``reg`` at which each kernel was scored.
    errors : ndarray of shape (n_kernels,)
        The weighted mean squared validation errors. An error is infinite if the fit is ill-conditioned.
    best : int
        The index of the selected kernel.
    method : str
        The validation scheme.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> x = np.linspace(-1, 1, 20)
    >>> rk.select_refinement([rk.Constant(), rk.Polynomial(1)], x, 2 * x).selection.best
    1
    """

    steps: tuple[str, ...]
    regs: Array
    errors: Array
    best: int
    method: str

    def __repr__(self) -> str:
        lines = [f"step {'error':>11} {'reg':>9}  kernel ({self.method})"]
        for index, (step, reg, error) in enumerate(zip(self.steps, self.regs, self.errors)):
            marker = "*" if index == self.best else " "
            lines.append(f"{marker}{index:3d} {error:11.5g} {reg:9.3g}  {step}")
        return "\n".join(lines)
