"""Draw the README's picture: a sparse fit, and a ridge fit that imputes one output from the other.

python examples/readme_picture.py [FILE.png]
"""

import argparse
import io
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

import rkspaces as rk
from rkspaces import plot


def draw_figure():
    random = np.random.default_rng(3)
    x = np.sort(random.uniform(0, 10, 150))
    shared = np.sin(1.7 * x) * np.exp(-0.06 * (x - 5) ** 2)
    Y = np.column_stack([1.2 + shared, 0.1 * x - 1.2 - 0.7 * shared]) + 0.1 * random.normal(size=(len(x), 2))
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")

    sparse = rk.RKBS(rk.Gaussian(0.9)).fit(x, Y, reg=0.003, intercept=True, domain=rk.Box(0, 10))
    plot.fit(sparse, x, Y, ax=left).set_title("RKBS: a few centers, shared by the outputs")
    left.get_legend().set_loc("upper left")

    Y[(x > 3) & (x < 7), 1] = np.nan
    ridge = rk.RKHS(rk.Matern(2.5) * np.eye(2)).learn(x, Y)
    plot.fit(ridge, x, Y, ax=right).set_title("RKHS: missing values imputed from the other output")
    right.get_legend().remove()
    left.set_ylim(-1.9, 3)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, nargs="?", default=Path(__file__).parent.parent / "docs" / "fit.png")
    file = parser.parse_args().file
    picture = io.BytesIO()
    draw_figure().savefig(picture, dpi=100)
    Image.open(picture).convert("RGB").quantize(128).save(file, optimize=True)  # a third of the size


if __name__ == "__main__":
    main()
