"""The normal equations or QR factors of a working set, accumulated from row tiles without storing its columns."""

import numpy as np

from ..data.dataset import Dataset
from ..linalg.arrays import expand_block_indices
from ..linalg.decompositions import compute_qr
from ..linalg.least_squares import LeastSquaresBlock
from ..nystrom.layout import FeatureMap, Layout
from ..nystrom.moments import CenteredMoments, compute_moments
from ..records import Array


class MomentCache:
    """Holds the `moments` of the last support that needed a pass over `dataset`, which takes O(n s^2) time."""

    def __init__(self, dataset: Dataset, features: FeatureMap, layout: Layout) -> None:
        self.moments: list[CenteredMoments] = []
        self._dataset = dataset
        self._features = features
        self._layout = layout
        self._support = np.zeros(0, np.intp)
        self._uses_qr = False

    def has_support(self, support: Array, use_qr: bool) -> bool:
        """Return whether the cached moments cover `support`, in QR form if `use_qr` is set."""
        has_required_form = self._uses_qr or not use_qr
        return has_required_form and bool(np.isin(support, self._support).all())

    def load_support(self, support: Array, use_qr: bool) -> Array:
        """Return the indices of `support` in `moments`, after a pass over the data if they lack any."""
        if not self.has_support(support, use_qr):
            features = FeatureMap(self._features.kernel, self._features.centers[support])
            self.moments = compute_moments(self._dataset, features, self._layout, use_qr).center_patterns(self._layout)
            self._support = support
            self._uses_qr = use_qr
        return expand_block_indices(np.searchsorted(self._support, support), self._layout.width)

    def build_blocks(self, indices: Array) -> list[LeastSquaresBlock]:
        """Restrict the moments of each output group to the features at `indices`, a result of `load_support`."""
        return [self._build_block(group_moments, indices) for group_moments in self.moments]

    def _build_block(self, group_moments: CenteredMoments, indices: Array) -> LeastSquaresBlock:
        columns = group_moments.columns
        if not self._uses_qr:
            normal = group_moments.normal[np.ix_(indices, indices)]
            return LeastSquaresBlock.from_normal(columns, normal, group_moments.rhs[indices])
        augmented = group_moments.matrix[:, np.r_[indices, group_moments.feature_count + columns]]
        order = len(indices)
        upper = compute_qr(augmented, mode="r")[0][:order]
        return LeastSquaresBlock.from_factor(columns, upper[:, :order], upper[:, order:])
