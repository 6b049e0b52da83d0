"""Conversion of the data arguments of the sparse calls."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks import check_count
from ..data.conversion import convert_points
from ..data.dataset import build_dataset
from ..data.labels import find_label_order
from ..data.problem import Problem
from ..data.training import TrainingData, convert_training_data
from ..designs.base import Design
from ..designs.planner import plan_design, should_stream_rows
from ..designs.streamed import StreamedDesign
from ..kernels.base import Kernel
from ..records import Array
from ..selection.splits import SplitPlan, plan_splits
from ..selection.streamed_splits import StreamedSplits, plan_streamed_splits
from ..solvers.lasso.losses import LossFunction
from .centers import is_center_count, summarize_with_centers
from .function import Function


class SparseData(NamedTuple):
    """The `design` of a caller's data, and `plan_splits`, which takes the caller's `cv`.

    If the design is streamed, `problem` has the labels of the data but no rows.
    """

    design: Design
    problem: Problem
    plan_splits: Callable[[Any], SplitPlan | StreamedSplits]


def convert_sparse_data(
    kernel: Kernel,
    X: Any,
    Y: Any,
    weights: Any,
    intercept: bool,
    centers: Any,
    loss: LossFunction | None,
    *,
    groups: Any = None,
    reference: Function | None = None,
    allow_streaming: bool = True,
) -> SparseData:
    """Check the caller's data and plan its design. Only the squared loss on supplied `centers` can be streamed."""
    if reference is None:
        kernel, X = kernel.bind_table(X, Y)
    can_stream = allow_streaming and loss is None and centers is not None
    if can_stream or is_center_count(centers):
        dataset = build_dataset(X, Y, weights, intercept, groups=groups, reference=reference)
        is_streamed = can_stream and should_stream_rows(kernel, dataset, _count_centers(centers))
        if is_streamed or is_center_count(centers):
            summary, centers = summarize_with_centers(kernel, dataset, centers)
            kernel = kernel.bind_inputs(centers, "centers")
        if is_streamed:
            design = StreamedDesign(kernel, dataset, summary, centers)
            return SparseData(
                design,
                summary.template,
                lambda cv: plan_streamed_splits(dataset, cv, kernel),
            )
    data = convert_training_data(X, Y, weights, intercept, groups=groups, reference=reference)
    kernel, centers = bind_kernel_and_centers(kernel, data.problem, centers)
    return SparseData(
        plan_design(kernel, data.problem, centers, loss), data.problem, partial(_plan_in_memory_splits, data, kernel)
    )


def _plan_in_memory_splits(data: TrainingData, kernel: Kernel, cv: Any) -> SplitPlan:
    return plan_splits(data.problem, data.resolve_cv(cv), data.groups, kernel)


def _count_centers(centers: Any) -> int:
    """Estimate the number of candidates from an unchecked `centers`. An invalid value is refused later."""
    if is_center_count(centers):
        return check_count(np.asarray(centers).item(), "centers")
    return len(centers) if hasattr(centers, "__len__") else 1


def bind_kernel_and_centers(kernel: Kernel, problem: Problem, centers: Any) -> tuple[Kernel, Array | None]:
    """Check `kernel` and `centers` against `problem`. Return the bound kernel and the converted centers."""
    dimension = problem.X.shape[1]
    kernel = kernel.bind_inputs(problem.X)
    if centers is not None:
        centers = kernel.encode_categories(centers, dimension)
        centers = convert_points(centers, "centers", dimension=dimension, columns=problem.columns)
        kernel.check_points(centers, "centers")
    kernel.check_outputs(problem.Y.shape[1], dimension)
    return kernel, centers


def convert_warm_start(warm_start: Any, problem: Problem) -> tuple[Array, Array] | None:
    """Return the centers of `warm_start` and its coefficients in the output order of `problem`, if it has those."""
    if warm_start is None:
        return None
    if not isinstance(warm_start, Function):
        raise TypeError(f"warm_start is {warm_start!r}, but must be a fitted function or None")
    try:
        order = find_label_order(warm_start.output_names, problem.output_names, "warm_start")
    except ValueError:
        return None
    return warm_start.centers, warm_start.coef if order is None else warm_start.coef[:, order]
