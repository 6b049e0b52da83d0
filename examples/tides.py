"""Fill six-hour outages of one tide gauge from three others, with a model learned from half a year of observations.

The data are `solent_tides.csv`: water levels in meters at four stations of the Solent, every five minutes from
January to July 2020, from the Bramblemet, Cambermet, Chimet and Sotonmet weather stations.
"""

import argparse
from pathlib import Path
from time import perf_counter

import numpy as np

import rkspaces as rk

CHIMET = 2
LUNAR_PERIOD = 12.42  # hours


def build_tide_kernel(station_count):
    """Build a weather term plus the lunar tide and two overtones, whose Hermitian matrices encode the lags."""
    start = np.eye(station_count)
    frequencies = 2 * np.pi / LUNAR_PERIOD * np.array([1, 2, 3])
    tides = (rk.Exponential(100.0) * rk.Fourier([w, -w], [start, start]) for w in frequencies)
    return rk.Exponential(10.0) * start + sum(tides)


def predict_by_regression(levels, complete, test_mask):
    """Predict Chimet in the test rows, by least squares on the other stations at the same moment."""
    others = np.column_stack([np.delete(levels, CHIMET, axis=1), np.ones(len(levels))])
    train_mask = complete & ~test_mask
    return others[test_mask] @ np.linalg.lstsq(others[train_mask], levels[train_mask, CHIMET], rcond=None)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds solent_tides.csv")
    table = np.genfromtxt(parser.parse_args().data / "solent_tides.csv", delimiter=",", skip_header=1)
    hours = (table[:, 0] - table[0, 0]) / 3600
    levels = table[:, 1:]
    complete = np.isfinite(levels).all(axis=1)
    test_mask = complete & (np.arange(len(levels)) // 72 % 20 == 7)
    Y_train = levels.copy()
    truth = levels[test_mask, CHIMET]
    Y_train[test_mask, CHIMET] = np.nan

    start = perf_counter()
    f = rk.RKHS(build_tide_kernel(levels.shape[1])).learn(hours, Y_train, tol=0.1)
    errors = f(hours[test_mask])[:, CHIMET] - truth
    sd = f.std(hours[test_mask])[:, CHIMET]
    seconds = perf_counter() - start

    baseline = predict_by_regression(levels, complete, test_mask) - truth
    print(f"rows:            {len(levels):,}, of which {test_mask.sum():,} are held out at Chimet")
    print(
        f"RMSE:            {np.sqrt(np.mean(errors**2)):.3f} m (regression gives {np.sqrt(np.mean(baseline**2)):.3f})"
    )
    print(f"within two sd:   {np.mean(abs(errors) < 2 * np.hypot(sd, f.noise[CHIMET])):.0%}")
    print(f"time:            {seconds:.0f} s")


if __name__ == "__main__":
    main()
