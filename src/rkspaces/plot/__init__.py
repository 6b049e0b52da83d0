"""Plots of fits and kernels, with matplotlib.

Each function draws on the axes `ax`, or on those of a new figure, and returns them. Names from the caller, given as
`labels` or as the columns of a table, are shown as plain text: `$` and `_` have no special meaning.
"""

from .calibration import draw_calibration
from .fields import field
from .fits import fit
from .lebesgue_functions import lebesgue
from .matrices import output_matrix
from .paths import path
from .posterior import draw_posterior_maps, draw_posterior_samples

__all__ = [
    "draw_calibration",
    "draw_posterior_maps",
    "draw_posterior_samples",
    "field",
    "fit",
    "lebesgue",
    "output_matrix",
    "path",
]
