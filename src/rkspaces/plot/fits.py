"""A fitted function as curves, as a map, or against its observations."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from .._checks import check_number
from ..data.containers import compute_jointly
from ..data.problem import Problem
from ..kernels.domains import Box
from ..records import Array
from ..spaces.function import Function
from ..spaces.rkbs import SparseFunction
from .drawing import (
    HIGHLIGHT_COLOR,
    MARKER_COLOR,
    MAX_LABELED_OUTPUTS,
    LegendEntry,
    draw_contours,
    draw_legend,
    resolve_axes,
    select_components,
    select_marker_style,
)
from .inputs import MAP_SIDE_POINT_COUNT, InputAxes, build_curve_points, build_grid, build_input_axes, resolve_box
from .outputs import convert_observations, select_named_outputs

MAX_CENTER_LINES = 60
"""With more centers than this, vertical lines through them would hide the curves."""


def _get_marked_centers(f: Function) -> Array:
    """Return the centers to mark: none for a full ridge fit, whose centers are its data."""
    is_full_fit = not isinstance(f, SparseFunction) and f.report is not None and not f.report.restricted
    return f.centers[:0] if is_full_fit else f.centers


def _draw_centers(ax: Axes, centers: Array) -> Any:
    if centers.shape[1] == 2:
        x, y = centers.T
        return ax.scatter(x, y, s=45, facecolors="none", edgecolors=HIGHLIGHT_COLOR, linewidths=1.1, zorder=3)
    transform = ax.get_xaxis_transform()
    if len(centers) <= MAX_CENTER_LINES:
        ax.vlines(centers[:, 0], 0, 1, transform=transform, color="0.85", linewidth=0.7, zorder=0)
    heights = np.full(len(centers), 0.018)
    return ax.plot(centers[:, 0], heights, "^", transform=transform, color=MARKER_COLOR, markersize=4)[0]


def _draw_curves(
    ax: Axes, f: Function, data: Problem, box: Box, inputs: InputAxes, names: dict[int, str], band: float
) -> list[LegendEntry]:
    grid = build_curve_points(box, _get_marked_centers(f))
    values = f.evaluate(grid)
    half_widths = None
    if band and f.reg and hasattr(f, "std"):
        half_widths = band * f.std(grid).reshape(values.shape)
    components = select_components(values)
    grid_x = inputs.transform_points(grid)[:, 0]
    data_x = inputs.transform_points(data.X)[:, 0]
    entries = []
    for output, name in names.items():
        for prefix, get_component in components.items():
            curve = get_component(values[:, output])
            (line,) = ax.plot(grid_x, curve, linewidth=1.6, zorder=3, label=prefix + name)
            observations = np.where(np.isnan(data.Y[:, output]), np.nan, get_component(data.Y[:, output]))
            ax.plot(data_x, observations, "o", color=line.get_color(), **select_marker_style(len(data_x)))
            if half_widths is not None:
                lower = curve - half_widths[:, output]
                upper = curve + half_widths[:, output]
                ax.fill_between(grid_x, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
            entries.append((line, prefix + name))
    return entries if len(entries) <= MAX_LABELED_OUTPUTS else []


def draw_map(ax: Axes, grid: Array, values: Array, data: Problem, inputs: InputAxes, output: int, name: str) -> None:
    """Draw one `output` of the (m, T) `values` on `grid`, and the observations on the same color scale."""
    image = draw_contours(ax, inputs.transform_points(grid), values[:, output].real, name)
    x, y = inputs.transform_points(data.X).T
    ax.scatter(x, y, c=data.Y[:, output].real, norm=image.norm, s=14, edgecolors="w", linewidths=0.4)


def _draw_parity_plot(ax: Axes, f: Function, data: Problem, names: dict[int, str]) -> None:
    values = f.evaluate(data.X).real
    entries = []
    for output, name in names.items():
        (markers,) = ax.plot(data.Y[:, output].real, values[:, output], ".", markersize=4, alpha=0.6)
        entries.append((markers, name))
    mean = values[:, list(names)].mean()
    ax.axline((mean, mean), slope=1, color=MARKER_COLOR, linewidth=0.8)
    ax.set(xlabel="observed", ylabel="fitted")
    if len(entries) <= MAX_LABELED_OUTPUTS:
        draw_legend(ax, entries)


def fit(
    f: Function,
    X: ArrayLike | None = None,
    Y: ArrayLike | None = None,
    *,
    domain: Box | None = None,
    outputs: Hashable | Sequence[Hashable] | None = None,
    labels: Sequence[str] | None = None,
    band: float = 2.0,
    ax: Axes | None = None,
) -> Axes:
    """Draw a function with its centers and, optionally, data.

    With one input, each output is a curve. With two, the real part of one output is a map. With more, the fitted
    values are drawn against the observed ones. An input that holds dates gets a date axis.

    Parameters
    ----------
    f : Function
        The function to draw.
    X : array-like of shape (n, d) or (n,), optional
        The inputs of the data. They are required if d > 2.
    Y : array-like of shape (n, T) or (n,), optional
        The observations, with NaN where missing. Columns are matched to the outputs by name.
    domain : Box, optional
        The region to draw. By default it is the bounding box of the data and the centers.
    outputs : int, name or sequence of them, optional
        The outputs to draw. By default all, or the first for a map. An integer is always an index.
    labels : sequence of str of length T, optional
        The names of the outputs. By default those of the table that `f` was fitted to, or of `Y`.
    band : float, default 2.0
        The half-width of a ridge fit's error band, in standard deviations. 0 draws none.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    TypeError
        If `f` is not a function or `domain` is not a `Box`.
    ValueError
        If the data, `outputs` or `labels` do not match `f`, or no region is determined.

    Notes
    -----
    The cost is that of `f` and `f.std` at about 1,000 points for curves, and of `f` at 14,400 points for a map.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> from rkspaces import plot
    >>> x = np.linspace(0, 6, 20)
    >>> f = rk.RKHS(rk.Gaussian()).fit(x, np.sin(x), noise=0.1)
    >>> plot.fit(f, x, np.sin(x), labels=["sine"]).get_legend().get_texts()[0].get_text()
    'sine'
    """
    X, Y = compute_jointly(X, Y)
    data = convert_observations(f, X, Y)
    dimension = data.X.shape[1]
    band = check_number(band, "band", ends="[)")
    names = select_named_outputs(data, outputs, labels, is_map=dimension == 2)
    if dimension > 2:
        if not len(data.X):
            raise ValueError("a function of more than two inputs is drawn against its observations, so give X and Y")
        ax = resolve_axes(ax)
        _draw_parity_plot(ax, f, data, names)
        return ax
    box = resolve_box(domain, np.vstack([data.X, f.centers]))
    inputs = build_input_axes(data.columns, data.date_columns, dimension, X)
    ax = resolve_axes(ax)
    entries = []
    if dimension == 1:
        entries = _draw_curves(ax, f, data, box, inputs, names, band)
    else:
        ((output, name),) = names.items()
        grid = build_grid(box, MAP_SIDE_POINT_COUNT)
        draw_map(ax, grid, f.evaluate(grid), data, inputs, output, name)
    if len(centers := _get_marked_centers(f)):
        entries.append((_draw_centers(ax, inputs.transform_points(centers)), f"{len(centers)} centers"))
    inputs.decorate_axes(ax, box)
    if entries:
        draw_legend(ax, entries)
    return ax
