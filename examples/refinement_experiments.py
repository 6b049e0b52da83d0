"""The two experiments in section 7 of "Refinement of Operator-valued Reproducing Kernels".

The first adds a cubic to a Gaussian kernel that underfits; the second cuts a polynomial of degree 18 that overfits
down to degree 10. As in the paper, reg (its sigma) is chosen against the true function. The paper gives neither the
range of sigma nor the second experiment's outlier rule; the defaults here are those that best match its tables.

    python examples/refinement_experiments.py [--figures DIRECTORY] [--sigma LOW HIGH] [--seed 0] [--runs N]
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import rkspaces as rk

OUTPUTS = (2, 4, 8, 16)
NOISES = (0.1, 0.3, 0.5)
DOMAIN = rk.Box(-1, 1)
NODES, WEIGHTS = np.polynomial.legendre.leggauss(200)
SIGMA = (2e-4, 1.0)

FINDING = """\
Experiment 1's gain depends on the lower limit on sigma. S is badly conditioned, so at sigma >= 2e-4 its weak
directions are over-regularized, and the cubic makes up for that. With --sigma 1e-10 1e4 the gain almost vanishes,
so it is no evidence that refinement corrects underfitting. Experiment 2's gain remains.
Single cells vary from seed to seed by about as much as they differ from the paper's: compare the averages."""


@dataclass(frozen=True)
class Experiment:
    """`ranges` are those of a, b, c, d and of the entries of the matrices' roots. `means` and `sds` are the paper's."""

    number: int
    other: str
    points: int
    runs: int
    ranges: tuple
    means: tuple
    sds: tuple
    outliers: int

    def draw_problem(self, outputs, rng):
        """Draw a target function, the kernel K, and the kernel that replaces it."""
        a, b, c, d = (rng.uniform(*bounds, outputs) for bounds in self.ranges[:4])
        S, T = (root.T @ root for root in rng.uniform(*self.ranges[4], (2, outputs, outputs)))

        def evaluate_target(x):
            shifted = np.subtract.outer(x, b)
            peak = abs(shifted) if self.number == 1 else 1 / (1 + 25 * shifted**2)
            return a * peak + c * np.exp(-np.outer(x, d))

        gaussian = rk.Gaussian(1.0) * S
        if self.number == 1:
            return evaluate_target, gaussian, gaussian + rk.Polynomial(3) * T
        return evaluate_target, gaussian + rk.Polynomial(18) * T, gaussian + rk.Polynomial(18).truncated(10) * T

    def is_outlier(self, errors):
        """Flag the runs that are three standard deviations from the group's mean (experiment 1), or above 0.5 (2)."""
        if self.number == 2:
            return (errors > 0.5).any(axis=3)
        distance = abs(errors - errors.mean(axis=2, keepdims=True))
        return (distance > 3 * errors.std(axis=2, ddof=1, keepdims=True)).any(axis=3)


EXPERIMENTS = (
    Experiment(
        number=1,
        other="G",
        points=30,
        runs=50,
        ranges=((1, 3), (-1, 1), (-2, 2), (0, 3), (1, 3)),
        means=((98, 139, 160, 108), (76, 141, 143, 188), (54, 127, 103, 91)),
        sds=((182, 335, 241, 135), (144, 245, 208, 259), (121, 307, 186, 102)),
        outliers=32,
    ),
    Experiment(
        number=2,
        other="L",
        points=20,
        runs=20,
        ranges=((1, 4), (0, 0.5), (-2, 2), (0, 2), (1, 2)),
        means=((289, 511, 173, 157), (404, 661, 671, 657), (629, 130, 484, 625)),
        sds=((846, 587, 779, 146), (922, 705, 929, 918), (1098, 233, 758, 821)),
        outliers=51,
    ),
)
UNIT = 1e-4  # of the paper's figures above


def compute_min_error(kernel, x, y, truth, sigmas):
    """Return the relative squared error (7.7) at the best sigma for which double precision gives a fit."""
    try:
        fits = rk.RKHS(kernel).path(x, y, sigmas)
    except rk.IllConditionedError:
        return compute_min_error(kernel, x, y, truth, sigmas[2:])
    values = kernel.apply_gram(NODES[:, None], fits[0].centers, np.dstack([f.coef for f in fits]))
    return (WEIGHTS @ ((values - truth[:, :, None]) ** 2).sum(axis=1)).min() / (WEIGHTS @ (truth**2).sum(axis=1))


def simulate_errors(experiment, sigma=SIGMA, seed=0, runs=None):
    """Return the errors, as (noise, outputs, run, kernel)."""
    sigmas = np.geomspace(*sigma, 1 + round(4 * np.log10(sigma[1] / sigma[0])))
    rng = np.random.default_rng([experiment.number, seed])
    errors = np.empty((len(NOISES), len(OUTPUTS), runs or experiment.runs, 2))
    for row, column, run in np.ndindex(errors.shape[:3]):
        target, *kernels = experiment.draw_problem(OUTPUTS[column], rng)
        if not run and not rk.is_refinement(*(kernels if experiment.number == 1 else kernels[::-1]), DOMAIN):
            raise RuntimeError("the larger kernel should refine the smaller")
        x = rng.uniform(-1, 1, experiment.points)
        y = target(x) + NOISES[row] * rng.uniform(-1, 1, (len(x), OUTPUTS[column]))
        errors[row, column, run] = [compute_min_error(kernel, x, y, target(NODES), sigmas) for kernel in kernels]
    return errors


def compute_gains(experiment, errors):
    """Return E_K minus the other kernel's error, with NaN for the outliers."""
    return np.where(experiment.is_outlier(errors), np.nan, errors[..., 0] - errors[..., 1])


def print_tables(experiment, errors):
    gain = compute_gains(experiment, errors)
    dropped = experiment.is_outlier(errors)
    means = np.nanmean(gain, axis=2)
    sds = np.nanstd(gain, axis=2, ddof=1)
    pair = f"E_K, E_{experiment.other}"
    print(f"Experiment {experiment.number}\n\nTable 7.{2 * experiment.number - 1}: the outliers ({pair})")
    for row, column in np.ndindex(means.shape):
        listed = (f"({a:.4f}, {b:.4f})" for a, b in errors[row, column, dropped[row, column]])
        print(f"  delta = {NOISES[row]}, n = {OUTPUTS[column]:<2d}", *listed)
    print(f"  {dropped.sum()} of {dropped.size} runs; the paper lists {experiment.outliers}\n")
    print(f"Table 7.{2 * experiment.number}: mean (standard deviation) of E_K - E_{experiment.other}")
    print(" " * 19, *(f"{f'n = {n}':<17}" for n in OUTPUTS))
    for row, noise in enumerate(NOISES):
        paper = UNIT * np.array([experiment.means[row], experiment.sds[row]])
        for label, cells in (f"delta = {noise} here", (means[row], sds[row])), ("paper", paper):
            print(f"{label:>18}", *(f"{mean:7.4f} ({sd:.4f}) " for mean, sd in zip(*cells)))
    print(f"  mean gain {means.mean():.4f}; the paper's is {UNIT * np.mean(experiment.means):.4f}")
    print(f"  {experiment.other} is worse than K in {(gain < 0).sum()} of the {(~dropped).sum()} runs that are kept\n")


def plot_errors(experiment, errors, directory):
    """Save the paper's two figures for an experiment: each run's errors, without the outliers."""
    from matplotlib.figure import Figure

    kept = ~experiment.is_outlier(errors)
    for half in 0, 1:
        figure = Figure(figsize=(11, 5.5), layout="constrained")
        number = 2 * experiment.number - 1 + half
        axes = figure.subplots(2, len(NOISES), sharex=True, sharey=True)
        for (panel_row, row), ax in np.ndenumerate(axes):
            column = 2 * half + panel_row
            shown = errors[row, column, kept[row, column]]
            shown = shown[np.argsort(shown[:, 0])]
            runs = 1 + np.arange(len(shown))
            ax.vlines(runs, *shown.T, color="0.8", linewidth=1)
            for values, name, marker in zip(shown.T, ("K", experiment.other), "o^"):
                ax.semilogy(runs, values, marker, markersize=4, label=f"$E_{name}$")
            ax.set_title(f"n = {OUTPUTS[column]}, δ = {NOISES[row]}", fontsize=10)
            ax.locator_params(axis="x", integer=True)
        axes[0, 0].legend()
        figure.suptitle(f"Figure 7.{number}: experiment {experiment.number}, without the outliers")
        figure.supxlabel("runs, in order of $E_K$")
        figure.supylabel("relative squared error")
        figure.savefig(directory / f"figure_7_{number}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--figures", type=Path, default=Path(), help="the directory for the four figures")
    parser.add_argument("--sigma", nargs=2, type=float, default=SIGMA, metavar=("LOW", "HIGH"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, help="runs in each group, in place of the paper's 50 and 20")
    options = parser.parse_args()
    options.figures.mkdir(parents=True, exist_ok=True)
    print(f"sigma is chosen from [{options.sigma[0]:g}, {options.sigma[1]:g}], at four values a decade\n")
    for experiment in EXPERIMENTS:
        errors = simulate_errors(experiment, options.sigma, options.seed, options.runs)
        print_tables(experiment, errors)
        plot_errors(experiment, errors, options.figures)
    print(FINDING)


if __name__ == "__main__":
    main()
