"""Other libraries' multi-task lasso, each in a process of its own that can be stopped at any moment.

adelie needs NumPy 1: set ADELIE_PYTHON to the interpreter of an environment that has it.
"""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np


def solve_with_sklearn(D, Y, reg, tol, start):
    from sklearn.linear_model import MultiTaskLasso

    model = MultiTaskLasso(reg, fit_intercept=False, copy_X=False, tol=tol, max_iter=10**9, warm_start=True)
    model.coef_ = np.asfortranarray(start.T)
    return model.fit(D, Y).coef_.T


def solve_with_skglm(D, Y, reg, tol, start):
    from skglm import MultiTaskLasso

    model = MultiTaskLasso(reg, fit_intercept=False, tol=tol * reg, max_iter=10**4, warm_start=True)
    model.coef_ = start.T.copy(order="F")
    return model.fit(D, Y).coef_.T


def solve_with_celer(D, Y, reg, tol, start):
    from celer.homotopy import mtl_path

    start = start.copy().T if start.any() else None
    return mtl_path(D, Y, alphas=[reg], tol=tol, max_iter=10**4, coef_init=start)[1][:, :, 0].T


def solve_with_adelie(D, Y, reg, tol, start):
    """Run adelie, which has no warm start and applies its tolerance to the squared step."""
    import adelie as ad

    options = {"intercept": False, "early_exit": False, "progress_bar": False, "max_iters": 10**9, "tol": tol**2}
    loss = ad.glm.multigaussian(np.ascontiguousarray(Y))
    ones = np.ones(D.shape[1])
    threads = int(os.environ["OMP_NUM_THREADS"])
    state = ad.grpnet(D, loss, lmda_path=np.array([reg / Y.shape[1]]), penalty=ones, n_threads=threads, **options)
    return state.betas[-1].toarray().reshape(start.shape)


PEERS = {
    "scikit-learn": solve_with_sklearn,
    "skglm": solve_with_skglm,
    "celer": solve_with_celer,
    "adelie": solve_with_adelie,
}


def get_interpreter(name):
    return os.environ.get("ADELIE_PYTHON") if name == "adelie" else sys.executable


class Peer:
    """A process that has loaded the problem and compiled what it needs, and solves when it is asked to."""

    def __init__(self, name, directory, D, Y, reg, threads):
        self.directory = directory
        np.savez(directory / "problem.npz", D=np.asfortranarray(D), Y=np.asfortranarray(Y), reg=reg)
        environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([get_interpreter(name), __file__, name, directory], env=environment, **pipes)
        self.reader = ThreadPoolExecutor(1)
        self._wait_for_reply(None)

    def _wait_for_reply(self, timeout):
        if not self.reader.submit(self.process.stdout.readline).result(timeout):
            raise RuntimeError("the peer process exited without a result")

    def solve_lasso(self, tol, warm=False, timeout=None):
        """Return the coefficients, or raise TimeoutError after `timeout` seconds."""
        print(tol, int(warm), file=self.process.stdin, flush=True)
        self._wait_for_reply(timeout)
        return np.load(self.directory / "coef.npy")

    def close(self):
        self.process.kill()
        self.reader.shutdown()
        self.process.communicate()


def serve_requests(solve, directory):
    warnings.simplefilter("ignore")
    problem = np.load(directory / "problem.npz")
    D = problem["D"]
    Y = problem["Y"]
    reg = float(problem["reg"])
    coef = np.zeros((D.shape[1], Y.shape[1]))
    warmup_design = np.asfortranarray(np.random.default_rng(0).normal(size=(30, 20)))
    for start in np.zeros((20, 3)), np.ones((20, 3)):
        solve(warmup_design, np.asfortranarray(warmup_design[:, :3]), 0.1, 1e-4, start)
    print("ready", flush=True)
    for line in sys.stdin:
        tol, warm = map(float, line.split())
        coef = solve(D, Y, reg, tol, coef * warm)
        np.save(directory / "coef.npy", coef)
        print("done", flush=True)


if __name__ == "__main__":
    serve_requests(PEERS[sys.argv[1]], Path(sys.argv[2]))
