"""The `centers=` argument of a fit on streamed data."""

import numbers
from typing import Any

import numpy as np

from .._checks import check_count
from ..data.conversion import convert_points, copy_readonly
from ..data.dataset import Dataset
from ..data.summary import SAMPLE_SIZE, DataSummary, summarize_dataset
from ..kernels.base import Kernel
from ..records import Array
from ..solvers.centers.pivoting import select_center_rows

CANDIDATES_PER_CENTER = 10
"""A requested number of centers is selected from a sample that is larger by this factor."""


def is_center_count(centers: Any) -> bool:
    """Test whether `centers` is a single number, and hence the number of centers to select."""
    return isinstance(centers, numbers.Number) or getattr(centers, "shape", None) == ()


def summarize_with_centers(kernel: Kernel, dataset: Dataset, centers: Any) -> tuple[DataSummary, Array]:
    """Check all rows of `dataset`. Return their summary, and a checked copy of `centers` or that many of the inputs.

    The caller binds `kernel` to the returned centers.
    """
    count = check_count(np.asarray(centers).item(), "centers") if is_center_count(centers) else 0
    summary = summarize_dataset(dataset, kernel.check_points, max(SAMPLE_SIZE, CANDIDATES_PER_CENTER * count))
    sample = summary.sample.points
    kernel = kernel.bind_inputs(sample)
    stride = 1 + summary.dimension if dataset.has_gradients else 1
    summary.check_outputs(kernel.check_outputs, stride)
    if count:
        return summary, copy_readonly(sample[select_center_rows(kernel, sample, count)])
    centers = kernel.encode_categories(centers, summary.dimension)
    points = convert_points(centers, "centers", dimension=summary.dimension, columns=summary.template.columns)
    kernel.check_points(points, "centers")
    return summary, copy_readonly(points)
