"""Every public call at three sizes, on a plain problem that nothing was tuned to, beside its peer if it has one."""

import copy
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.interpolate import RBFInterpolator
from scipy.linalg import inv
from sklearn.cluster import kmeans_plusplus
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import MultiTaskLasso, Ridge, RidgeCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

import rkspaces as rk
from rkspaces import plot
from rkspaces.estimators import RKBSRegressor, RKHSRegressor

INPUTS = 4
GRADIENT_INPUTS = 50
OUTPUTS = 3
GAMMA = 0.5
ALPHA = 0.05
KERNEL = rk.Gaussian(1.0)
BOX = rk.Box([-2] * INPUTS, [2] * INPUTS)
SPARSE = rk.RKBS(KERNEL)
HILBERT = rk.RKHS(KERNEL)
WIDER = KERNEL + rk.Polynomial(1)


class Case:
    """Data of `n` rows, and the fits that calls start from. Those are made in the warm-up round."""

    def __init__(self, n):
        rng = np.random.default_rng(n)
        self.n = n
        self.X, self.queries = rng.uniform(-2, 2, (2, n, INPUTS))
        self.Y = np.tanh(self.X @ rng.normal(size=(INPUTS, OUTPUTS))) + 0.1 * rng.normal(size=(n, OUTPUTS))
        self.data = (self.X, self.Y)
        self.budget = min(n // 4, 200)
        self.design = rng.normal(size=(n, 200))
        self.targets = self.design[:, :10] @ rng.normal(size=(10, OUTPUTS)) + self.Y
        self.reg = SPARSE.reg_max(*self.data) / 50

    sparse = cached_property(lambda self: SPARSE.fit(*self.data, self.reg))
    ridge = cached_property(lambda self: HILBERT.fit(*self.data, ALPHA / self.n))
    peer = cached_property(lambda self: KernelRidge(alpha=ALPHA, kernel="rbf", gamma=GAMMA).fit(*self.data))
    process = cached_property(
        lambda self: GaussianProcessRegressor(RBF(), alpha=ALPHA, optimizer=None).fit(self.X, self.Y[:, 0])
    )
    noisy = cached_property(lambda self: HILBERT.fit(self.X, self.Y[:, 0], noise=ALPHA**0.5))
    shifted = cached_property(lambda self: HILBERT.function(self.queries, self.Y))
    refined = cached_property(lambda self: self.ridge.refine(WIDER, BOX))

    @cached_property
    def gradient_queries(self):
        return np.random.default_rng(0).uniform(size=(200, GRADIENT_INPUTS))

    @cached_property
    def gradient_fit(self):
        """A fit to about `n` values and derivatives."""
        X = np.random.default_rng(self.n).uniform(size=(self.n // GRADIENT_INPUTS + 1, GRADIENT_INPUTS))
        return rk.RKHS(rk.Matern(2.5, 3.0)).fit(X, np.sin(X).sum(axis=1), noise=0.01, gradients=np.cos(X))


def save_and_load(case):
    with TemporaryDirectory() as directory:
        path = Path(directory) / "model.rks"
        case.ridge.save(path)
        return rk.load(path)


def invert_by_schur_updates(case):
    inverse = rk.SchurInverse(KERNEL, shift=ALPHA)
    inverse.append(case.X)
    return inverse.inverse()


def refit_kernel_ridge(case):
    X = np.vstack([case.X, case.queries[:5]])
    Y = np.vstack([case.Y, case.Y[:5]])
    return copy.copy(case.peer).fit(X, Y).dual_coef_


# For each name: the rkspaces call, the peer's name and the peer's call, which must return the same numbers.
EQUIVALENT_CALLS = {
    "K(X)": (lambda case: KERNEL(case.X), "rbf_kernel", lambda case: rbf_kernel(case.X, gamma=GAMMA)),
    "RKHS.fit": (
        lambda case: HILBERT.fit(*case.data, ALPHA / case.n).coef,
        "KernelRidge",
        lambda case: KernelRidge(alpha=ALPHA, kernel="rbf", gamma=GAMMA).fit(*case.data).dual_coef_,
    ),
    "RKHSRegressor(kernel, alpha).fit": (
        lambda case: RKHSRegressor(KERNEL, ALPHA, fit_intercept=False).fit(*case.data).function_.coef,
        "KernelRidge",
        lambda case: KernelRidge(alpha=ALPHA, kernel="rbf", gamma=GAMMA).fit(*case.data).dual_coef_,
    ),
    "RKHS.interpolate": (
        lambda case: rk.RKHS(rk.Gaussian(0.25)).interpolate(*case.data)(case.queries[:5]),
        "RBFInterpolator",
        lambda case: RBFInterpolator(*case.data, kernel="gaussian", epsilon=8**0.5, degree=-1)(case.queries[:5]),
    ),
    "f(X)": (lambda case: case.ridge(case.queries), "KernelRidge", lambda case: case.peer.predict(case.queries)),
    "f.std, 200 points": (
        lambda case: case.noisy.std(case.queries[:200]),
        "GaussianProcessRegressor",
        lambda case: case.process.predict(case.queries[:200], return_std=True)[1],
    ),
    "f.cov, 200 points": (
        lambda case: case.noisy.cov(case.queries[:200]),
        "GaussianProcessRegressor",
        lambda case: case.process.predict(case.queries[:200], return_cov=True)[1],
    ),
    "f.update, 5 rows": (
        lambda case: case.ridge.update(case.queries[:5], case.Y[:5]).coef,
        "KernelRidge again",
        refit_kernel_ridge,
    ),
    "SchurInverse": (
        invert_by_schur_updates,
        "inv",
        lambda case: inv(rbf_kernel(case.X, gamma=GAMMA) + ALPHA * np.eye(case.n)),
    ),
    "group_lasso, 200 columns": (
        lambda case: rk.group_lasso(case.design, case.targets, 0.1, tol=1e-10).coef,
        "MultiTaskLasso",
        lambda case: (
            MultiTaskLasso(0.1, fit_intercept=False, tol=1e-11, max_iter=10**6).fit(case.design, case.targets).coef_.T
        ),
    ),
}
# These peers use another method, and some calls have none.
OTHER_CALLS = {
    "RKHS.fit, reg chosen": (
        lambda case: HILBERT.fit(*case.data),
        "RidgeCV on the Gram matrix",
        lambda case: RidgeCV(np.logspace(-6, 2, 20)).fit(rbf_kernel(case.X, gamma=GAMMA), case.Y),
    ),
    "RKHS.learn": (
        lambda case: HILBERT.learn(case.X, case.Y[:, 0]),
        "GaussianProcessRegressor",
        lambda case: GaussianProcessRegressor(ConstantKernel() * RBF() + WhiteKernel()).fit(case.X, case.Y[:, 0]),
    ),
    "RKHS.fit, centers": (
        lambda case: HILBERT.fit(*case.data, ALPHA / case.n, centers=case.X[: case.budget]),
        "Nystroem and Ridge",
        lambda case: make_pipeline(Nystroem(gamma=GAMMA, n_components=case.budget), Ridge(ALPHA)).fit(*case.data),
    ),
    "choose_centers": (
        lambda case: rk.choose_centers(KERNEL, case.X, case.budget),
        "kmeans_plusplus",
        lambda case: kmeans_plusplus(case.X, case.budget, random_state=0),
    ),
    "RKHS.path": (lambda case: HILBERT.path(*case.data, np.logspace(0, -2, 10) / case.n),),
    "f.jacobian": (lambda case: case.ridge.jacobian(case.queries),),
    "f.loo_residuals": (lambda case: case.ridge.loo_residuals(),),
    "f.norm": (lambda case: case.ridge.norm(),),
    "f.std_jacobian, 200 points": (lambda case: case.noisy.std_jacobian(case.queries[:200]),),
    "f.draw_samples, 200 points": (lambda case: case.noisy.draw_samples(case.queries[:200], 10),),
    "f.std, neighbors": (lambda case: case.noisy.std(case.queries, neighbors=32),),
    "f(X), gradients": (lambda case: case.gradient_fit(case.gradient_queries),),
    "f.std, gradients": (lambda case: case.gradient_fit.std(case.gradient_queries),),
    "f + g": (lambda case: case.ridge + case.shifted,),
    "f.inner": (lambda case: case.ridge.inner(case.shifted),),
    "f.save and load": (save_and_load,),
    "f.with_kernel": (lambda case: case.ridge.with_kernel(2 * KERNEL),),
    "f.coarsen": (lambda case: case.refined.coarsen(KERNEL, BOX),),
    "f.split": (lambda case: case.refined.split(KERNEL, BOX),),
    "refinements": (lambda case: rk.refinements(rk.Polynomial(1), rk.Points(case.X), steps=2),),
    "is_refinement": (lambda case: rk.is_refinement(KERNEL, WIDER, rk.Points(case.X)),),
    "is_universal": (lambda case: rk.is_universal(rk.Polynomial(3), rk.Points(case.X)),),
    "plot.fit": (lambda case: plot.fit(case.ridge, *case.data, ax=Figure().subplots()),),
    "plot.draw_calibration": (
        lambda case: plot.draw_calibration(case.ridge, case.queries[:200], case.Y[:200], ax=Figure().subplots()),
    ),
    "f.refine": (lambda case: case.ridge.refine(WIDER, BOX),),
    "select_refinement": (lambda case: rk.select_refinement([KERNEL, WIDER], *case.data, reg=ALPHA / case.n),),
    "RKBS.reg_max": (lambda case: SPARSE.reg_max(*case.data),),
    "RKBS.fit": (lambda case: SPARSE.fit(*case.data, case.reg),),
    "RKBS.fit, p = 1": (lambda case: rk.RKBS(KERNEL, 1).fit(*case.data, case.reg),),
    "RKBS.fit, p = inf": (lambda case: rk.RKBS(KERNEL, np.inf).fit(*case.data, case.reg),),
    "RKBS.fit, Huber": (lambda case: SPARSE.fit(*case.data, case.reg, loss=rk.Huber(0.2)),),
    "RKBS.fit, norm loss": (lambda case: SPARSE.fit(*case.data, 2 * case.reg, loss="norm"),),
    "RKBS.fit, reg chosen": (lambda case: SPARSE.fit(*case.data),),
    "RKBS.path": (lambda case: SPARSE.path(*case.data),),
    "RKBS.interpolate": (lambda case: rk.RKBS(rk.Gaussian(0.25)).interpolate(*case.data),),
    "f.refit": (lambda case: case.sparse.refit(*case.data),),
    "f.space_gap": (lambda case: case.sparse.space_gap(*case.data, BOX),),
    "lebesgue_constant": (lambda case: rk.RKBS(rk.Exponential()).lebesgue_constant(case.X[:, 0], rk.Reals(1)),),
    "compress": (lambda case: rk.compress(KERNEL, *case.data, case.budget),),
    "compress, move": (lambda case: rk.compress(KERNEL, *case.data, case.budget, move=True),),
    "RKHSRegressor().fit": (lambda case: RKHSRegressor().fit(*case.data),),
    "RKBSRegressor().fit": (lambda case: RKBSRegressor().fit(*case.data),),
}
SLOW_PEERS = {"RKHS.fit, reg chosen", "RKHS.learn"}
"""At 10,000 rows their peers take many minutes each, and are left out."""


@pytest.fixture(scope="module", params=[20, 500, pytest.param(10_000, marks=pytest.mark.slow)])
def case(request):
    return Case(request.param)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        (name, implementation)
        for name, calls in (EQUIVALENT_CALLS | OTHER_CALLS).items()
        for implementation in ("rkspaces", *calls[1:2])
    ],
)
def test_call(run_benchmark, case, name, implementation):
    calls = (EQUIVALENT_CALLS | OTHER_CALLS)[name]
    is_large = case.n > 1000
    if is_large and implementation != "rkspaces" and name in SLOW_PEERS:
        pytest.skip("too slow")
    warmup = not is_large or name.startswith(("f", "K(", "plot"))
    call = calls[0 if implementation == "rkspaces" else 2]
    if is_large:
        rounds = 1 + warmup
    elif case.n > 100:
        rounds = 5
    else:
        rounds = 20
    result = run_benchmark(
        f"{name}, n = {case.n:,}", implementation, lambda: call(case), rounds=rounds, warmup=int(warmup)
    )
    if name in EQUIVALENT_CALLS:
        rows = np.array(result[:50])
        assert_allclose(rows, vars(case).setdefault(name, rows), atol=1e-4)
    elif getattr(result, "report", None) is not None:
        assert result.report.converged
