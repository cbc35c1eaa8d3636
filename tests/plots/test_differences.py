"""The marks of plot_compare and plot_score_path are the numbers of the table."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pymc_scores as pms


@pytest.mark.parametrize("kind", ["prequential", "joint"])
def test_points_and_lines_are_the_table(polynomials, read, backend, kind):
    results = polynomials(kind=kind)
    table, pc = pms.compare(results), pms.plot_compare(results, backend=backend)
    target = pc.get_viz("plot")
    if backend == "plotly":
        names = dict(zip(target.layout.yaxis.tickvals, target.layout.yaxis.ticktext))
    else:
        names = {tick.get_position()[1]: tick.get_text() for tick in target.get_yticklabels()}
    for name, row in table.iterrows():
        (x,), (y,) = read.xy(pc, "point_estimate", name)
        assert x == pytest.approx(row.score_diff)
        assert names[y] == name
        assert_allclose(read.xy(pc, "error_bar", name), [[x - 2 * row.dse, x + 2 * row.dse], [y, y]])
    assert [names[y] for y in sorted(names, reverse=True)] == list(table.index)
    assert not {"mcse_bar", "orders"} & set(pc.viz.children)


def test_three_uncertainties_have_their_own_marks(made_up, read, backend):
    results = {"worse": made_up(3, orders=4), "better": made_up(1, orders=4)}
    row, pc = pms.compare(results).loc["worse"], pms.plot_compare(results, backend=backend)
    reach = np.array([-2, 2])
    assert_allclose(read.xy(pc, "error_bar", "worse")[0], row.score_diff + reach * row.dse)
    assert_allclose(read.band(pc, "mcse_bar", "worse")[0], row.score_diff + reach * row.mcse_diff)
    by_order = results["worse"].shuffle_scores - results["better"].shuffle_scores
    assert_allclose(read.xy(pc, "orders", "worse")[0], by_order)


def test_flags_are_the_warnings_of_the_table(made_up, read, backend):
    results = {"a": made_up(1), "twin": made_up(1), "sound": made_up(3), "bad": made_up(5, warnings=["No."])}
    with pytest.warns(pms.ScoreWarning, match="Monte Carlo"):
        table = pms.compare(results)
    texts = read.texts(pms.plot_compare(results, backend=backend))
    assert [f"{name} †" in texts for name in table.index] == list(table.warning) == [True, True, False, True]


def test_each_point_of_the_path_is_the_factor_of_the_data_so_far(read, backend):
    x, noise = np.random.default_rng(0).normal(size=(2, 60))

    def scores(n):
        return {k: pms.exact.linear_score(np.vander(x[:n], k), (x + noise)[:n], start=8 + k) for k in (1, 2)}

    steps, path = read.xy(pms.plot_score_path(scores(60), backend=backend), "path", 1)
    assert (steps[0], path[0]) == (9, 0)
    for n in (15, 37, 60):
        assert path[steps == n - 1] == pytest.approx(pms.score_factor(*scores(n).values()).value)


def test_path_band_and_orders_against_a_named_reference(made_up, read, backend):
    a, b = made_up(1, orders=3), made_up(3, orders=3)
    factor, pc = pms.score_factor(a, b), pms.plot_score_path({"a": a, 0: b}, reference=0, backend=backend)
    assert read.xy(pc, "path", "a")[1, -1] == pytest.approx(factor.value)
    _, lower, upper = read.band(pc, "mcse_band", "a")
    assert_allclose([lower[-1], upper[-1]], [factor.value - 2 * factor.mcse, factor.value + 2 * factor.mcse])
    steps, thin = read.xy(pc, "orders", "a")
    assert_allclose(thin[steps == 11], a.shuffle_scores - b.shuffle_scores)
    _, lower, upper = read.band(pc, "order_band", "a")
    assert_allclose([lower[-1], upper[-1]], factor.value + np.array([-2, 2]) * factor.shuffle_sd)


def test_many_orders_are_a_band_unless_their_lines_are_asked_for(selection, read, backend):
    pc = pms.plot_score_path(selection, backend=backend)
    assert "orders" not in pc.viz.children and "order_band" in pc.viz.children
    assert read.xy(pc, "path", "level")[1, -1] == pytest.approx(selection.table.score_diff["level"])
    assert "orders" in pms.plot_score_path(selection, visuals={"orders": True}, backend=backend).viz.children


def test_the_contenders_are_shaded(selection, read, backend):
    pc = pms.plot_compare(selection, backend=backend)
    assert selection.contenders == ("line", "plane") == tuple(pc.data.model[pc.data.contender].values)
    assert [read.artist(pc, "contenders", name) is not None for name in selection.table.index] == [True, True, False]
    assert_allclose(pc.data.score_diff, selection.table.score_diff)
    assert "contenders" not in pms.plot_compare(selection.results, backend=backend).viz.children


def test_a_warning_about_the_whole_selection_is_flagged(read):
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    with pytest.warns(pms.ScoreWarning, match="One random order"):
        short = pms.exact.select({"level": x**0, "line": np.c_[x**0, x]}, x + noise, shuffles=1, random_seed=1)
    assert {"level †", "line †"} <= set(read.texts(pms.plot_compare(short)))


def test_one_model_has_a_path_and_no_ranking(polynomials, read, backend):
    results = polynomials(["only"])
    pc = pms.plot_score_path(results, backend=backend)
    assert read.xy(pc, "path", "only")[1, -1] == pytest.approx(results["only"].score)
    assert "running score" in read.texts(pc)
    with pytest.raises(pms.ScoreError, match="nothing to be compared"):
        pms.plot_compare(results, backend=backend)


def test_refusals(polynomials):
    with pytest.raises(pms.ScoreError, match="no path"):
        pms.plot_score_path(polynomials(kind="joint"))
    with pytest.raises(pms.ScoreError, match="none of the models"):
        pms.plot_score_path(polynomials(), reference="cubic")
    with pytest.raises(pms.ScoreError, match="print alike"):
        pms.plot_compare(polynomials([1, "1"]))
    for plot in (pms.plot_compare, pms.plot_score_path, pms.plot_pointwise):
        with pytest.raises(pms.ScoreError, match="different orders"):
            plot(polynomials(["a"]) | polynomials(["b"], order=np.arange(60)[::-1]))


def test_a_selection_gets_a_panel_for_each_criterion(read, backend):
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    selection = pms.exact.select({k: np.vander(x, k + 1) for k in range(3)}, x + noise, random_seed=1)
    plot = pms.plot_compare(selection, backend=backend)
    for column in ("log_bf", "score_diff"):
        np.testing.assert_allclose(plot.data[column], selection.table[column], atol=1e-12)
    assert set(plot.viz["point_estimate"].data_vars) == {"log_bf", "score_diff"}
    assert {"Bayes factor: higher is better", "Score: lower is better"} <= set(read.texts(plot))
