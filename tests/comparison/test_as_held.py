"""Lags, units and errors, as users hold their data."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import signal

import pymc_scores as pms
from pymc_scores.protocol.lags import lag_order
from pymc_scores.results.fit import uniformity_p
from pymc_scores.results.terms import error_of_sum

QUIET = {"random_seed": 1, "cores": 1, "progressbar": False}


def panel(units, length, seed=0):
    """The rows come unit by unit. Each unit's first value has no lag, and is dropped."""
    values = signal.lfilter([1], [1, -0.6], np.random.default_rng(seed).normal(size=(units, length + 1)))
    unit, time = np.divmod(np.arange(units * length), length)
    return pd.DataFrame({"unit": unit, "time": time, "y": values[:, 1:].ravel(), "before": values[:, :-1].ravel()})


def regression(X, y):
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Flat("beta", shape=X.shape[1]), pt.exp(pm.Flat("log_sigma")), observed=y)
    return model


def assert_in_time_order(rows, orders):
    for order in np.atleast_2d(orders):
        assert rows.iloc[order].groupby("unit")["time"].is_monotonic_increasing.all()


HOLDS = {
    "as it is": lambda rows: rows,
    "lag rounded": lambda rows: rows.round({"before": 1}),
    "response rounded": lambda rows: rows.round({"y": 1}),
    "newest first": lambda rows: rows[::-1],
    "standardised": lambda rows: rows.assign(before=(rows.before - 3) / 7),
    "shuffled": lambda rows: rows.sample(frac=1, random_state=0).assign(before=lambda own: own.before - 0.3),
}


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("units, length", [(1, 80), (8, 10), (70, 4)])
def test_each_unit_s_rows_keep_their_order(hold, units, length):
    rows = HOLDS[hold](panel(units, length))
    selection = pms.exact.select({k: np.vander(rows.before, k) for k in (1, 2)}, rows.y.values, random_seed=1)
    orders = selection.results[2].order
    assert_in_time_order(rows, orders)
    assert selection.rule == "log" and "no model depends" not in str(selection.plan)
    if units > 1:
        assert len(orders) == 32 and rows.unit.values[orders[0, :8]].std() > 0 and (orders[0] != orders[1]).any()


def test_a_row_that_the_start_needs_brings_its_unit_s_past():
    rows = panel(20, 8)
    after_reform = (rows.time >= 6) & (rows.unit < 5)
    designs = {
        "before": np.vander(rows.before, 2),
        "reform": np.column_stack([np.vander(rows.before, 2), after_reform]),
    }
    result = pms.exact.select(designs, rows.y.values, random_seed=1).results["reform"]
    assert after_reform.values[result.order[:, : result.start]].any(axis=1).all()
    assert_in_time_order(rows, result.order)


def test_a_series_gives_one_answer_from_either_end():
    rows = panel(1, 60)
    found = [
        pms.select({k: regression(np.vander(own.before, k), own.y.values) for k in (1, 2)}, **QUIET)
        for own in (rows, rows[::-1])
    ]
    assert found[1].results[2].order.tolist() == list(range(60))[::-1]
    np.testing.assert_allclose(*(own.table["score_diff"] for own in found), atol=0.2)
    with pytest.raises(pms.ScoreError, match="cannot be reordered"):
        pms.prequential_score(regression(np.vander(rows.before[::-1], 2), rows.y.values[::-1]), shuffles=2, **QUIET)


def test_a_panel_through_the_sampler():
    rows = panel(8, 8)
    selection = pms.select({k: regression(np.vander(rows.before, k), rows.y.values) for k in (1, 2)}, **QUIET)
    assert_in_time_order(rows, selection.results[2].order)
    assert selection.best == 2 and "units interleaved" in str(selection.plan)


def test_a_rounded_moving_average_is_a_lag():
    y = panel(1, 100).y
    assert lag_order(y.rolling(5).mean().shift(1).round(2).values[5:], y.values[5:]) is not None


@pytest.mark.parametrize("rows", [15, 40, 300])
def test_independent_rows_are_no_series(rows):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        x, group = np.sort(rng.normal(size=rows)), np.arange(rows) // 3
        table = np.column_stack([x, x.round(1), np.arange(rows), group, rng.integers(2, size=rows)])
        partners = rng.normal(size=2 * (rows // 2))
        for y in (
            x + 0.1 * rng.normal(size=rows),
            rng.poisson(np.exp(x)),
            rng.normal(size=rows)[group] + x / 9,
            x > 0.3,
        ):
            assert lag_order(table, y) is None
        assert rows < 40 or lag_order(rng.permutation(partners), partners) is None


def test_an_order_may_be_given_to_the_closed_form():
    x = np.linspace(0, 1, 30)
    y = x + np.random.default_rng(0).normal(size=30)
    designs = {k: np.vander(x, k) for k in (1, 2)}
    with pytest.warns(pms.ScoreWarning, match="pass it as order="):
        plain = pms.exact.select(designs, y, shuffles=0)
    assert pms.exact.select(designs, y, order=np.arange(30)).table["score"].equals(plain.table["score"])


def test_a_covariate_that_is_a_unix_time():
    x, noise = np.random.default_rng(0).normal(size=(2, 60))
    models = regression(np.vander(1.7e9 + 3600 * x, 2), x + noise), regression(np.ones((60, 1)), x + noise)
    expected = pms.exact.bayes_factor(np.vander(x, 2), np.ones(60), x + noise).log_value
    assert pms.bayes_factor(*models, **QUIET).log_value == pytest.approx(expected, abs=0.12)


def test_heavy_tailed_group_effects_centred_or_not():
    rng, group = np.random.default_rng(83), np.repeat(np.arange(8), 5)
    y = 2 * rng.normal(size=8)[group] + rng.normal(size=40)

    def mixed(is_centred):
        with pm.Model() as model:
            tau = pm.HalfNormal("tau", 2)
            effects = pm.StudentT("e", nu=4, sigma=tau if is_centred else 1, shape=8) * (1 if is_centred else tau)
            pm.Normal("y", pm.Flat("mu") + effects[group], pm.HalfFlat("s"), observed=y)
        return model

    factor = pms.bayes_factor(mixed(True), mixed(False), **QUIET)
    assert factor.method == "fractional" and factor.log_value == pytest.approx(0, abs=0.15)


def test_the_error_of_a_sum_of_correlated_terms():
    terms = signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=(400, 500)))
    assert error_of_sum(terms, is_series=True) == pytest.approx(terms.sum(axis=1).std(), rel=0.1)


def test_a_series_has_the_larger_error():
    rows = (
        panel(1, 400, seed=3)
        .assign(y=lambda own: own.y.cumsum() * 0.1 + own.y)
        .assign(before=lambda own: own.y.shift())[1:]
    )
    selection = pms.exact.select({k: np.vander(rows.before, k) for k in (1, 2)}, rows.y.values)
    gaps = (selection.results[1].pointwise - selection.results[2].pointwise)["y"].to_series().dropna()
    assert selection.table["dse"][1] > 1.5 * gaps.std() * len(gaps) ** 0.5
    stored = pms.Selection.from_datatree(selection.to_datatree())
    assert pms.compare(stored.results)["dse"][1] == pytest.approx(selection.table["dse"][1])


@pytest.mark.filterwarnings("ignore::pymc_scores.ScoreWarning")
def test_the_check_of_fit_hardly_depends_on_the_seed():
    x, noise = np.random.default_rng(4).normal(size=(2, 30))
    y, designs = x + noise + noise**2 / 4, {k: np.vander(x, k) for k in (1, 2)}
    p = [pms.exact.select(designs, y, random_seed=seed).table["fit_p"][2] for seed in range(10)]
    assert max(p) < 3 * min(p) < 3


def test_the_check_of_fit_keeps_its_level_on_few_values():
    p = [uniformity_p(u) for u in np.random.default_rng(0).uniform(size=(20_000, 10))]
    assert np.mean(np.less(p, 0.001)) < 0.0015 and 0.03 < np.mean(np.less(p, 0.05)) < 0.055
