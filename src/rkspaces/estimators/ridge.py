"""Kernel ridge regression with posterior standard deviations, for raw data."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri
from sklearn.utils import check_random_state

from .._checks import check_count, check_flag, check_number
from ..data.conversion import check_entries, check_finite, check_real, convert_per_output
from ..data.problem import Problem
from ..data.training import TrainingData
from ..kernels.base import Kernel
from ..records import Array, IllConditionedError
from ..solvers.likelihood.scales import check_target_scales
from ..spaces.rkhs_checks import check_definite
from ..spaces.rkhs_function import RKHSFunction
from .base import KernelRegressor
from .block_validation import select_model, validate_noise
from .calibration import calibrate_intervals
from .fitting import convert_alpha_to_reg, fit_by_cost, fit_exactly
from .kernel_search import RobustOption
from .lognormal import compute_lognormal_covariance, compute_lognormal_std, transform_targets
from .model_selection import SelectedModel, SelectionOptions
from .penalty import select_alpha
from .training import build_observations, build_training_set, compute_output_scales, materialize_splits

NOISE_VARIANCE_FACTORS = (1, 10, 100, 1000)
"""Tried in order, since the noise of an approximate likelihood may be too low for an exact fit in double precision."""

MAX_SEED = 2**32
"""The bound on the seed that is drawn from `random_state`."""


class RKHSRegressor(KernelRegressor):
    """Fit kernel ridge regression with several outputs, missing values and posterior standard deviations.

    Parameters
    ----------
    kernel : Kernel, optional
        Used as given, on the raw inputs. By default the kernel is selected by its evidence: a sum of Matern terms,
        with rotated or warped inputs, trend and periodic terms, and shared, separate or coupled outputs.
    alpha : float or array-like of shape (T,), optional
        The penalty, as for `KernelRidge`. A series or a mapping is matched to the columns of `y` by name. By default
        it is learned with the kernel, or selected by validation for a given kernel.
    fit_intercept : bool, default True
        Whether to fit an unpenalized constant for each output.
    cv : int, splitter or iterable of (train, test) pairs, optional
        The validation scheme. The default is exact leave-one-out, which holds out near-duplicates together, and
        spatial blocks if the rows lie along tracks.
    learn_kernel : bool, default False
        Whether to fit the parameters of a given `kernel` by maximum likelihood.
    robust : bool or "auto", default "auto"
        Whether the noise is heavy-tailed, so that outliers are downweighted. "auto" decides by the evidence and the
        held-out errors, and is off if both `kernel` and `alpha` are given.
    target_transform : {None, "log"}, default None
        With "log", the model is fitted to log y. `predict` then gives the median in the units of y.

    Attributes
    ----------
    function_ : RKHSFunction
        The model in the units of the data, with `jacobian`, `cov`, `save` and a `report`. With
        `target_transform`, it models the transformed targets.
    kernel_ : Kernel
        The kernel of `function_`.
    alpha_ : float or ndarray of shape (T,)
        The penalty. For the default kernel, the geometric mean over the outputs of noise variance / signal variance.
    noise_ : ndarray of shape (T,)
        The standard deviation of a new observation of weight 1 about `function_`.
    selection_ : ModelSelection or None
        The candidates with their scores (`trials`), the selected `terms` with their length scales by column name, and
        the `noise` by output name. Print it for a table. It is None if no likelihood was evaluated.
    n_features_in_ : int
        The number of inputs, d.
    feature_names_in_ : ndarray of shape (d,)
        The column names of `X`, if they are all strings.

    Notes
    -----
    The likelihood of all rows costs O(n³) up to 1,200 rows, and O(n) beyond that or in one input. The final fit is
    exact, at up to O(n³), with standard deviations from near rows beyond 12,000 rows. In more than three inputs and
    beyond 40,000 rows, the mean is also computed from near rows.

    Examples
    --------
    >>> import numpy as np
    >>> from rkspaces.estimators import RKHSRegressor
    >>> X = np.linspace(0, 6, 40)[:, None]
    >>> Y = np.column_stack([np.sin(X), np.cos(X)])
    >>> RKHSRegressor().fit(X, Y).predict([[1.0]]).round(2)
    array([[0.84, 0.54]])
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        alpha: ArrayLike | None = None,
        fit_intercept: bool = True,
        cv: Any = None,
        *,
        learn_kernel: bool = False,
        robust: RobustOption = "auto",
        target_transform: Literal["log"] | None = None,
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.learn_kernel = learn_kernel
        self.robust = robust
        self.target_transform = target_transform

    def _compute_attributes(self, kernel: Kernel | None, data: TrainingData) -> dict[str, Any]:
        alpha = None if self.alpha is None else _convert_alpha(self.alpha, data.problem)
        learn_kernel, robust = self._check_selection_options(kernel)
        is_logarithmic = self.target_transform is not None
        if is_logarithmic:
            if not (isinstance(self.target_transform, str) and self.target_transform == "log"):
                raise ValueError(f'target_transform is {self.target_transform!r}, but must be None or "log"')
            data = data._replace(problem=transform_targets(data.problem))
        if kernel is not None:
            check_definite(kernel, data.problem.X)
        learns_kernel = learn_kernel or kernel is None
        if alpha is not None and not learns_kernel and not robust:
            assert kernel is not None
            function = fit_exactly(kernel, *convert_alpha_to_reg(data.problem, alpha))
            model = None
        elif alpha is None and learns_kernel:
            function, alpha, model = _fit_selected_model(kernel, data, self.cv, robust)
        else:
            function, alpha, model = _fit_partly_given_model(kernel, alpha, data, self.cv, robust, learns_kernel)
        selection = None
        if model is not None:
            assert function.noise is not None
            selection = model.summarize_selection(function.noise)
        return {
            "function_": function,
            "alpha_": alpha,
            "selection_": selection,
            "_is_logarithmic": is_logarithmic,
        }

    @property
    def noise_(self) -> Array:
        """The (T,) standard deviation of a new observation of weight 1, in the units of `function_`."""
        return self.function_.noise

    def _compute_predictions(self, points: Array) -> Array:
        return self._invert_transform(self.function_(points))

    def _invert_transform(self, values: Array) -> Array:
        """Convert `values` from the units of `function_` to those of y."""
        return np.exp(values) if self._is_logarithmic else values

    def predict(
        self, X: ArrayLike, return_std: bool = False, return_cov: bool = False, include_noise: bool = True
    ) -> Any:
        """Predict the targets at new inputs, optionally with standard deviations or covariances.

        Parameters
        ----------
        X : array-like of shape (m, d)
            Inputs, with the columns of the fit.
        return_std : bool, default False
            Whether to return the standard deviations too.
        return_cov : bool, default False
            Whether to return the covariances between the rows too.
        include_noise : bool, default True
            Whether they are those of a new observation of weight 1, or those of the function alone.

        Returns
        -------
        values : ndarray of shape (m, T) or (m,)
            Predictions, with as many axes as the fitted `y`. An entirely empty row of a table gives NaN.
        std : ndarray of the same shape
            Standard deviations in the units of y. Returned only if `return_std` is true.
        cov : ndarray of shape (m, m, T) or (m, m)
            The covariance matrix of each output. Returned only if `return_cov` is true. `function_.cov` also has the
            covariances between outputs.

        Raises
        ------
        ValueError
            If `X` is invalid, its columns differ from those of the fit, or both `return_std` and `return_cov` are true.

        Notes
        -----
        For s centers, the values cost O(m s (d + T)), the standard deviations O(m s²), and the covariances
        O(m s² + m² T² s). Under `target_transform="log"` the last two are those of the log-normal distribution.

        Examples
        --------
        >>> import numpy as np
        >>> from rkspaces.estimators import RKHSRegressor
        >>> X = np.linspace(0, 3, 40)[:, None]
        >>> values, std = RKHSRegressor().fit(X, np.sin(X[:, 0])).predict([[1.0], [20.0]], return_std=True)
        >>> bool(std[0] < 0.01 < std[1])
        True
        """
        if check_flag(return_std, "return_std") & check_flag(return_cov, "return_cov"):
            raise ValueError("return_std and return_cov are both True, but at most one may be")
        include_noise = check_flag(include_noise, "include_noise")
        queries = self._convert_queries(X)
        mean = self.function_(queries.points)
        values = queries.expand_rows(self._invert_transform(mean))
        if return_std:
            std = self.function_.std(queries.points, include_noise=include_noise)
            return values, queries.expand_rows(compute_lognormal_std(mean, std) if self._is_logarithmic else std)
        if not return_cov:
            return values
        covariance = self.function_.cov(queries.points, include_noise=include_noise)
        if self._is_logarithmic:
            covariance = compute_lognormal_covariance(mean.reshape(-1), covariance)
        joint_shape = len(mean), len(self.function_.intercept)
        blocks = np.einsum("itjt->ijt", covariance.reshape(*joint_shape, *joint_shape)).copy()
        blocks = blocks.reshape(len(mean), *mean.shape)
        return values, queries.expand_rows(queries.expand_rows(blocks).swapaxes(0, 1))

    def predict_interval(self, X: ArrayLike, coverage: float = 0.95) -> tuple[Array, Array]:
        """Predict the central interval for a new observation of weight 1.

        Parameters
        ----------
        X : array-like of shape (m, d)
            Inputs, with the columns of the fit.
        coverage : float, default 0.95
            The probability of the interval, between 0 and 1.

        Returns
        -------
        lower : ndarray of shape (m, T) or (m,)
            The lower limits, in the units of y.
        upper : ndarray of the same shape
            The upper limits.

        Raises
        ------
        ValueError
            If `X` or `coverage` is invalid, or the columns of `X` differ from those of the fit.

        Notes
        -----
        The cost is that of `predict` with `return_std`.

        Examples
        --------
        >>> import numpy as np
        >>> from rkspaces.estimators import RKHSRegressor
        >>> X = np.linspace(0, 6, 200)[:, None]
        >>> y = np.sin(X[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=200)
        >>> lower, upper = RKHSRegressor().fit(X, y).predict_interval([[1.0]])
        >>> (upper - lower).round(1)
        array([0.4])
        """
        coverage = check_number(coverage, "coverage", 0, 1)
        queries = self._convert_queries(X)
        mean = self.function_(queries.points)
        radius = -ndtri((1 - coverage) / 2) * self.function_.std(queries.points, include_noise=True)
        lower = queries.expand_rows(self._invert_transform(mean - radius))
        upper = queries.expand_rows(self._invert_transform(mean + radius))
        return lower, upper

    def sample_y(self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0) -> Array:
        """Draw new observations of weight 1 from the posterior, jointly over the rows and the outputs.

        Parameters
        ----------
        X : array-like of shape (m, d)
            Inputs, with the columns of the fit.
        n_samples : int, default 1
            The number of samples.
        random_state : int, RandomState, Generator or None, default 0
            The source of randomness.

        Returns
        -------
        ndarray of shape (m, T, n_samples) or (m, n_samples)
            Samples in the units of y. They include the noise; `function_.draw_samples` gives samples without it.

        Raises
        ------
        ValueError
            If an argument is invalid, or the columns of `X` differ from those of the fit.

        Notes
        -----
        The cost is that of `RKHSFunction.draw_samples`.

        Examples
        --------
        >>> import numpy as np
        >>> from rkspaces.estimators import RKHSRegressor
        >>> X = np.linspace(0, 6, 40)[:, None]
        >>> RKHSRegressor().fit(X, np.sin(X[:, 0])).sample_y(X[:5], n_samples=3).shape
        (5, 3)
        """
        n_samples = check_count(n_samples, "n_samples")
        queries = self._convert_queries(X)
        rng = random_state
        if not isinstance(rng, np.random.Generator):
            rng = np.random.default_rng(check_random_state(random_state).randint(MAX_SEED, dtype=np.int64))
        samples = self.function_.draw_samples(queries.points, n_samples, include_noise=True, rng=rng)
        samples = np.moveaxis(samples.reshape(n_samples, len(queries.points), len(self.function_.intercept)), 0, -1)
        return queries.expand_rows(self._invert_transform(samples[:, 0] if self.function_.flat else samples))


def _convert_alpha(alpha: Any, problem: Problem) -> float | Array:
    """Return `alpha` as a non-negative number, or as a positive (T,) array in the order of the outputs."""
    values = convert_per_output(alpha, "alpha", problem.output_names)
    check_real(values, "alpha")
    check_finite(values, "alpha")
    if not values.ndim:
        return check_number(alpha, "alpha", ends="[)")
    expected_shape = problem.Y.shape[1:]
    if values.shape != expected_shape:
        raise ValueError(f"alpha has shape {values.shape}, but must be a number or {expected_shape}, one per output")
    check_entries(values <= 0, values, "alpha", "each value of a per-output alpha must be positive")
    return values.copy()


def _fit_partly_given_model(
    kernel: Kernel | None,
    alpha: float | Array | None,
    data: TrainingData,
    cv: Any,
    robust: RobustOption,
    learns_kernel: bool,
) -> tuple[RKHSFunction, float | Array, SelectedModel | None]:
    """Return the fit, its alpha and the selection, if the kernel is used as given or `alpha` is given."""
    observations = build_observations(data.problem)
    scales = compute_output_scales(observations, kernel)
    cv = materialize_splits(cv)
    training = build_training_set(data, cv)
    model = None
    if learns_kernel or robust:
        options = SelectionOptions(robust, allows_coupling=False, min_separation_error=np.inf)
        model = select_model(observations, training, scales, kernel, options, learns_kernel=learns_kernel)
        if learns_kernel:
            kernel = model.normalize_kernel()
        if model.is_robust:
            data = data._replace(problem=replace(observations, weights=model.problem.weights))
            training = build_training_set(data, cv)
    assert kernel is not None
    if alpha is None:
        alpha = select_alpha(kernel, training.divide_targets(scales))
    # Replicates stay apart, since their scatter is part of the noise.
    problem, reg = convert_alpha_to_reg(data.problem, alpha)
    return fit_by_cost(kernel, problem, reg=reg), alpha, model


def _fit_selected_model(
    kernel: Kernel | None, data: TrainingData, cv: Any, robust: RobustOption
) -> tuple[RKHSFunction, float, SelectedModel]:
    """Return the Gaussian process with a learned kernel and noise, its alpha, and the selection."""
    training = build_training_set(data, cv)
    observations = build_observations(data.problem)
    scales = compute_output_scales(observations, kernel)
    check_target_scales(scales, observations)
    model = select_model(observations, training, scales, kernel, SelectionOptions(robust))
    standardized = training.divide_targets(scales)
    model = calibrate_intervals(validate_noise(model, standardized), standardized)
    problem = replace(observations, weights=model.problem.weights)
    ratios = [group.noise**2 / model.compute_signal_variances(group) for group in model.groups]
    alpha = float(np.exp(np.log(np.concatenate(ratios)).mean()))
    # Under one scalar kernel a ridge fit estimates each output's amplitude, and needs no T x T matrix.
    estimates_amplitudes = model.is_shared and len(scales) > 1 and bool(model.trials) and not model.is_calibrated
    unit_scales = np.ones(len(scales)) if estimates_amplitudes else scales
    covariance = (model.build_offset_covariance if kernel is None else model.build_covariance)(unit_scales)
    for factor in NOISE_VARIANCE_FACTORS:
        noise = model.noise * unit_scales * factor**0.5
        try:
            if estimates_amplitudes:
                function = fit_by_cost(covariance, problem, reg=float(noise[0]) ** 2 / problem.total_weight)
            else:
                function = fit_by_cost(covariance, problem, noise=noise)
            return function, alpha * factor, model
        except IllConditionedError as error:
            last_error = error
    raise last_error
