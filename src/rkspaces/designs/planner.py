"""The choice of a design for a sparse fit, with every threshold that it depends on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._resources import memory_limit
from ..data.dataset import Dataset, wrap_problem
from ..data.problem import Problem
from ..data.subsampling import sample_covering_rows
from ..data.summary import summarize_dataset
from ..kernels.base import Kernel
from ..kernels.multipole import find_multipole_dimension
from ..records import Array
from .base import Design, ResidualLoss
from .kernel import HalfStoredDesign, KernelDesign, StoredDesign
from .markov import MarkovDesign, is_markov
from .matrix import MatrixDesign, TallDesign
from .matrix_free import MatrixFreeDesign
from .multipole import MultipoleDesign
from .series import SeriesDesign, is_semiseparable
from .single_precision import SinglePrecisionDesign, build_single_precision_products
from .streamed import StreamedDesign

MAX_DENSE_SERIES_ENTRIES = 1 << 18
"""Up to this number of entries, a stored Gram matrix is faster than semiseparable products."""

MEMORY_DIVISOR = 4
"""Stored kernel values may take the memory limit divided by this. The working set and the solver need the rest."""

MAX_STORED_GRAM_BYTES = 1 << 29
"""A larger Gram matrix is recomputed in tiles, since reading it saves little time."""

MAX_FULL_GRAM_ORDER = 600
"""Above this order, storing one triangle of a symmetric Gram matrix is faster than storing all of it."""

MIN_TALL_ASPECT_RATIO = 4
"""From this number of rows per column, the full normal matrix of an explicit design can reduce the total cost."""

MIN_STREAMED_ROWS_PER_CANDIDATE = 20
"""With fewer rows per candidate, the columns of a working set take less memory than the streamed moments."""

MAX_UNSTREAMED_BYTES = 1 << 28
"""Rows are streamed if they and the columns of all candidates would exceed this size."""

MAX_MULTIPOLE_COST_RATIO = 0.4
"""The multipole product is used up to this fraction of the direct cost. A symmetric product saves nearly as much."""

SINGLE_PRECISION_COST_RATIO = 0.25
"""The cost of a product in single precision, relative to the direct one."""

MAX_MULTIPOLE_COLUMN_BYTES = 1 << 30
"""Beside multipole products, larger columns of a working set are recomputed, which keeps the memory near O(n T)."""

MIN_SUBSAMPLED_ROW_COUNT = 8000
SUBSAMPLE_DIVISOR = 8
"""From this number of rows, a fit with expensive rounds starts from a sample that is smaller by the divisor."""

MAX_SUBSAMPLE_FRACTION = 0.5
"""A sample that needs more of the rows to observe every output saves no time."""

SERIES_BYTES_PER_ENTRY = 64
"""A series design holds about eight copies of the data."""

SERIES_SAMPLE_ROW_COUNT = 100
"""The number of rows that are read to test a kernel for semiseparability."""


class Subsample(NamedTuple):
    """The `design` of some rows, and the index of each of its `candidates` in the design of all rows."""

    design: KernelDesign
    candidates: Array


def plan_design(
    kernel: Kernel, problem: Problem, centers: Array | None = None, loss: ResidualLoss | None = None
) -> KernelDesign:
    """Return the fastest in-memory design within the memory limit. The candidates are `centers`, or the inputs."""
    row_count = len(problem.X)
    candidate_count = row_count if centers is None else len(centers)
    if is_semiseparable(kernel, problem.X, centers):
        if loss is None and is_markov(kernel):
            return MarkovDesign(kernel, problem, centers)
        if row_count * candidate_count > MAX_DENSE_SERIES_ENTRIES:
            return SeriesDesign(kernel, problem, centers)

    stored_design = StoredDesign(kernel, problem, centers)
    base_kernel = stored_design.base_kernel
    column_count = candidate_count * stored_design.width
    gram_bytes = base_kernel.dtype.itemsize * row_count * stored_design.width * column_count
    max_bytes = min(memory_limit() // MEMORY_DIVISOR, MAX_STORED_GRAM_BYTES)
    if centers is None and column_count > MAX_FULL_GRAM_ORDER:
        is_symmetric = base_kernel.is_hermitian and base_kernel.is_real
        if is_symmetric and gram_bytes // 2 <= max_bytes:
            return HalfStoredDesign(kernel, problem)
    return stored_design if gram_bytes <= max_bytes else _plan_matrix_free_design(kernel, problem, centers)


def _plan_matrix_free_design(kernel: Kernel, problem: Problem, centers: Array | None) -> MatrixFreeDesign:
    """Return the design with the fastest product that has an error bound: multipole, single precision or direct."""
    max_column_bytes = memory_limit() // MEMORY_DIVISOR
    products = build_single_precision_products(kernel, problem, centers)
    max_cost_ratio = MAX_MULTIPOLE_COST_RATIO * (1 if products is None else SINGLE_PRECISION_COST_RATIO)
    if dimension := find_multipole_dimension(kernel, problem.X):
        design = MultipoleDesign(kernel, problem, centers, min(max_column_bytes, MAX_MULTIPOLE_COLUMN_BYTES), dimension)
        if design.scoring_cost <= max_cost_ratio * design.candidate_count:
            return design
    if products is None:
        return MatrixFreeDesign(kernel, problem, centers, max_column_bytes)
    return SinglePrecisionDesign(kernel, problem, centers, max_column_bytes, products)


def plan_subsample(design: Design, loss: ResidualLoss | None) -> Subsample | None:
    """Return the problem of `design` on a random sample of its rows, or None if that would not save time."""
    if not isinstance(design, KernelDesign) or len(design.problem.X) < MIN_SUBSAMPLED_ROW_COUNT:
        return None
    has_expensive_rounds = isinstance(design, MatrixFreeDesign) or loss is not None
    if isinstance(design, SeriesDesign) or not has_expensive_rounds:
        return None
    rows = sample_covering_rows(design.problem, len(design.problem.X) // SUBSAMPLE_DIVISOR)
    if len(rows) > MAX_SUBSAMPLE_FRACTION * len(design.problem.X):
        return None
    problem = replace(design.problem.select_rows(rows), kept=None)
    sample_design = plan_design(design.kernel, problem, design.centers if design.is_restricted else None, loss)
    candidates = np.arange(design.candidate_count) if design.is_restricted else rows
    order = sample_design.original_indices
    return Subsample(sample_design, candidates if order is None else candidates[order])


def plan_restricted_design(kernel: Kernel, problem: Problem, centers: Array, loss: ResidualLoss | None) -> Design:
    """Return the fastest design on `centers`, which streams the rows of a large `problem`."""
    dataset = wrap_problem(problem)
    if loss is None and should_stream_rows(kernel, dataset, len(centers)):
        return StreamedDesign(kernel, dataset, summarize_dataset(dataset, kernel.check_points), centers)
    return plan_design(kernel, problem, centers, loss)


def plan_matrix_design(matrix: Array, problem: Problem) -> MatrixDesign:
    """Return the fastest design for an explicit (n, m) `matrix`."""
    is_tall = len(matrix) >= MIN_TALL_ASPECT_RATIO * matrix.shape[1]
    if is_tall and matrix.dtype.kind != "c" and problem.has_shared_weights:
        return TallDesign(matrix, problem)
    return MatrixDesign(matrix, problem)


def should_stream_rows(kernel: Kernel, dataset: Dataset, candidate_count: int) -> bool:
    """Return whether a squared-loss fit on supplied candidates should use a `StreamedDesign`."""
    if dataset.is_distributed:
        return True
    if dataset.row_count < MIN_STREAMED_ROWS_PER_CANDIDATE * candidate_count:
        return False
    in_memory_bytes = kernel.dtype.itemsize * dataset.row_count * (candidate_count + dataset.entry_count)
    if in_memory_bytes <= min(memory_limit() // MEMORY_DIVISOR, MAX_UNSTREAMED_BYTES):
        return False
    return not _can_use_series_design(kernel, dataset)


def _can_use_series_design(kernel: Kernel, dataset: Dataset) -> bool:
    """Return whether `dataset` is an in-memory series whose O(n + m) design is within the memory limit."""
    fits_in_memory = SERIES_BYTES_PER_ENTRY * dataset.row_count * dataset.entry_count <= memory_limit()
    if not (dataset.is_in_memory and fits_in_memory):
        return False
    return is_semiseparable(kernel, dataset.read_block(slice(0, SERIES_SAMPLE_ROW_COUNT)).X)
