"""Bridge two-day outages in solent_tides.csv by refining a Gaussian kernel with tidal frequencies.

A Gaussian kernel cannot interpolate across an outage longer than its length scale. Each step of the chain adds
one tidal constituent, validation on held-out pairs of days picks the step, and other days test the choice.

    python examples/tidal_refinement.py --data DIRECTORY [--picture FILE.png]
"""

import argparse
from pathlib import Path

import numpy as np

import rkspaces as rk

HOUR = 3600.0
DAY = 86400.0
PERIODS = {  # in hours
    "M2": 12.4206012,
    "S2": 12.0,
    "N2": 12.6583475,
    "M4": 6.2103006,
    "MS4": 6.1033393,
    "M6": 4.1402004,
    "2MS6": 4.0923875,
    "K1": 23.9344721,
    "L2": 12.1916209,
    "MN4": 6.2691739,
    "O1": 25.8193387,
    "Q1": 26.8683567,
    "S6": 4.0,
}


def load_levels(directory):
    """Load hourly levels at the four stations over 60 days: Unix times, and meters with NaN where missing."""
    table = np.genfromtxt(directory / "solent_tides.csv", delimiter=",", skip_header=1)
    start = table[0, 0] + 125 * DAY
    table = table[(table[:, 0] % HOUR == 0) & (start <= table[:, 0]) & (table[:, 0] < start + 60 * DAY)]
    return table[:, 0], table[:, 1:]


def fit_models(times, levels):
    """Return the Gaussian kernel's fit, the selected refinement's fit, and the mask of the test rows."""
    pairs = (times - times[0]) // (2 * DAY)
    test_mask = pairs % 6 == 3
    X = times[~test_mask]
    Y = levels[~test_mask]
    options = {"intercept": True, "groups": pairs[~test_mask] % 5}
    K = rk.Gaussian(2 * HOUR)
    domain = rk.Box(times[0], times[-1])
    chain = rk.refinements(K, domain, frequencies=2 * np.pi / (HOUR * np.array(list(PERIODS.values()))))
    return rk.RKHS(K).fit(X, Y, **options), rk.select_refinement(chain, X, Y, domain, **options), test_mask


def plot_outage(fits, times, levels, test_mask, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    ax = figure.subplots()
    start = times[test_mask][0]
    near = abs(times - start - DAY) < 2 * DAY
    fine = np.linspace(start - DAY, start + 3 * DAY, 800)
    ax.axvspan(0, 2, color="0.93", label="outage")
    ax.plot((times[near] - start) / DAY, levels[near, 2], "k.", markersize=4, label="observations")
    for name, f in fits.items():
        ax.plot((fine - start) / DAY, f(fine)[:, 2], linewidth=1.2, label=name)
    ax.set(xlabel="days from the start of the outage", ylabel="water level at Chimet (m)")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds solent_tides.csv")
    parser.add_argument("--picture", type=Path, help="draw one outage to this file")
    options = parser.parse_args()
    times, levels = load_levels(options.data)
    plain, refined, test_mask = fit_models(times, levels)

    print(refined.selection, "\n\nconstituents kept:", *list(PERIODS)[: refined.selection.best])
    fits = {"Gaussian": plain, "refined": refined}
    for name, f in fits.items():
        error = np.sqrt(np.nanmean((f(times[test_mask]) - levels[test_mask]) ** 2))
        print(f"{name:>8}: root mean squared error {error:.3f} m in the {test_mask.sum()} hours of outage")
    weather, tide = refined.split(plain.kernel, rk.Reals(1))
    sizes = tide(times).std(axis=0).mean(), weather(times[~test_mask]).std(axis=0).mean()
    print("the fit splits into a tide with a standard deviation of {:.2f} m and a rest of {:.2f} m".format(*sizes))
    if options.picture:
        plot_outage(fits, times, levels, test_mask, options.picture)


if __name__ == "__main__":
    main()
