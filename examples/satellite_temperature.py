"""Fill the clouds in a satellite image of land-surface temperature, and map the uncertainty of the result.

The data are `satellite_temperature.npz`: 148,309 pixels of one NASA MODIS image, from the comparison of Heaton et al.
(2019). The pixels under the clouds of another day are held out. The best RMSE in that comparison is 1.53 °C.
"""

import argparse
from pathlib import Path
from time import perf_counter

import matplotlib.pyplot as plt
import numpy as np

import rkspaces as rk

NEIGHBOR_COUNT = 64
NORMAL_QUANTILE = 1.96  # for a 95% interval


def build_image(X, values):
    """Arrange the `values` at the pixel centers `X` as rows of latitude, with NaN where there is no pixel."""
    longitudes, columns = np.unique(X[:, 0], return_inverse=True)
    latitudes, rows = np.unique(X[:, 1], return_inverse=True)
    image = np.full((len(latitudes), len(longitudes)), np.nan)
    image[rows, columns] = values
    return longitudes, latitudes, image


def draw_maps(X, y, test_mask, mean, std):
    """Draw the observed and the filled temperatures, and the standard deviation and the error of the filled ones."""
    observed = np.where(test_mask, np.nan, y)
    filled = y.copy()
    filled[test_mask] = mean
    uncertainty = np.full(len(y), np.nan)
    uncertainty[test_mask] = std
    absolute_error = np.where(test_mask, abs(filled - y), np.nan)
    temperature_style = {"cmap": "inferno", "vmin": np.quantile(y, 0.001), "vmax": np.quantile(y, 0.999)}
    error_style = {"cmap": "viridis", "vmin": 0, "vmax": std.max()}
    panels = [
        ("Observed temperature", observed, temperature_style),
        ("With the clouds filled", filled, temperature_style),
        ("Predicted standard deviation", uncertainty, error_style),
        ("Actual absolute error", absolute_error, error_style),
    ]
    figure, axes = plt.subplots(2, 2, figsize=(12, 7.6), sharex=True, sharey=True, layout="constrained")
    for ax, (title, values, style) in zip(axes.flat, panels):
        ax.pcolormesh(*build_image(X, values), **style)
        ax.set(title=title, xlabel="longitude", ylabel="latitude", facecolor="0.85")
        ax.label_outer()
    for row in axes:
        figure.colorbar(row[1].collections[0], ax=row, label="°C", extend="max")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds satellite_temperature.npz")
    parser.add_argument("--output", type=Path, default=Path("satellite_temperature.png"), help="the image to write")
    arguments = parser.parse_args()
    data = np.load(arguments.data / "satellite_temperature.npz")
    X = data["X"].astype(float)
    y = data["Y"][:, 0].astype(float)
    test_mask = data["is_test"]

    start = perf_counter()
    f = rk.RKHS(rk.Exponential([1.0, 1.0])).learn(X[~test_mask], y[~test_mask], neighbors=NEIGHBOR_COUNT)
    learned = perf_counter()
    mean = f(X[test_mask])
    std = f.std(X[test_mask], include_noise=True)
    predicted = perf_counter()

    errors = mean - y[test_mask]
    print(f"pixels:           {(~test_mask).sum():,} observed, {test_mask.sum():,} held out")
    print(f"kernel:           {f.kernel}")
    print(f"RMSE:             {np.sqrt(np.mean(errors**2)):.3f} °C")
    print(f"in 95% intervals: {np.mean(abs(errors) < NORMAL_QUANTILE * std):.1%}")
    print(f"time:             {learned - start:.1f} s to learn, {predicted - learned:.1f} s to predict")
    draw_maps(X, y, test_mask, mean, std).savefig(arguments.output, dpi=120)


if __name__ == "__main__":
    main()
