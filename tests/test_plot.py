"""The content of each plot, read back from its axes."""

import matplotlib.dates
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.containers import TABLES

import rkspaces as rk
from rkspaces import plot

X = np.arange(20.0)
Y = np.column_stack([np.sin(X / 3), np.cos(X / 3)])
PLANE = np.random.default_rng(0).uniform(size=(30, 2))
ROTATION = (PLANE - 0.5) @ [[0, 1], [-1, 0]]
MATHTEXT_NAMES = ["_cost in $ and $\\oops", "$x^2$"]


@pytest.fixture(autouse=True)
def agg_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_fit_draws_curves_observations_and_centers():
    Y_missing = np.where(X[:, None] % 2 * [0, 1], np.nan, Y)
    f = rk.RKBS(rk.Gaussian(3)).fit(X, Y_missing, reg=0.01)
    given = plt.subplots()[1]
    assert plot.fit(f, X, Y_missing, ax=given) is given
    first, _, second, observations, centers = given.lines
    assert_allclose(np.c_[first.get_ydata(), second.get_ydata()], f(first.get_xdata()))
    assert_allclose(observations.get_ydata(), Y_missing[:, 1])
    assert_allclose(centers.get_xdata(), f.centers[:, 0])
    assert get_legend_texts(given) == ["output 0", "output 1", f"{len(f.centers)} centers"]


def test_fit_draws_error_band():
    f = rk.RKHS(rk.Gaussian(3)).fit(X, Y, noise=[0.1, 0.2])
    ax = plot.fit(f, domain=rk.Box(-5, 25), outputs=1, band=3)
    x, height = ax.collections[0].get_paths()[0].vertices.T
    assert_allclose(abs(height - f(x)[:, 1]), 3 * f.std(x)[:, 1], rtol=1e-6)
    assert ax.get_xlim() == (-5, 25)


def test_fit_draws_vertical_jumps_and_complex_parts():
    ax = plot.fit(rk.RKBS(rk.Step()).function([0.123], [2 + 1j]), domain=rk.Box(0, 1), labels=["u"])
    x, y = ax.lines[0].get_data()
    assert x[y == 2].min() - x[y == 0].max() < 1e-15
    assert get_legend_texts(ax)[:2] == ["Re u", "Im u"]


def test_fit_draws_map_or_parity_plot_by_dimension():
    f = rk.RKBS(rk.Gaussian(0.5)).fit(PLANE, ROTATION, reg=1e-3)
    ax = plot.fit(f, PLANE, ROTATION, outputs=1, labels=["east", "north"])
    assert ax.figure.axes[1].get_ylabel() == "north"
    assert_allclose(ax.collections[-1].get_offsets(), f.centers)
    cube = np.c_[PLANE, PLANE.prod(axis=1)]
    g = rk.RKHS(rk.Gaussian()).fit(cube, ROTATION, reg=1e-3)
    assert_allclose(plot.fit(g, cube, ROTATION).lines[1].get_xydata(), np.c_[ROTATION[:, 1], g(cube)[:, 1]])


def test_labels_are_plain_text():
    inputs = pd.DataFrame({"$\\time$": X})
    outputs = pd.DataFrame(Y, columns=MATHTEXT_NAMES)
    ax = plot.fit(rk.RKBS(rk.Gaussian(3)).fit(inputs, outputs, reg=0.01), inputs, outputs)
    assert (get_legend_texts(ax)[:2], ax.get_xlabel()) == (MATHTEXT_NAMES, "$\\time$")
    matrix = plot.output_matrix(np.eye(2), labels=MATHTEXT_NAMES)
    assert [text.get_text() for text in matrix.get_yticklabels()] == MATHTEXT_NAMES
    surface = plot.fit(rk.RKBS(rk.Gaussian()).function(PLANE, ROTATION), labels=MATHTEXT_NAMES)
    for axes in (ax, matrix, surface):
        axes.figure.canvas.draw()  # as mathematics, these labels would raise


@pytest.mark.parametrize("space", [rk.RKBS(rk.Gaussian(3)), rk.RKHS(rk.Gaussian(3))], ids=["sparse", "ridge"])
def test_path_draws_sizes_and_validation_curve(space):
    fits = space.path(X[::2], Y[::2], regs=[0.1, 0.01, 0.001])
    ax = plot.path(fits, X[1::2], Y[1::2])
    assert_allclose(ax.lines[0].get_ydata(), [len(f.centers) if hasattr(f, "p") else f.norm() for f in fits])
    assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), [np.mean((f(X[1::2]) - Y[1::2]) ** 2) for f in fits])
    chosen = space.fit(X, Y + 0.1 * np.random.default_rng(0).normal(size=Y.shape))
    curve, mark = plot.path(fits, chosen=chosen).figure.axes[1].lines
    assert_allclose(curve.get_ydata(), chosen.report.validation.errors)
    assert mark.get_xdata()[0] == chosen.reg
    assert len(plot.path(fits).figure.axes) == 1


def test_lebesgue_matches_dense_solve():
    space = rk.RKBS(rk.Gaussian(0.3))
    nodes = [0, 0.3, 0.6]
    x, y = plot.lebesgue(space, nodes, rk.Box(-0.5, 1)).lines[0].get_data()
    assert_allclose(y, abs(np.linalg.solve(space.kernel(nodes), space.kernel(nodes, x))).sum(axis=0))
    assert_allclose(plot.lebesgue(rk.RKBS(rk.Exponential()), PLANE).collections[-1].get_offsets(), PLANE)


def test_field_draws_fit_and_data_to_one_scale():
    f = rk.RKHS(rk.DivergenceFree(rk.Gaussian())).fit(PLANE, ROTATION, reg=1e-6)
    fitted, data = plot.field(f, PLANE, ROTATION, arrows=5).collections
    assert_allclose(np.c_[fitted.U, fitted.V], f(fitted.get_offsets().data))
    assert_allclose(np.c_[data.U, data.V], ROTATION)
    assert (len(fitted.U), fitted.scale) == (25, data.scale)


def test_output_matrix_sums_terms():
    kernel = rk.Gaussian() * [[3, -1], [-1, 0]] + rk.Constant()
    assert_allclose(plot.output_matrix(kernel).images[0].get_array(), [[4, -1], [-1, 1]])
    ax = plot.output_matrix(rk.RKBS(kernel).function([0], [[1, 1]]), correlation=True)
    assert [text.get_text() for text in ax.texts] == ["1.00", "-0.50", "-0.50", "1.00"]


def test_output_matrix_ignores_input_labels():
    f = rk.RKHS(rk.Gaussian()).fit(pd.DataFrame(PLANE, columns=["east", "north"]), ROTATION, 0.1)
    for source, names in ((f, ["output 0", "output 1"]), (pd.DataFrame(np.eye(2), columns=["u", "v"]), ["u", "v"])):
        assert [text.get_text() for text in plot.output_matrix(source).get_yticklabels()] == names


TIMES = pd.date_range("2024-03-01", periods=20, freq="h")
SERIES = pd.DataFrame({"time": TIMES, "level": Y[:, 0], "flow": Y[:, 1]})


@pytest.mark.parametrize("build_table", TABLES.values(), ids=TABLES)
def test_fit_uses_names_and_date_axis_of_any_table(build_table):
    inputs = build_table(SERIES[["time"]])
    f = rk.RKBS(rk.Gaussian(1e4)).fit(inputs, build_table(SERIES[["level", "flow"]]), 0.01)
    with_data = plot.fit(f, inputs, build_table(SERIES[["flow", "level"]]), outputs="flow")
    assert_allclose(with_data.lines[1].get_xydata(), np.c_[matplotlib.dates.date2num(TIMES), Y[:, 1]], rtol=1e-12)
    for ax, name in (with_data, "flow"), (plot.fit(f), "level"):
        assert (ax.get_xlabel(), get_legend_texts(ax)[0]) == ("time", name)
        assert isinstance(ax.xaxis.get_major_formatter(), matplotlib.dates.ConciseDateFormatter)
    assert [text.get_text() for text in plot.output_matrix(f).get_yticklabels()] == ["level", "flow"]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "+05:30", "-03:00"])
def test_date_axis_shows_local_time(zone):
    times = TIMES.tz_localize(zone)
    ax = plot.fit(rk.RKHS(rk.Gaussian(1e4)).fit(times, Y, 0.01), times, Y)
    assert ax.format_xdata(ax.get_xlim()[0]).startswith("2024-03-01 00:00")


def test_map_and_lebesgue_function_use_date_axis():
    inputs = pd.DataFrame({"depth": X % 7, "time": TIMES})
    ax = plot.fit(rk.RKHS(rk.Gaussian([2, 1e4])).fit(inputs, Y, 0.01))
    assert ax.get_xlim() == (0, 6)
    assert_allclose(ax.get_ylim(), matplotlib.dates.date2num(TIMES[[0, -1]]), rtol=1e-12)
    assert_allclose(plot.lebesgue(rk.RKBS(rk.Exponential(1e4)), TIMES).get_xlim(), ax.get_ylim(), rtol=1e-12)


@pytest.mark.parametrize("name", [2, ("site", 1), TIMES[0]])
def test_fit_accepts_series_name_of_any_type(name):
    f = rk.RKHS(rk.Gaussian(3)).fit(X, Y[:, 0], 0.01)
    assert get_legend_texts(plot.fit(f, X, pd.Series(Y[:, 0], name=name))) == [str(name)]


F = rk.RKBS(rk.Gaussian()).function([0, 1], Y[:2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plot.fit(F, X), ValueError, "both X and Y"),
        (lambda: plot.fit(F, X, Y[:, 0]), ValueError, "Y has 1 columns, but the function has 2 outputs"),
        (lambda: plot.fit(F, labels=["a"]), ValueError, "labels has 1"),
        (lambda: plot.fit(F, outputs=2), ValueError, "from 0 to 1"),
        (lambda: plot.fit(F, domain=rk.Reals(1)), TypeError, "rk.Box"),
        (lambda: plot.fit(F - F), ValueError, "`domain`"),
        (lambda: plot.fit(rk.Gaussian()), TypeError, "function of a space"),
        (lambda: plot.path([F]), TypeError, "space.path"),
        (lambda: plot.field(F), ValueError, "two inputs"),
        (lambda: plot.lebesgue(rk.RKBS(rk.Gaussian()), np.eye(3)), ValueError, "3 inputs"),
        (lambda: plot.output_matrix(rk.CurlFree(rk.Gaussian())), ValueError, "no one output matrix"),
        (lambda: plot.output_matrix(np.ones((2, 3))), ValueError, "square"),
    ],
)
def test_invalid_input_opens_no_figure(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not plt.get_fignums()


def test_posterior_maps_show_mean_and_std_of_named_output():
    sites = pd.DataFrame(PLANE, columns=["east", "north"])
    values = pd.DataFrame(ROTATION * [1, 100], columns=["u", "v"])
    f = rk.RKHS(rk.Gaussian(0.3)).fit(sites, values, 1e-3)
    axes = plot.draw_posterior_maps(f, sites, values, outputs="v", include_noise=True, domain=rk.Box([0, 0], [2, 1]))
    grid = np.stack(np.meshgrid(np.linspace(0, 2, 120), np.linspace(0, 1, 120)), axis=2).reshape(-1, 2)
    for ax, expected in zip(axes, [f(grid)[:, 1], f.std(grid, include_noise=True)[:, 1]]):
        contours, markers = ax.collections
        assert_allclose([contours.zmin, contours.zmax], [expected.min(), expected.max()])
        assert_allclose(markers.get_offsets(), PLANE)
        assert (ax.get_xlabel(), ax.get_ylabel(), contours.colorbar.ax.get_ylabel()) == ("east", "north", "v")


def test_posterior_samples_are_joint_samples_of_fit():
    f = rk.RKHS(rk.Matern(1.5, 3)).fit(X, pd.DataFrame(Y, columns=MATHTEXT_NAMES), noise=0.1)
    ax = plot.draw_posterior_samples(f, X, Y, n_samples=3, outputs=1, rng=4)
    *curves, observations = ax.lines
    expected = f.draw_samples(curves[0].get_xdata(), 3, rng=4)[:, :, 1]
    assert_allclose([curve.get_ydata() for curve in curves], expected)
    assert_allclose(observations.get_ydata(), Y[:, 1])
    assert get_legend_texts(ax) == MATHTEXT_NAMES[1:]


def test_posterior_sample_over_two_inputs_is_map():
    f = rk.RKHS(rk.Gaussian()).fit(PLANE, ROTATION[:, 0], noise=1e-3)
    contours = plot.draw_posterior_samples(f).collections[0]
    assert_allclose([contours.zmin, contours.zmax], [ROTATION[:, 0].min(), ROTATION[:, 0].max()], atol=0.05)


@pytest.mark.parametrize("is_complex", [False, True])
def test_calibration_detects_intervals_that_are_too_narrow(is_complex):
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    values = rng.normal(size=(4000, 2))
    if is_complex:
        values = (values + 1j * rng.normal(size=(4000, 2))) / 2**0.5
    values[::5, 0] = np.nan
    f = rk.RKHS(rk.Constant()).fit(x[:500], values[:500], noise=[1.0, 0.5])
    calibrated, narrow, _ = plot.draw_calibration(f, x[500:], values[500:]).lines
    assert_allclose(calibrated.get_ydata(), calibrated.get_xdata(), atol=0.03)
    assert narrow.get_ydata()[95] == pytest.approx(1 - 0.05**0.25 if is_complex else 0.673, abs=0.03)
    corrected = plot.draw_calibration(f, x[500:], values[500:], noise=1.0, outputs=1).lines[0]
    assert_allclose(corrected.get_ydata(), corrected.get_xdata(), atol=0.03)


def test_posterior_plots_refuse_invalid_arguments_before_creating_figure():
    series = rk.RKHS(rk.Gaussian()).fit(X, Y, noise=0.1)
    surface = rk.RKHS(rk.Gaussian()).fit(PLANE, ROTATION, noise=0.1)
    with pytest.raises(TypeError, match="ridge fit"):
        plot.draw_calibration(rk.RKBS(rk.Gaussian()).fit(X, Y, 0.1), X, Y)
    with pytest.raises(ValueError, match="two inputs"):
        plot.draw_posterior_maps(series)
    with pytest.raises(ValueError, match="n_samples is 3"):
        plot.draw_posterior_samples(surface, n_samples=3)
    with pytest.raises(ValueError, match="no observation"):
        plot.draw_calibration(series, X, np.nan * Y)
    assert not plt.get_fignums()
