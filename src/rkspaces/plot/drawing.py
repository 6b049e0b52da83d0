"""The colors, markers, legends and color scales that all plots share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from ..records import Array

type LegendEntry = tuple[Any, str]
"""An artist and its label."""

PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
MARKER_COLOR = "0.2"
HIGHLIGHT_COLOR = "crimson"
MAX_LABELED_OUTPUTS = 12
"""With more outputs than this, a legend or the entries of their matrix would be illegible."""

MAX_SPARSE_SCATTER = 60
MAX_VECTOR_SCATTER = 2000
"""Beyond these numbers of observations the markers shrink, and beyond the second they are rasterized."""


def resolve_axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def draw_legend(ax: Axes, entries: Sequence[LegendEntry], **options: Any) -> None:
    """Draw a legend. Its texts are set afterwards, because matplotlib omits a label that starts with an underscore."""
    legend = ax.legend([artist for artist, _ in entries], ["-"] * len(entries), fontsize="small", **options)
    for text, (_, name) in zip(legend.get_texts(), entries):
        text.set(text=name, **PLAIN_TEXT)


def draw_colorbar(ax: Axes, image: Any, name: str) -> None:
    ax.figure.colorbar(image, ax=ax).set_label(name, **PLAIN_TEXT)


def draw_contours(ax: Axes, grid: Array, values: Array, name: str, colormap: str | None = None) -> Any:
    surfaces = np.column_stack([grid, values]).T.reshape(3, math.isqrt(len(grid)), -1)
    image = ax.contourf(*surfaces, levels=20, cmap=colormap)
    draw_colorbar(ax, image, name)
    return image


def select_marker_style(point_count: int) -> dict[str, Any]:
    style = {"markeredgewidth": 0, "alpha": 0.45}
    if point_count < MAX_SPARSE_SCATTER:
        return style | {"markersize": 5}
    if point_count < MAX_VECTOR_SCATTER:
        return style | {"markersize": 3.5}
    return style | {"markersize": 1.5, "rasterized": True}


def select_components(values: Array) -> dict[str, Callable[[Array], Array]]:
    """Return the function that extracts each real component of `values`, by the prefix of its label."""
    return {"Re ": np.real, "Im ": np.imag} if values.dtype.kind == "c" else {"": np.real}
