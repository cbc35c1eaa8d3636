"""Each point lies at its own observation, and the points add up to the score factor."""

import html
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_scores as pms


def two_variables():
    grid = xr.DataArray(np.zeros((6, 3)), {"site": list("abcdef"), "year": [2001, 2002, 2010]}, name="grid")
    weight = xr.DataArray(np.zeros(6), {"site": list("abcdef")}, name="weight")
    grid[3, 1] = weight[4] = np.nan
    return [grid, weight]


@pytest.mark.parametrize("kind", ["prequential", "joint"])
def test_points_are_differences_from_the_latest_start(polynomials, read, backend, kind):
    results = polynomials(kind=kind)
    table, pc = pms.compare(results), pms.plot_pointwise(results, backend=backend)
    for name in table.index[1:]:
        x, y = read.xy(pc, "points", name)
        assert_allclose(x, np.arange(table.attrs["start"], 60))
        assert_allclose(y, (results[name].pointwise - results[table.index[0]].pointwise).y[x.astype(int)])
        assert y.sum() == pytest.approx(table.score_diff[name])


def test_points_keep_their_rows_under_another_order(polynomials, read):
    order = np.random.default_rng(1).permutation(60)
    results = polynomials(["level", "line"], order=order, start=12)
    x, y = read.xy(pms.plot_pointwise(results), "points", "level")
    assert_allclose(x, np.sort(order[12:]))
    assert_allclose(y, (results["level"].pointwise - results["line"].pointwise).y[x.astype(int)])


@pytest.mark.parametrize("orders", [1, 3])
def test_matrices_missing_values_and_several_variables(made_up, read, backend, orders):
    a, b = made_up(3, two_variables(), orders=orders), made_up(1, two_variables()[::-1], orders=orders)
    pc, gap = pms.plot_pointwise({"a": a, "b": b}, backend=backend), a.pointwise - b.pointwise
    expected = {"grid": gap.grid.sum("year", min_count=1), "weight": gap.weight}
    for name, values in expected.items():
        x, y = read.xy(pc, "points", "a", name)
        assert_allclose(x, np.flatnonzero(values.notnull()))
        assert_allclose(y, values.dropna("site"))
    assert float(pc.data.grid.sum() + pc.data.weight.sum()) == pytest.approx(pms.score_factor(a, b).value)

    by_year = pms.plot_pointwise({"a": a, "b": b}, var_names="grid", dim="year", backend=backend)
    assert_allclose(read.xy(by_year, "points", "a"), [gap.year, gap.grid.sum("site")])


@pytest.mark.parametrize(
    ("index", "label"),
    [
        ([f"_<b>${i}$" for i in range(12)], "_<b>$7$"),
        (pd.date_range("2020-01-01", periods=12), "2020-01-08"),
        (pd.date_range("2020-01-01", periods=12, tz="Europe/Rome"), "2020-01-08 "),
        (pd.period_range("2020-01", periods=12, freq="M"), "2020-08"),
        (pd.Index([("a", i) for i in range(12)], tupleize_cols=False), "a, 7"),
        (pd.CategoricalIndex(list("aaaaaaazaaaa")), "z"),
        (np.arange(12)[::-1] + 1990.25, "1994.25"),
    ],
)
def test_the_outlier_is_named_by_its_coordinate(read, backend, index, label):
    y = pd.Series(np.where(np.arange(12) == 7, 30, np.random.default_rng(0).normal(size=12)), index)
    result = pms.exact.linear_score(np.ones((12, 1)), y, kind="joint", sigma=1)
    pc = pms.plot_pointwise({"only": result}, top=1, backend=backend)
    note, (x, values) = read.artist(pc, "labels", "only"), read.xy(pc, "points", "only")
    assert_allclose(values, result.pointwise.y)
    assert any(text.startswith(label) for text in read.texts(pc))
    text = html.unescape(note.text[0]) if backend == "plotly" else note.get_text().replace("\\$", "$")
    assert text.startswith(label)
    at = note.x[0] if backend == "plotly" else note.get_position()[0]
    assert np.abs(x - at).argmin() == 7


def test_dates_keep_their_spacing_and_a_dim_may_be_called_model(made_up, read):
    dates = pd.to_datetime(["2020-01-01", "2020-01-02", "2020-02-01"])
    result = made_up(1, [xr.DataArray(np.zeros(3), {"model": dates}, name="y")], start=0)
    assert_allclose(read.xy(pms.plot_pointwise({"a": result}), "points", "a"), [[0, 1, 31], result.pointwise.y])


def test_a_covariate_is_matched_by_position(selection, read, backend):
    dose = pd.Series(np.linspace(5, 1, 60), np.arange(60)[::-1], name="<i>$dose$")
    pc = pms.plot_pointwise(selection, x=dose, coords={"y_dim_0": slice(10, 29)}, backend=backend)
    gap = selection.results["level"].pointwise.y - selection.results["line"].pointwise.y
    assert_allclose(read.xy(pc, "points", "level"), [dose.values[10:30], gap[10:30]])
    assert {"<i>$dose$", str(10 + np.abs(gap.values[10:30]).argmax())} <= set(read.texts(pc))


def test_equal_categories_share_a_place(made_up, read, backend):
    sizes = pd.Series(pd.Categorical(["large", "small"] * 6, ["small", "large"]))
    pc = pms.plot_pointwise({"a": made_up(1)}, x=sizes, backend=backend)
    assert list(read.xy(pc, "points", "a")[0]) == [1, 0] * 5
    assert {"small", "large"} <= set(read.texts(pc))


def test_every_category_is_named_if_there_is_room(made_up):
    results = {"a": made_up(1, [xr.DataArray(np.zeros(14), dims="row", name="y")], start=0)}
    counts = []
    for inches in (8, 3):
        pc = pms.plot_pointwise(results, x=[f"c{i}" for i in range(100, 114)], figure_kwargs={"figsize": (inches, 3)})
        boxes = [text.get_window_extent() for text in pc.get_viz("figure").axes[0].get_xticklabels()]
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
        counts.append(len(boxes))
    assert counts[0] == 14 > counts[1]


def test_coords_choose_before_the_sum(made_up, read):
    result = made_up(1, two_variables())
    pc = pms.plot_pointwise({"a": result}, coords={"year": [2001, 2010], "site": slice("d", "f")})
    expected = result.pointwise.sel(year=[2001, 2010], site=slice("d", "f"))
    assert_allclose(read.xy(pc, "points", "a", "grid")[1], expected.grid.sum("year"))
    assert_allclose(pc.data.weight[0], expected.weight)


def test_the_start_takes_no_space(made_up, read, backend):
    low, high = read.limits(pms.plot_pointwise({"a": made_up(1, start=8)}, backend=backend), "x", "a")
    assert 7.5 < low < 8 and 11 < high < 11.5


@pytest.mark.parametrize("size", [(7, 4), (3, 3)])
@pytest.mark.parametrize("top", [5, 40])
def test_no_name_covers_another_or_leaves_its_panel(made_up, size, top):
    layout = xr.DataArray(np.zeros(40), {"site": [f"WOMBAT HOLLOW, site {i}" for i in range(40)]}, name="y")
    pc = pms.plot_pointwise(
        {"a": made_up(1, [layout])}, x=np.arange(40) // 20, top=top, figure_kwargs={"figsize": size}
    )
    (axes,) = pc.get_viz("figure").axes
    axes.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in axes.texts]
    assert len(boxes) >= 3 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(axes.bbox.contains(*box.p0) and axes.bbox.contains(*box.p1) for box in boxes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": "z"}, "among the scored"),
        ({"var_names": []}, "among the scored"),
        ({"dim": "county"}, "has the dims"),
        ({"dim": "year", "var_names": "grid"}, "as a whole"),
        ({"coords": {"year": 2001}}, "as a whole"),
        ({"coords": {"county": "a"}}, "some of the dims"),
        ({"coords": {"site": ["a", "z"]}}, "lacks"),
        ({"coords": {"site": "a"}}, "in the start"),
        ({"x": [1, 2]}, "needs 6 values"),
        ({"x": "site"}, "covariate itself"),
        ({"x": [1, 2, 3, 4, 5, np.nan]}, "missing or infinite for 1"),
        ({"top": -1}, "whole number"),
    ],
)
def test_refusals(made_up, options, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.plot_pointwise({"a": made_up(1, two_variables(), rule="log")}, **options)
