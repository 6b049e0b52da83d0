"""The scikit-learn interface that both regressors share."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, validate_data

from .._checks import check_flag
from ..data.alignment import encode_inputs
from ..data.containers import compute_jointly, is_series, normalize_container
from ..data.conversion import Queries, convert_array, convert_queries
from ..data.labels import check_column_labels, get_column_labels
from ..data.training import TrainingData, build_problem, convert_training_data
from ..kernels.base import Kernel, check_is_kernel
from ..kernels.parameters import select_by_prefix
from ..records import Array
from .kernel_search import RobustOption

KERNEL_PREFIX = "kernel__"

COMPLEX_DATA_MESSAGE = "Complex data not supported: X, y and the kernel must be real; the spaces accept complex data"
"""scikit-learn's estimator checks require the first four words."""


class KernelRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A regressor whose fitted model is one `function_`, in the units of the data."""

    kernel: Kernel | None
    alpha: Any
    fit_intercept: bool
    learn_kernel: bool
    robust: RobustOption

    # As for a group splitter, metadata routing passes `groups` without a call to `set_fit_request`.
    __metadata_request__fit: ClassVar = {"groups": True}

    def _compute_attributes(self, kernel: Kernel | None, data: TrainingData) -> dict[str, Any]:
        """Return the fitted attributes, including `function_`. A `kernel` has been checked against the inputs."""
        raise NotImplementedError

    def _compute_predictions(self, points: Array) -> Array:
        """Return the predictions at checked `points`, in the units of y."""
        return self.function_(points)

    def _check_selection_options(self, kernel: Kernel | None) -> tuple[bool, RobustOption]:
        """Return `learn_kernel` and `robust`. "auto" becomes False if the caller has left nothing to select."""
        learn_kernel = check_flag(self.learn_kernel, "learn_kernel")
        robust = check_auto_flag(self.robust, "robust")
        if robust == "auto" and kernel is not None and self.alpha is not None:
            robust = False
        return learn_kernel, robust

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit the model, and select the hyperparameters that were not given.

        Parameters
        ----------
        X : array-like of shape (n, d)
            Training inputs. A series, an index or an array of dates of shape (n,) is one input.
        y : array-like of shape (n, T) or (n,)
            Real targets, with NaN for missing values. Rows that are empty in both `X` and `y` are ignored.
        sample_weight : float or array-like of shape (n,) or (n, T), optional
            Non-negative weights of the squared errors.
        groups : array-like of shape (n,), optional
            Rows with equal labels are held out together during validation.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If an argument or a parameter is invalid, or the row indexes disagree. The estimator is then unchanged.

        Notes
        -----
        The cost is given in the documentation of the estimator's class.

        Examples
        --------
        >>> import numpy as np
        >>> from rkspaces.estimators import RKHSRegressor
        >>> X = np.linspace(0, 6, 40)[:, None]
        >>> RKHSRegressor().fit(X, np.sin(X[:, 0])).n_features_in_
        1
        """
        kernel = None if self.kernel is None else check_is_kernel(self.kernel)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        _check_array_conventions(X)
        if kernel is not None:
            kernel, X = kernel.bind_table(X, y)
        data = convert_training_data(
            X,
            y,
            sample_weight,
            self.fit_intercept,
            groups=groups,
            allow_scalar_weights=True,
            weights_name="sample_weight",
        )
        problem = data.problem
        computed_X = data.source[0]
        _check_input_rank(computed_X, data.input_shape, has_dates=bool(problem.date_columns))
        feature_source = _get_feature_source(computed_X, problem.X.shape[1])
        validate_data(BaseEstimator(), feature_source, skip_check_array=True)  # refuses duplicate names before the fit
        if kernel is not None:
            kernel = kernel.bind_inputs(problem.X, "X")
            kernel.check_outputs(problem.Y.shape[1], problem.X.shape[1])
        if problem.Y.dtype.kind == "c" or (kernel is not None and not kernel.is_real):
            raise ValueError(COMPLEX_DATA_MESSAGE)
        attributes = self._compute_attributes(kernel, data)

        # Attributes are set last, so that a failed fit leaves the estimator unchanged.
        validate_data(self, feature_source, skip_check_array=True)
        for name, value in attributes.items():
            setattr(self, name, value)
        self.kernel_ = self.function_.kernel
        return self

    def _check_features(self, X: Any, shape: tuple[int, ...]) -> None:
        """Raise scikit-learn's error unless `X`, which converts to the given `shape`, has the features of the fit."""
        expected = self.function_.columns
        _check_input_rank(X, shape, has_dates=self.function_.date_columns == (0,) and self.n_features_in_ == 1)
        feature_count = shape[1] if len(shape) > 1 else 1
        try:
            validate_data(self, _get_feature_source(X, feature_count), reset=False, skip_check_array=True)
        except ValueError as error:
            actual = get_column_labels(X)
            if not (actual and expected):
                raise
            raise ValueError(f"{error}\nX has the columns {list(actual)}, but the fit had {list(expected)}") from None
        check_column_labels(X, expected)

    def _convert_queries(self, X: Any) -> Queries:
        """Convert and check the points at which to predict."""
        check_is_fitted(self)
        (X,) = compute_jointly(X)
        queries = convert_queries(encode_inputs(X, self.function_))
        self._check_features(X, queries.input_shape)
        return queries

    def predict(self, X: ArrayLike) -> Array:
        """Predict the targets at new inputs.

        Parameters
        ----------
        X : array-like of shape (m, d)
            Inputs, with the columns of the fit.

        Returns
        -------
        ndarray of shape (m, T) or (m,)
            Predictions, with as many axes as the fitted `y`. An entirely empty row of a table gives NaN.

        Raises
        ------
        ValueError
            If `X` is invalid, or its columns differ from those of the fit.

        Notes
        -----
        The cost is O(m s (d + T)) for s centers.

        Examples
        --------
        >>> import numpy as np
        >>> from rkspaces.estimators import RKBSRegressor
        >>> X = np.linspace(0, 6, 40)[:, None]
        >>> RKBSRegressor().fit(X, np.sin(X[:, 0])).predict([[1.0]]).round(2)
        array([0.84])
        """
        queries = self._convert_queries(X)
        return queries.expand_rows(self._compute_predictions(queries.points))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the mean over the outputs of R², each on the rows where it is observed.

        Parameters
        ----------
        X : array-like of shape (m, d)
            Test inputs, with the columns of the fit.
        y : array-like of shape (m, T) or (m,)
            Test targets, with NaN for missing values. Named columns are matched to those of the fit in any order.
        sample_weight : float or array-like of shape (m,) or (m, T), optional
            Non-negative weights of the squared errors.

        Returns
        -------
        float
            The mean R² of the outputs that have at least two observations, or NaN if there is none.

        Raises
        ------
        ValueError
            If an argument is invalid, its columns differ from those of the fit, or the row indexes disagree.

        Notes
        -----
        The cost is that of `predict`.

        Examples
        --------
        >>> import numpy as np
        >>> from rkspaces.estimators import RKHSRegressor
        >>> X = np.linspace(0, 6, 40)[:, None]
        >>> y = np.sin(X[:, 0])
        >>> round(RKHSRegressor().fit(X[::2], y[::2]).score(X, y), 3)
        1.0
        """
        check_is_fitted(self)
        X, y, sample_weight = compute_jointly(X, y, sample_weight)
        self._check_features(X, convert_array(encode_inputs(X, self.function_), "X").shape)
        problem = build_problem(
            X,
            y,
            sample_weight,
            reference=self.function_,
            allow_empty=True,
            allow_scalar_weights=True,
            weights_name="sample_weight",
        )
        predictions = self._compute_predictions(problem.X).reshape(problem.Y.shape)
        scores = []
        for targets, predicted, weights in zip(problem.Y.T, predictions.T, problem.entry_weights.T):
            rows = np.flatnonzero(weights)
            if len(rows) > 1:
                scale = abs(targets[rows]).max() or 1  # R² does not depend on it, but the squares could underflow
                scores.append(r2_score(targets[rows] / scale, predicted[rows] / scale, sample_weight=weights[rows]))
        return float(np.mean(scores)) if scores else np.nan

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters of the estimator.

        Parameters
        ----------
        deep : bool, default True
            Whether to include the kernel's parameters, under names such as `kernel__length_scale`.

        Returns
        -------
        dict
            The value of each parameter by name.

        Examples
        --------
        >>> import rkspaces as rk
        >>> from rkspaces.estimators import RKHSRegressor
        >>> RKHSRegressor(rk.Gaussian(2.0)).get_params()["kernel__length_scale"]
        2.0
        """
        parameters: dict[str, Any] = super().get_params(deep)
        if deep and isinstance(self.kernel, Kernel):
            parameters |= {KERNEL_PREFIX + name: value for name, value in self.kernel.parameters.items()}
        return parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters of the estimator.

        Parameters
        ----------
        **params : dict
            New values by name. A name such as `kernel__length_scale` replaces the immutable kernel by a changed copy.

        Returns
        -------
        self
            The estimator.

        Raises
        ------
        ValueError
            If the estimator or its kernel has no parameter of a given name.

        Examples
        --------
        >>> import rkspaces as rk
        >>> from rkspaces.estimators import RKHSRegressor
        >>> RKHSRegressor(rk.Gaussian()).set_params(kernel__length_scale=2.0).kernel == rk.Gaussian(2.0)
        True
        """
        if kernel_parameters := select_by_prefix(KERNEL_PREFIX, params):
            kernel = params.get("kernel", self.kernel)
            if kernel is None:
                name = KERNEL_PREFIX + next(iter(kernel_parameters))
                raise ValueError(f"{name} needs a kernel, such as kernel=rk.Matern(2.5), but kernel is None")
            params = {name: value for name, value in params.items() if not name.startswith(KERNEL_PREFIX)}
            params["kernel"] = check_is_kernel(kernel).with_parameters(**kernel_parameters)
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def check_auto_flag(value: Any, name: str) -> bool | Literal["auto"]:
    """Return the parameter `name`, which must be True, False or "auto"."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not (isinstance(value, str) and value == "auto"):
        raise ValueError(f'{name} is {value!r}, but must be True, False or "auto"')
    return "auto"


def _check_array_conventions(X: Any) -> None:
    """Refuse a complex or featureless NumPy array with the messages that scikit-learn's estimator checks require."""
    if not isinstance(X, np.ndarray):
        return
    if X.dtype.kind == "c":
        raise ValueError(COMPLEX_DATA_MESSAGE)
    if X.shape[1:] == (0,):
        raise ValueError(f"X has 0 feature(s) (shape={X.shape}) while a minimum of 1 is required.")


def _check_input_rank(X: Any, shape: tuple[int, ...], has_dates: bool) -> None:
    """Refuse a one-dimensional `X` that could be either a row or a column, as scikit-learn does."""
    is_column = len(shape) == 1 and (has_dates or is_series(normalize_container(X)))
    if len(shape) != 2 and not is_column:
        raise ValueError(
            f"X has shape {shape}, but must be (n, d). Reshape your data with X.reshape(-1, 1) if it has a single "
            "feature, or with X.reshape(1, -1) if it is a single sample."
        )


def _get_feature_source(X: Any, feature_count: int) -> Any:
    """Return the object from which scikit-learn reads the feature count and names, which it takes only as strings."""
    labels = get_column_labels(X)
    if labels is not None and all(isinstance(label, str) for label in labels):
        return X
    return np.empty((0, feature_count))
