"""Sparse and ridge kernel fits with several outputs."""

from ._resources import limits, memory_limit, set_limits, thread_limit
from .kernels.base import Atom, Kernel
from .kernels.categorical import Categorical
from .kernels.cusp import Cusp
from .kernels.custom import Custom, Features
from .kernels.differential import CurlFree, DivergenceFree, WithGradient
from .kernels.domains import Box, Points, Reals
from .kernels.input_maps import Anisotropic, Spherical, Warped
from .kernels.piecewise import BrownianBridge, Step
from .kernels.polynomials import Constant, Monomials, Polynomial, Trend
from .kernels.radial import Exponential, Gaussian, Matern, PoissonRadial, Wendland
from .kernels.transformed import Transformed
from .kernels.waves import Cosine, Fourier, Periodic, Sinc
from .records import Bounds, ConvergenceWarning, IllConditionedError, Report, Validation, Verdict
from .solvers.lasso.custom_loss import Loss
from .solvers.lasso.group_lasso import GroupLassoFit, group_lasso
from .solvers.lasso.losses import Huber, NormLoss
from .solvers.lasso.penalties import Penalty, Power
from .spaces.compression import choose_centers, compress
from .spaces.dual import DualFunction
from .spaces.function import Function, Path, load
from .spaces.neighbor_function import NeighborFunction
from .spaces.refinement_record import Selection
from .spaces.refinement_selection import select_refinement
from .spaces.rkbs import RKBS, SparseFunction
from .spaces.rkhs import RKHS
from .spaces.rkhs_function import RKHSFunction
from .spaces.schur import SchurInverse
from .theory.refinement.chains import Chain, coarsenings, refinements
from .theory.refinement.decide import is_refinement
from .theory.refinement.orders import DiscreteMeasure, augment, augment_matrix, matrix_order, measure_order
from .theory.universality import is_universal

__all__ = [
    "RKBS",
    "RKHS",
    "Anisotropic",
    "Atom",
    "Bounds",
    "Box",
    "BrownianBridge",
    "Categorical",
    "Chain",
    "Constant",
    "ConvergenceWarning",
    "Cosine",
    "CurlFree",
    "Cusp",
    "Custom",
    "DiscreteMeasure",
    "DivergenceFree",
    "DualFunction",
    "Exponential",
    "Features",
    "Fourier",
    "Function",
    "Gaussian",
    "GroupLassoFit",
    "Huber",
    "IllConditionedError",
    "Kernel",
    "Loss",
    "Matern",
    "Monomials",
    "NeighborFunction",
    "NormLoss",
    "Path",
    "Penalty",
    "Periodic",
    "Points",
    "PoissonRadial",
    "Polynomial",
    "Power",
    "RKHSFunction",
    "Reals",
    "Report",
    "SchurInverse",
    "Selection",
    "Sinc",
    "SparseFunction",
    "Spherical",
    "Step",
    "Transformed",
    "Trend",
    "Validation",
    "Verdict",
    "Warped",
    "Wendland",
    "WithGradient",
    "augment",
    "augment_matrix",
    "choose_centers",
    "coarsenings",
    "compress",
    "group_lasso",
    "is_refinement",
    "is_universal",
    "limits",
    "load",
    "matrix_order",
    "measure_order",
    "memory_limit",
    "refinements",
    "select_refinement",
    "set_limits",
    "thread_limit",
]
