"""The matrix that couples the outputs."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ..data.conversion import convert_finite
from ..data.labels import check_square_labels, get_column_labels
from ..kernels.base import Kernel
from ..records import Array
from ..spaces.function import Function
from .drawing import MAX_LABELED_OUTPUTS, PLAIN_TEXT, draw_colorbar, resolve_axes
from .outputs import resolve_output_names

MAX_TICK_COUNT = 25
DARK_CELL_FRACTION = 0.6
"""Matrix entries above this fraction of the largest have a dark background, and so white text."""


def _compute_output_matrix(source: Function | Kernel | ArrayLike) -> Array:
    """Return a given matrix, or the sum of the matrices of a kernel's terms."""
    kernel = source.kernel if isinstance(source, Function) else source
    if not isinstance(kernel, Kernel):
        check_square_labels(kernel, "the matrix")
        matrix = convert_finite(kernel, "the matrix")
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
            raise ValueError(f"the matrix has shape {matrix.shape}, but must be square, (T, T)")
        return matrix
    if not all(atom.scalar for atom, _ in kernel.summands):
        raise ValueError(f"{kernel!r} has no one output matrix; draw K(x, x) from its `diagonal` instead")
    size = source.coef.shape[1] if isinstance(source, Function) else kernel.get_block_size(1)
    return np.sum([term.expand_matrix(size, 1) for term in kernel.summands], axis=0)


def output_matrix(
    source: Function | Kernel | ArrayLike,
    *,
    labels: Sequence[str] | None = None,
    correlation: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the matrix that couples the outputs: A for the kernel k * A, and the sum of the matrices for a sum.

    Parameters
    ----------
    source : Function, Kernel or array-like of shape (T, T)
        The fit or kernel whose matrix is drawn, or the matrix itself. A complex one is drawn by its absolute values.
    labels : sequence of str of length T, optional
        The names of the outputs. By default those of the fit, or the columns of a table.
    correlation : bool, default False
        Whether to scale the matrix to a unit diagonal.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If the kernel is not a sum of scalar kernels times matrices, the matrix is not square, or `correlation` is
        true and its diagonal is not positive.

    Notes
    -----
    The cost is O(T²) for each term.

    Examples
    --------
    >>> import rkspaces as rk
    >>> from rkspaces import plot
    >>> ax = plot.output_matrix(rk.Gaussian() * [[4, -1], [-1, 1]], correlation=True)
    >>> [text.get_text() for text in ax.texts]
    ['1.00', '-0.50', '-0.50', '1.00']
    """
    matrix = _compute_output_matrix(source)
    stored_names = source.output_names if isinstance(source, Function) else get_column_labels(source)
    names = resolve_output_names(labels, stored_names, len(matrix))
    matrix = abs(matrix) if matrix.imag.any() else matrix.real
    if correlation:
        if not (matrix.diagonal() > 0).all():
            raise ValueError(f"the diagonal is {matrix.diagonal()}, but correlations need a positive one")
        matrix = matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    ax = resolve_axes(ax)
    limit = float(abs(matrix).max()) or 1.0
    draw_colorbar(ax, ax.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit), "correlation" if correlation else "")
    tick_step = 1 + len(names) // MAX_TICK_COUNT
    ticks = range(0, len(names), tick_step)
    ax.set_xticks(ticks, names[::tick_step], rotation=45, ha="right", rotation_mode="anchor", **PLAIN_TEXT)
    ax.set_yticks(ticks, names[::tick_step], **PLAIN_TEXT)
    if len(matrix) <= MAX_LABELED_OUTPUTS:
        for (row, column), value in np.ndenumerate(matrix):
            text = f"{value:.2f}" if correlation else f"{value:.3g}"
            color = "w" if abs(value) > DARK_CELL_FRACTION * limit else "k"
            ax.text(column, row, text, color=color, size=8, ha="center", va="center")
    return ax
