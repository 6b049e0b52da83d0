"""A regularization path with its validation curve."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ..records import Validation
from ..spaces.function import Function, Path
from ..spaces.rkbs import SparseFunction
from .drawing import MARKER_COLOR, LegendEntry, draw_legend, resolve_axes
from .outputs import convert_observations

MIN_LOG_AXIS_RATIO = 10
"""Validation errors that span more than this ratio get a logarithmic axis."""


def _compute_validation_curve(fits: Path[Any], chosen: Function | None, X: Any, Y: Any) -> Validation | None:
    data = convert_observations(fits[0], X, Y)
    if len(data.X):
        errors = [np.nanmean(abs(f.evaluate(data.X) - data.Y) ** 2) for f in fits]
        return Validation("held-out data", fits.regs, np.array(errors))
    if chosen is None:
        return None
    if chosen.report is None or chosen.report.validation is None:
        raise ValueError("chosen has no validation curve: fit it with `reg` left out, or give held-out X and Y")
    return chosen.report.validation


def _draw_validation_curve(ax: Axes, curve: Validation, reg: float) -> list[LegendEntry]:
    (line,) = ax.plot(curve.regs, curve.errors, ".-", color="C1")
    marker = ax.axvline(reg, color=MARKER_COLOR, linestyle="--", linewidth=1)
    is_logarithmic = np.nanmax(curve.errors) > MIN_LOG_AXIS_RATIO * np.nanmin(curve.errors) > 0
    ax.set(yscale="log" if is_logarithmic else "linear", ylabel="validation error")
    return [(line, f"error: {curve.method}"), (marker, f"reg = {reg:.3g}")]


def path(
    fits: Path[Any],
    X: ArrayLike | None = None,
    Y: ArrayLike | None = None,
    *,
    chosen: Function | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the number of centers of each sparse fit, or the norm of each ridge fit, against `reg`.

    A twin axis shows the validation curve, if there is one. A dashed line marks the `reg` of `chosen`, or the best.

    Parameters
    ----------
    fits : Path
        The result of `space.path`.
    X : array-like of shape (n, d) or (n,), optional
        Held-out inputs, on which the mean squared error of each fit is computed.
    Y : array-like of shape (n, T) or (n,), optional
        Held-out observations, with NaN where missing. Columns are matched to the outputs by name.
    chosen : Function, optional
        A fit whose `reg` was chosen by validation. Without `X` and `Y`, its validation curve is drawn.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that hold the sizes of the fits.

    Raises
    ------
    TypeError
        If `fits` is not a non-empty `Path`.
    ValueError
        If the data do not match the fits, or `chosen` has no validation curve and no data are given.

    Notes
    -----
    The cost is one evaluation of each fit at `X`, and one product with the Gram matrix for each ridge fit.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> from rkspaces import plot
    >>> x = np.linspace(0, 6, 20)
    >>> fits = rk.RKBS(rk.Gaussian()).path(x[::2], np.sin(x[::2]), regs=[0.1, 0.01])
    >>> plot.path(fits, x[1::2], np.sin(x[1::2])).get_ylabel()
    'centers'
    """
    if not isinstance(fits, Path) or not len(fits):
        raise TypeError(f"fits is {fits!r}, but must be what `space.path` returns")
    curve = _compute_validation_curve(fits, chosen, X, Y)
    is_sparse = isinstance(fits[0], SparseFunction)
    name = "centers" if is_sparse else "norm"
    sizes = [len(f.centers) if is_sparse else f.norm() for f in fits]
    ax = resolve_axes(ax)
    (line,) = ax.plot(fits.regs, sizes, ".-", color="C0")
    ax.set(xscale="log", yscale="linear" if is_sparse or not min(sizes) else "log", xlabel="reg", ylabel=name)
    if curve is not None:
        reg = chosen.reg if chosen is not None and chosen.reg else curve.regs[np.nanargmin(curve.errors)]
        error_ax = ax.twinx()
        entries = [(line, name), *_draw_validation_curve(error_ax, curve, reg)]
        draw_legend(error_ax, entries, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax
