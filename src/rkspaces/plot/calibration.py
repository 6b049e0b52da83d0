"""The coverage of prediction intervals on held-out data."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike
from scipy.special import erf
from scipy.stats import binom

from ..data.problem import Problem
from ..data.training import convert_training_data
from ..records import Array
from ..spaces.rkhs_function import RKHSFunction
from .drawing import MARKER_COLOR, MAX_LABELED_OUTPUTS, draw_legend, resolve_axes
from .outputs import select_named_outputs
from .posterior import check_has_posterior

NOMINAL_COVERAGES = np.linspace(0, 1, 101)
REPORTED_COVERAGE = 0.95
"""The probability of the interval that a calibration plot reports in its legend, and of its sampling band."""


def _compute_interval_levels(f: RKHSFunction, problem: Problem, noise: Array | None) -> list[Array]:
    """Return for each output the probabilities of the narrowest central intervals that hold its observations."""
    std = f.std(problem.X, include_noise=noise is None).reshape(problem.Y.shape)
    if noise is not None:
        std = np.hypot(std, noise)
    residuals = problem.Y - f.evaluate(problem.X)
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = np.where(residuals == 0, 0, abs(residuals) / std)
    levels = -np.expm1(-(scores**2)) if residuals.dtype.kind == "c" else erf(scores / math.sqrt(2))
    return [column[weights > 0] for column, weights in zip(levels.T, problem.entry_weights.T)]


def draw_calibration(
    f: RKHSFunction,
    X: ArrayLike,
    Y: ArrayLike,
    *,
    noise: ArrayLike | None = None,
    outputs: Hashable | Sequence[Hashable] | None = None,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the fraction of held-out observations inside each central prediction interval, against its probability.

    A curve below the diagonal means that the intervals are too narrow. The gray band holds 95% of the fractions of a
    calibrated model with independent residuals, for the output with the fewest observations. A complex observation
    has disks in place of intervals.

    Parameters
    ----------
    f : RKHSFunction
        A ridge fit.
    X : array-like of shape (n, d) or (n,)
        Inputs that `f` was not fitted to.
    Y : array-like of shape (n, T) or (n,)
        Their observations, with NaN where missing. Columns are matched to the outputs by name.
    noise : float or array-like of shape (T,), (n,) or (n, T), optional
        The standard deviations of these observations. By default they are `f.noise`.
    outputs : int, name or sequence of them, optional
        The outputs to draw, by default all that have an observation. An integer is always an index.
    labels : sequence of str of length T, optional
        The names of the outputs. By default those of the table that `f` was fitted to, or of `Y`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on. The legend gives the coverage of each output's 95% interval.

    Raises
    ------
    TypeError
        If `f` is not an `RKHSFunction`.
    ValueError
        If the data do not match `f`, no selected output is observed, or `noise` is needed and not given.

    Notes
    -----
    The cost is that of `f` and `f.std` at `X`.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> from rkspaces import plot
    >>> x = np.linspace(0, 6, 40)
    >>> f = rk.RKHS(rk.Gaussian()).fit(x[::2], np.sin(x[::2]), noise=0.1)
    >>> plot.draw_calibration(f, x[1::2], np.sin(x[1::2])).get_legend().get_texts()[0].get_text()
    'output 0: 100%'
    """
    check_has_posterior(f)
    data = convert_training_data(X, Y, noise=noise, reference=f, allow_empty=True)
    names = select_named_outputs(data.problem, outputs, labels, is_map=False)
    observed_mask = data.problem.entry_weights.any(axis=0)
    names = {output: name for output, name in names.items() if observed_mask[output]}
    if not names:
        raise ValueError("Y has no observation of the selected outputs, but a calibration plot needs held-out values")
    all_levels = _compute_interval_levels(f, data.problem, data.noise)
    ax = resolve_axes(ax)
    entries = []
    for output, name in names.items():
        levels = np.sort(all_levels[output])
        (line,) = ax.plot(NOMINAL_COVERAGES, np.searchsorted(levels, NOMINAL_COVERAGES, "right") / len(levels))
        entries.append((line, f"{name}: {np.mean(levels <= REPORTED_COVERAGE):.0%}"))
    min_count = min(len(all_levels[output]) for output in names)
    lower_counts, upper_counts = binom.interval(REPORTED_COVERAGE, min_count, NOMINAL_COVERAGES)
    ax.fill_between(NOMINAL_COVERAGES, lower_counts / min_count, upper_counts / min_count, color="0.88", zorder=0)
    ax.axline((0, 0), slope=1, color=MARKER_COLOR, linewidth=0.8, zorder=1)
    ax.set(xlabel="nominal coverage", ylabel="observed coverage", xlim=(0, 1), ylim=(0, 1))
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(PercentFormatter(1, 0))
    if len(entries) <= MAX_LABELED_OUTPUTS:
        draw_legend(ax, entries, title=f"inside the {REPORTED_COVERAGE:.0%} interval", title_fontsize="small")
    return ax
