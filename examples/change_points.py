"""Change points that 43 tumors share, in the copy-number profiles of acgh_bladder.csv.

With the `Step` kernel a center is a jump, and with p = 2 all the outputs jump at the same positions.

    python examples/change_points.py --data DIRECTORY [--changes 60] [--picture FILE.png]
"""

import argparse
from pathlib import Path

import numpy as np

import rkspaces as rk


def fit_change_points(probes, profiles, max_change_count):
    """Return the last fit along the regularization path with at most `max_change_count` change points."""
    space = rk.RKBS(rk.Step(), p=2)
    reg = space.reg_max(probes, profiles, intercept=True)
    f = space.fit(probes, profiles, reg, intercept=True)
    for _ in range(100):
        reg *= 0.9
        next_fit = space.fit(probes, profiles, reg, intercept=True, warm_start=f)
        if len(next_fit.centers) > max_change_count:
            break
        f = next_fit
    return f


def plot_profiles(f, probes, profiles, file):
    from rkspaces import plot

    plotted_outputs = np.argsort(-f(probes).var(axis=0))[:3]
    labels = [f"tumor {number + 1}" for number in range(profiles.shape[1])]
    ax = plot.fit(f, probes, profiles, outputs=plotted_outputs, labels=labels)
    ax.set(xlabel="probe", ylabel="copy number (log ratio)")
    ax.figure.set_size_inches(11, 4.5)
    ax.figure.savefig(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds acgh_bladder.csv")
    parser.add_argument("--changes", type=int, default=60, help="the maximum number of change points")
    parser.add_argument("--picture", type=Path, help="draw three of the profiles to this file")
    options = parser.parse_args()
    table = np.loadtxt(options.data / "acgh_bladder.csv", delimiter=",", skiprows=1)
    probes = table[:, 0]
    profiles = table[:, 1:]

    f = fit_change_points(probes, profiles, options.changes)
    print(f"{len(f.centers)} change points shared by {profiles.shape[1]} profiles, at reg = {f.reg:.3g}")
    print(f"duality gap against change points anywhere: at most {f.space_gap(probes, profiles, rk.Reals(1)).upper:.1e}")

    levels = f.refit(probes, profiles)  # the penalty shrinks the jumps; this makes each level its segment's mean
    explained = 1 - (profiles - levels(probes)).var(axis=0).sum() / profiles.var(axis=0).sum()
    print(f"the segments explain {explained:.0%} of the variance\n\nprobe  jump (norm over the profiles)")
    sizes = np.linalg.norm(levels.coef, axis=1)
    for row in np.argsort(-sizes)[:10]:
        print(f"{levels.centers[row, 0]:5.0f}  {sizes[row]:.2f}")
    if options.picture:
        plot_profiles(levels, probes, profiles, options.picture)


if __name__ == "__main__":
    main()
