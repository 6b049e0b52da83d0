"""Pairs of kernels with analytically derived verdicts. Each case is (K, G, domain, expected verdict)."""

import numpy as np
from scipy.special import ive

import rkspaces as rk

REAL_LINE = rk.Reals(1)
UNIT_INTERVAL = rk.Box(0, 1)
LONG_INTERVAL = rk.Box(0, 2)
CENTERED_INTERVAL = rk.Box(-1, 1)
E1 = np.diag([1.0, 0])
E2 = np.diag([0, 1.0])
J = np.ones((2, 2))
gaussian = rk.Gaussian
sinc = rk.Sinc
cos = rk.Cosine
bridge = rk.BrownianBridge
poly = rk.Polynomial
CONSTANT = rk.Constant()
LINEAR = poly(1, 0)
WENDLAND = rk.Wendland(1)
MATERN = rk.Matern(1.5, np.sqrt(3))


def build_exponential_kernel(rate):
    return rk.Exponential(1 / rate)


def build_sum_case(K, D, domain, expected):
    """Return the case with G = K + D."""
    return K, K + D, domain, expected


NUMBERED_CASES = {
    "1 box": build_sum_case(gaussian(1), poly(3), CENTERED_INTERVAL, True),
    "1 line": build_sum_case(gaussian(1), poly(3), REAL_LINE, True),
    "2": build_sum_case(gaussian(1), poly(3), rk.Points([-1, -0.3, 0.4, 1]), False),
    "3": (gaussian(1) + poly(18).truncated(10), gaussian(1) + poly(18), CENTERED_INTERVAL, True),
    "4": build_sum_case(gaussian(1), gaussian(0.5), CENTERED_INTERVAL, False),
    "5": (gaussian(1), gaussian(0.5), CENTERED_INTERVAL, False),
    "6": (gaussian(1), 2 * gaussian(0.5), CENTERED_INTERVAL, False),
    "7": build_sum_case(gaussian(1), cos(1), CENTERED_INTERVAL, True),
    "8": build_sum_case(build_exponential_kernel(1), CONSTANT, REAL_LINE, True),
    "9": build_sum_case(build_exponential_kernel(1), CONSTANT, LONG_INTERVAL, False),
    "10": build_sum_case(WENDLAND, LINEAR, REAL_LINE, True),
    "11": build_sum_case(WENDLAND, LINEAR, LONG_INTERVAL, False),
    "12": build_sum_case(build_exponential_kernel(1), WENDLAND, REAL_LINE, False),
    "13": (build_exponential_kernel(1), 2 * build_exponential_kernel(2), LONG_INTERVAL, False),
    "14 box": (sinc(1), sinc(2), CENTERED_INTERVAL, True),
    "14 line": (sinc(1), sinc(2), REAL_LINE, True),
    "15": build_sum_case(sinc(1), sinc(2), CENTERED_INTERVAL, False),
    "16": (bridge(1), bridge(0), UNIT_INTERVAL, True),
    "17": (bridge(1), bridge(0), rk.Box(0, 0.5), False),
    "18": (bridge(0.5), bridge(0), UNIT_INTERVAL, False),
    "19": build_sum_case(bridge(0), CONSTANT, UNIT_INTERVAL, True),
    "20": build_sum_case(bridge(0), CONSTANT, rk.Box(0.5, 1), False),
    "21": (2 * bridge(1), WENDLAND, UNIT_INTERVAL, True),
    "22": (poly(2), poly(3), CENTERED_INTERVAL, False),
    "23": build_sum_case(poly(2), 5 * poly(3, 0), CENTERED_INTERVAL, True),
    "24": build_sum_case(poly(1), poly(2, 0), rk.Points([0, 1]), False),
    "25": build_sum_case(poly(1), poly(2, 0), rk.Points([0, 1, 2]), True),
    "26": build_sum_case(cos(1), cos(2) + CONSTANT, CENTERED_INTERVAL, True),
    "27": (rk.Fourier([1], [0.5]), cos(1), CENTERED_INTERVAL, True),
    "28": build_sum_case(build_exponential_kernel(1) * E1, gaussian(1) * J, LONG_INTERVAL, True),
    "29": build_sum_case(gaussian(1) * E1 + gaussian(0.5) * E2, gaussian(2) * J, CENTERED_INTERVAL, False),
    "30 line": build_sum_case(build_exponential_kernel(1) * E1 + CONSTANT * E2, CONSTANT * J, REAL_LINE, True),
    "30 box": build_sum_case(build_exponential_kernel(1) * E1 + CONSTANT * E2, CONSTANT * J, LONG_INTERVAL, False),
    "33": (rk.CurlFree(gaussian(1) + CONSTANT), rk.CurlFree(gaussian(1) + 2 * CONSTANT), REAL_LINE, True),
    "34 line": (rk.CurlFree(MATERN), rk.CurlFree(MATERN + LINEAR), REAL_LINE, True),
    "34 box": (rk.CurlFree(MATERN), rk.CurlFree(MATERN + LINEAR), LONG_INTERVAL, False),
    "35": (rk.Transformed(gaussian(1), [1, 1]), rk.Transformed(gaussian(1), [1, (1, 1)]), REAL_LINE, False),
    "31": (CONSTANT / 2, build_exponential_kernel(1), LONG_INTERVAL, True),
    "32": (
        build_exponential_kernel(5) * E1 / 20,
        build_exponential_kernel(1) * J / 2 + build_exponential_kernel(7) * E2 / 14,
        REAL_LINE,
        True,
    ),
}

PLANE = rk.Reals(2)
UNIT_SQUARE = rk.Box([0, 0], 1)
curl = rk.CurlFree
div = rk.DivergenceFree
jet = rk.WithGradient
periodic = rk.Periodic
poisson = rk.PoissonRadial
features = rk.Features
transformed = rk.Transformed
monomials = rk.Monomials


def compute_affine_features(X):
    return np.column_stack([np.ones(len(X)), X[:, 0]])


def compute_quadratic_features(X):
    return np.vander(X[:, 0], 3, increasing=True)


def compute_perturbed_features(X):
    """Return the quadratic features, perturbed on an interval that is too short for a sample to hit."""
    return compute_quadratic_features(X) + (abs(X - 0.123456) < 1e-9)


def build_fourier_features(count):
    return lambda X: np.hstack([np.sin(X * np.arange(1, count + 1)), np.cos(X * np.arange(1, count + 1))])


def build_shifted_kernel(kernel, *offsets):
    return transformed(kernel, [(1, offset) for offset in offsets])


AFFINE_MAPS = [lambda X: X, lambda X: 2 * X + 1]
NONLINEAR_MAPS = [lambda X: X, np.arctan]
FINITE_IMAGE_MAPS = [np.sign, lambda X: X * 0]
OPAQUE = rk.Custom(lambda X, Z: np.exp(X @ Z.T))

NAMED_CASES = {
    "equal": (rk.Exponential(2), rk.Matern(0.5, 2), REAL_LINE, True),
    "zero": (0 * gaussian(1), OPAQUE, UNIT_INTERVAL, True),
    "to zero": (gaussian(1), 0 * gaussian(1), REAL_LINE, False),
    "nearly equal widths": (gaussian(1), gaussian(1 + 1e-15), REAL_LINE, False),
    "term below the rounding error of another": build_sum_case(poly(18, 100), CONSTANT, CENTERED_INTERVAL, False),
    "term of tiny weight": build_sum_case(gaussian(1), 1e-30 * gaussian(2), REAL_LINE, False),
    "corner of a matrix": (gaussian(1) * E1, gaussian(1) * np.array([[1, 0.5], [0.5, 1]]), REAL_LINE, False),
    "Schur complement": (gaussian(1) * E1, gaussian(1) * np.array([[2, 1], [1, 1]]), REAL_LINE, True),
    "scalar kernel for two outputs": build_sum_case(gaussian(1), poly(1) * J, CENTERED_INTERVAL, True),
    "high dimension": build_sum_case(gaussian(3) + poly(2), poly(5, 0), rk.Reals(21), True),
    "new monomial": build_sum_case(poly(1), monomials([[1, 1]], [1]), UNIT_SQUARE, True),
    "repeated monomial": build_sum_case(poly(2), monomials([[1, 1]], [1]), UNIT_SQUARE, False),
    "one monomial of many": (monomials([[1, 1]], [2]), poly(2), UNIT_SQUARE, True),
    "monomial with another weight": (monomials([[1, 1]], [1]), poly(2), UNIT_SQUARE, False),
    "trend": build_sum_case(
        gaussian(300) + CONSTANT + rk.Trend(1, 1.7e9, 1e4), rk.Trend(2, 1.7e9, 1e4), rk.Box(1.7e9, 1.8e9), True
    ),
    "trend about another point": build_sum_case(CONSTANT + LINEAR, rk.Trend(1, 3), CENTERED_INTERVAL, False),
    "trend with a new degree": build_sum_case(CONSTANT + LINEAR, rk.Trend(2, 3), CENTERED_INTERVAL, True),
    "products of waves": build_sum_case(cos(1) * cos(2), cos(3), REAL_LINE, False),
    "a sum of frequencies that rounds": build_sum_case(cos(0.1) * cos(0.2), cos(0.3), REAL_LINE, None),
    "close frequencies": build_sum_case(cos(1), cos(1 + 1e-9), CENTERED_INTERVAL, True),
    "wave times a monomial": build_sum_case(cos(1), cos(1) * LINEAR, CENTERED_INTERVAL, True),
    "periodic and constant": build_sum_case(periodic(12), CONSTANT, REAL_LINE, False),
    "periodic and harmonic": build_sum_case(periodic(12), cos(2 * np.pi * 5 / 12), REAL_LINE, False),
    "periodic and other wave": build_sum_case(periodic(12), cos(1) + LINEAR + gaussian(1), CENTERED_INTERVAL, True),
    "two periods": build_sum_case(periodic(1), periodic(np.sqrt(2)), REAL_LINE, False),
    "periodic, other width": (periodic(1), 3 * periodic(1, 0.5), REAL_LINE, False),
    "mean of a periodic": (CONSTANT * ive(0, 1.0), periodic(3), REAL_LINE, True),
    "periodic and rough": build_sum_case(periodic(1), MATERN, LONG_INTERVAL, False),
    "locally periodic and trend": build_sum_case(gaussian(5) * periodic(1), poly(1), CENTERED_INTERVAL, True),
    "locally periodic and Gaussian": build_sum_case(gaussian(5) * periodic(1), gaussian(1), CENTERED_INTERVAL, False),
    "Gaussian times a polynomial": build_sum_case(gaussian(1) * LINEAR, CONSTANT, REAL_LINE, True),
    "adjacent bands": build_sum_case(sinc(0.2), sinc(0.1) * cos(0.3), REAL_LINE, True),
    "overlapping bands": build_sum_case(sinc(0.2), sinc(0.1) * cos(0.29), REAL_LINE, False),
    "narrower band": (sinc(2), sinc(1), REAL_LINE, False),
    "bands in two inputs": (sinc([1, 2]), sinc([3, 2]), UNIT_SQUARE, True),
    "crossed bands": (sinc([1, 2]), sinc([2, 1]), PLANE, False),
    "band as a Poisson kernel": (poisson(3), sinc(2), REAL_LINE, True),
    "spheres": build_sum_case(poisson(2) + gaussian(1), poisson(2, 0.5), UNIT_SQUARE, True),
    "one sphere twice": (poisson(2), 2 * poisson(2), PLANE, False),
    "sphere and rough": build_sum_case(MATERN, poisson(2), UNIT_SQUARE, False),
    "disc and Gaussian": build_sum_case(poisson(4), gaussian(1), PLANE, False),
    "two supports": (WENDLAND, 3 * rk.Wendland(0.5, 1), REAL_LINE, False),
    "rough to analytic": (MATERN, 5 * gaussian(1), UNIT_INTERVAL, False),
    "densities in one output": (gaussian(1) * E1, 2 * gaussian(0.5) * E1 + gaussian(1) * E2, REAL_LINE, False),
    "bridge and wave": build_sum_case(bridge(1), cos(1), UNIT_INTERVAL, True),
    "bridge and a wave that vanishes at the ends": build_sum_case(bridge(1), cos(np.pi), UNIT_INTERVAL, False),
    "bridge and three modes": build_sum_case(bridge(1), poly(2), UNIT_INTERVAL, False),
    "bridge and Gaussian": build_sum_case(bridge(1), gaussian(1), UNIT_INTERVAL, False),
    "line and bridge": build_sum_case(poly(1), bridge(1), UNIT_INTERVAL, True),
    "inner interval": build_sum_case(bridge(1), CONSTANT, rk.Box(0.2, 0.8), False),
    "triangle beyond its support": (2 * bridge(1), rk.Wendland(0.9), UNIT_INTERVAL, False),
    "Helmholtz": build_sum_case(curl(gaussian(1)), div(gaussian(2)), UNIT_SQUARE, True),
    "Helmholtz, rough": build_sum_case(curl(MATERN), div(MATERN), PLANE, True),
    "Helmholtz, rough on a box": build_sum_case(curl(MATERN), div(MATERN), UNIT_SQUARE, False),
    "field and its mean": build_sum_case(curl(gaussian(1)), CONSTANT, UNIT_SQUARE, True),
    "rough field and its mean": build_sum_case(curl(MATERN), CONSTANT, UNIT_SQUARE, False),
    "rough field and a rotation": build_sum_case(curl(MATERN), div(monomials([[2, 0]], [1])), UNIT_SQUARE, True),
    "rough field and a harmonic one": build_sum_case(curl(MATERN), div(monomials([[1, 1]], [1])), UNIT_SQUARE, False),
    "field and any Gaussian": build_sum_case(div(gaussian(1)), gaussian(1), rk.Reals(3), False),
    "field of another width": (curl(gaussian(1)), 20 * curl(gaussian(0.5)), PLANE, False),
    "gradients": (jet(gaussian(1)), jet(gaussian(1) + poly(2)), UNIT_SQUARE, True),
    "gradients keep the constant": (jet(gaussian(1) + CONSTANT), jet(gaussian(1) + 2 * CONSTANT), REAL_LINE, False),
    "gradients at points": (jet(CONSTANT), jet(poly(1)), rk.Points([0.5]), True),
    "maps": (
        transformed(gaussian(1), AFFINE_MAPS),
        transformed(gaussian(1) + poly(2), AFFINE_MAPS),
        UNIT_INTERVAL,
        True,
    ),
    "maps written in two ways": (
        transformed(gaussian(1), AFFINE_MAPS),
        transformed(gaussian(1) + CONSTANT, [1, (2, 1)]),
        UNIT_INTERVAL,
        True,
    ),
    "maps, rough on the line": (
        transformed(MATERN, AFFINE_MAPS),
        transformed(MATERN + CONSTANT, AFFINE_MAPS),
        REAL_LINE,
        True,
    ),
    "maps, rough on a box": (
        transformed(MATERN, AFFINE_MAPS),
        transformed(MATERN + CONSTANT, AFFINE_MAPS),
        UNIT_INTERVAL,
        False,
    ),
    "one map unknown": (
        transformed(gaussian(1), NONLINEAR_MAPS),
        transformed(gaussian(1) + CONSTANT, NONLINEAR_MAPS),
        UNIT_INTERVAL,
        True,
    ),
    "maps with a finite image": (
        transformed(gaussian(1), FINITE_IMAGE_MAPS),
        transformed(gaussian(1) + CONSTANT, FINITE_IMAGE_MAPS),
        CENTERED_INTERVAL,
        None,
    ),
    "maps of points": (
        build_shifted_kernel(CONSTANT + LINEAR, 0, 1),
        build_shifted_kernel(CONSTANT + LINEAR + poly(2, 0), 0, 1),
        rk.Points([0, 1]),
        True,
    ),
    "maps that fill the interval": (
        build_shifted_kernel(bridge(1), 0, 0.5),
        build_shifted_kernel(bridge(0), 0, 0.5),
        rk.Box(0, 0.5),
        True,
    ),
    "features, Schur complement": (
        features(compute_affine_features, [1, 0]),
        features(compute_affine_features, [[2, 1], [1, 1]]),
        CENTERED_INTERVAL,
        True,
    ),
    "features, corner": (
        features(compute_affine_features, [2, 0]),
        features(compute_affine_features, [[2, 1], [1, 1]]),
        CENTERED_INTERVAL,
        False,
    ),
    "more features": (features(compute_affine_features), features(compute_quadratic_features), REAL_LINE, True),
    "more waves": (features(build_fourier_features(2)), features(build_fourier_features(3)), rk.Box(0, 6), True),
    "waves as cosine kernels": (features(build_fourier_features(1)), cos(1) + cos(2), rk.Box(0, 6), True),
    "other weights": (
        features(compute_affine_features),
        features(compute_quadratic_features, [1, 2, 1]),
        CENTERED_INTERVAL,
        False,
    ),
    "features that differ off the sample": (
        features(compute_affine_features),
        features(compute_perturbed_features),
        CENTERED_INTERVAL,
        None,
    ),
    "real parts are not traced": (
        features(lambda X: np.exp(1j * X).real),
        features(lambda X: np.exp(1j * X)),
        REAL_LINE,
        False,
    ),
    "a new feature": build_sum_case(poly(1), features(np.abs), CENTERED_INTERVAL, True),
    "an old feature": build_sum_case(features(compute_affine_features), CONSTANT, CENTERED_INTERVAL, False),
    "jointly dependent": build_sum_case(CONSTANT + LINEAR, features(lambda X: 1 + X), CENTERED_INTERVAL, False),
    "a conjugate": (features(lambda X: 1j + 0 * X), features(compute_affine_features), CENTERED_INTERVAL, True),
    "no conjugate": (
        features(lambda X: np.sqrt(2) + 1j * X),
        features(compute_affine_features),
        CENTERED_INTERVAL,
        False,
    ),
    "feature and Gaussian": build_sum_case(
        gaussian(1), features(lambda X: np.exp(-(X**2) / 2)), CENTERED_INTERVAL, None
    ),
    "opaque, new outputs": (OPAQUE * E1, OPAQUE * E1 + MATERN * J, UNIT_INTERVAL, True),
    "opaque, doubled": (OPAQUE, 2 * OPAQUE, UNIT_INTERVAL, False),
    "opaque, term removed": (OPAQUE + CONSTANT, OPAQUE, UNIT_INTERVAL, False),
    "many points": build_sum_case(gaussian(1), 1e-20 * CONSTANT, rk.Points(np.linspace(0, 1, 5000)), False),
    "points and outputs": build_sum_case(gaussian(1) * E1, poly(1) * J, rk.Points(np.linspace(0, 1, 500)), True),
    "points and other widths": (gaussian(1), gaussian(2), rk.Points(np.linspace(0, 1, 30)), False),
    "equal at the points": (WENDLAND, rk.Wendland(0.5), rk.Points([0, 1, 2]), True),
    "equal only in rounding": (gaussian(1e9), gaussian(2e9), rk.Points([0, 1]), None),
    "aliased waves": build_sum_case(cos(2 * np.pi), CONSTANT, rk.Points(np.arange(6)), False),
    "a wave that vanishes at the points": build_sum_case(cos(2 * np.pi), LINEAR, rk.Points(np.arange(6)), True),
    "periodic at many points": build_sum_case(periodic(1), LINEAR, rk.Points(np.linspace(0, 0.9, 90)), False),
    "periodic at equivalent points": build_sum_case(periodic(1), LINEAR, rk.Points([0, 0.5, 1]), True),
    "bridge at its end": build_sum_case(bridge(0), CONSTANT, rk.Points([0, 0.3, 1]), True),
    "even at two points": build_sum_case(CONSTANT, poly(2, 0), rk.Points([-1, 1]), False),
    "dates": build_sum_case(CONSTANT + LINEAR, poly(2, 0) + poly(3, 0), rk.Points(1.7e9 + np.arange(20)), True),
    "few dates": build_sum_case(poly(5, 0), poly(3, 0) + poly(6, 0), rk.Points(1.7e9 + 128 * np.arange(4)), None),
    "two dates": build_sum_case(CONSTANT + LINEAR, poly(2, 0), rk.Points([1.7e9, 1.7e9 + 1000]), False),
    "on a circle": build_sum_case(
        CONSTANT, poly(2, 0), rk.Points(build_fourier_features(1)(np.arange(300.0)[:, None])), False
    ),
}
