"""Point sets that stress an adaptive tree."""

import numpy as np


def draw_points(layout, count, dimension, rng):
    points = rng.uniform(size=(count, dimension))
    match layout:
        case "clustered":
            labels = rng.integers(8, size=count)
            return points[labels] + np.logspace(-5, -1, 8)[labels, None] * rng.normal(size=points.shape)
        case "track":
            return 0.5 + 0.5 * np.sin(20 * points[:, :1] * [1, 1.37, 0.71][:dimension])
        case "distant point":
            points[0] = 1e9
        case "offset":
            points += 1.7e9
        case "duplicates":
            points[: count // 2] = points[0]
        case "line":
            points[:, 1:] = 0.25
    return points
