"""scikit-learn regressors that select the scaling, the kernel and the regularization for raw data."""

from .ridge import RKHSRegressor
from .sparse import RKBSRegressor

__all__ = ["RKBSRegressor", "RKHSRegressor"]
