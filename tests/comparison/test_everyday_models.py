"""`select` on hierarchies and counts as users write them, and the effort that it spends."""

import warnings
from types import SimpleNamespace

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import reference as ref
from scipy import special, stats

import pymc_scores as pms
from pymc_scores.comparison import prequential
from pymc_scores.comparison.options import read_options
from pymc_scores.comparison.plan import make_plan
from pymc_scores.marginalise.passes import for_whole_likelihood
from pymc_scores.predictive.options import Reading
from pymc_scores.predictive.read.candidate import read_candidate
from pymc_scores.smc import masses


def test_orders_are_added_only_while_the_ranking_is_open(monkeypatch):
    X, y = ref.regression_data(40, 2)
    clear = pms.select({k: ref.regression(X[:, :k], y + 3 * X[:, 1], 1.0) for k in (1, 2)}, **ref.QUIET)
    twins = {k: ref.regression(X[:, ::k], y, 1.0) for k in (1, -1)}
    assert clear.plan.orders == pms.select(twins, **ref.QUIET).plan.orders == 8

    # If a tie does not count as an answer, no number of orders can settle which of the twins has the lower score.
    monkeypatch.setattr(prequential, "TIE", 0)
    tied = pms.select(twins, **ref.QUIET)
    assert tied.plan.orders == 32
    orders = tied.results[1].order
    assert len(np.unique(orders, axis=0)) == 32 and np.array_equal(orders, tied.results[-1].order)

    def log_mass(rows):
        return -np.linalg.lstsq(X[rows], y[rows])[1][0] / 2 - np.linalg.slogdet(X[rows].T @ X[rows])[1] / 2

    exact = np.mean([log_mass(order[:6]) for order in orders]) - log_mass(orders[0]) + 17 * np.log(2 * np.pi)
    assert tied.log_results[1].score == pytest.approx(exact, abs=0.1)


def test_a_moderate_gap_gets_the_orders_that_make_it_precise():
    X, y = ref.regression_data(100, 2)
    y = y - X @ np.linalg.lstsq(X, y)[0]
    y = y / y.std() + 0.45 * X[:, 1] / X[:, 1].std()
    row = pms.select({k: ref.regression(X[:, :k], y) for k in (1, 2)}, **ref.QUIET).table.loc[1]
    assert 8 < row.score_diff < 30 and row.mcse_diff < 1


@pytest.mark.parametrize("trusted", [0, 1])
def test_the_particles_give_the_fractional_factor_where_one_sample_cannot(monkeypatch, trusted):
    """If the sample of the smallest power is `trusted`, the particles start from its proposal."""
    X, y = ref.regression_data(20, 3)
    monkeypatch.setattr(masses.Sample, "is_trusted", lambda sample, forecast: trusted and forecast is None)
    found = pms.bayes_factor(ref.regression(X, y), ref.regression(X[:, :1], y), method="fractional", **ref.QUIET)
    assert found.log_value == pytest.approx(
        pms.exact.bayes_factor(X, X[:, :1], y, method="fractional").log_value, abs=0.1
    )


def test_a_null_without_parameters():
    y, models = np.random.default_rng(0).normal(0.5, 1, 20), {}
    for name, mean in {"zero": lambda: 0.0, "any": lambda: pm.Flat("mu")}.items():
        with pm.Model() as models[name]:
            pm.Normal("y", mean(), 1, observed=y)
    found = pms.bayes_factor(models["any"], models["zero"], method="fractional", **ref.QUIET)
    assert found.log_value == pytest.approx(19 * y.mean() ** 2 / 2 - np.log(20) / 2, abs=0.05)


def test_bambi_s_guard_on_a_probability_does_not_hide_a_group_effect():
    frame = pd.DataFrame({"k": np.random.default_rng(0).integers(0, 9, 12), "n": 8, "g": np.arange(12) // 2})
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        candidate = read_candidate("m", bmb.Model("p(k, n) ~ (1 | g)", frame, family="binomial"), Reading())
    factors = for_whole_likelihood(candidate.factors, candidate.names, False)
    (o,), z = factors.observed, np.linspace(-8, 8, 801)
    point = {p.value: np.full(p.initial.shape, 1.5 if p.transformed else 0.2) for p in factors.parameters}
    rows = stats.binom.logpmf(frame.k.values[:, None], 8, special.expit(0.2 + 1.5 * z)).reshape(6, 2, -1).sum(axis=1)
    expected = special.logsumexp(rows + stats.norm.logpdf(z), axis=1, b=0.02).sum()
    assert o.logp.sum().eval(point | {o.value: o.data}, mode="FAST_COMPILE") == pytest.approx(expected, abs=1e-3)


def test_the_fit_of_counts_whose_first_predictives_are_vast():
    rng, models = np.random.default_rng(0), {}
    x = np.r_[rng.normal(0, 0.1, 6), 3, rng.normal(size=33)]
    y = rng.poisson(np.exp(1 + x / 4))
    for k in (1, 2):
        with pm.Model() as models[k]:
            pm.Poisson("y", pm.math.exp(np.vander(x, k) @ pm.Flat("b", shape=k)), observed=y)
    u = pms.select(models, order=np.arange(40), start=6, **ref.QUIET).pit[2]["y"].values
    b, a = (grid.ravel() for grid in np.meshgrid(np.linspace(-25, 25, 500), np.linspace(-3, 3, 200)))
    weights = special.softmax(stats.poisson.logpmf(y[:6, None], np.exp(a + b * x[:6, None])).sum(axis=0))
    low, high = (weights @ stats.poisson.cdf(k, np.exp(a + 3 * b)) for k in (y[6] - 1, y[6]))
    assert low - 0.08 < u[6] < high + 0.08 and np.isfinite(u[6:]).all()


def test_groups_follow_the_rows_that_bambi_drops():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=30), "x": rng.normal(size=30), "g": np.arange(30) // 3})
    frame.loc[[4, 20], "x"] = np.nan
    options = ref.QUIET | {"groups": "g", "rule": "log", "start": 3, "particles": 64}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        models = [bmb.Model("y ~ x", frame, dropna=True), bmb.Model("y ~ x", frame.dropna())]
    first, second = (pms.prequential_score(model, **options).score for model in models)
    assert first == pytest.approx(second)


def test_the_particles_reach_the_long_tails_of_a_sparse_table():
    """Hair by eye colour (Snee 1974). At the minimal fraction, the smallest cell has a count of 0.14."""
    table = np.array([[68, 20, 15, 5], [119, 84, 54, 29], [26, 17, 14, 14], [7, 94, 10, 16]])
    rows, columns = (np.eye(4)[index.ravel(), 1:] for index in np.indices(table.shape))
    margins = np.c_[np.ones(16), rows, columns]
    models = [pm.Model(), pm.Model()]
    for model, X in zip(models, (np.c_[margins, (rows[:, :, None] * columns[:, None]).reshape(16, 9)], margins)):
        with model:
            pm.Poisson("y", pm.math.exp(X @ pm.Flat("b", shape=X.shape[1])), observed=table.ravel())

    def log_ratio(t):
        cells, across, down, total = (special.gammaln(t.sum(axis=axis)).sum() for axis in ((), 0, 1, None))
        return cells - across - down + total

    found = pms.bayes_factor(*models, method="fractional", chains=24, **ref.QUIET)
    assert found.log_value == pytest.approx(log_ratio(table) - log_ratio(table * 16 / table.sum()), abs=0.12)


def test_the_orders_stop_once_they_settle_whether_the_score_agrees():
    X, y = ref.regression_data(100, 2)
    y = y - X @ np.linalg.lstsq(X, y)[0]

    def selected(effect):
        models = {k: ref.regression(X[:, :k], y / y.std() + effect * X[:, 1] / X[:, 1].std()) for k in (1, 2)}
        return pms.select(models, **ref.QUIET)

    assert selected(0.6).plan.orders == 8
    close = selected(0.17)
    gap = close.table.iloc[1]
    is_clear = gap.mcse_diff < max(abs(gap.score_diff) / 2, gap.dse / 3)
    is_tie = abs(gap.score_diff) + 2 * gap.mcse_diff < 2 * gap.dse
    assert close.plan.orders == 32 or is_clear or is_tie


@pytest.mark.parametrize(
    "gap, log_bf, multiple",
    [
        (0.0, -1.0, 0.64),  # The rival stays anyway, and the gap is surely within two standard errors of zero.
        (0.0, -4.0, 5.76),  # Only the lowest score could keep this rival, so the sign of the gap matters.
        (1.0, -1.0, 2.56),
        (4.0, -4.0, 0.16),
    ],
)
def test_a_tie_in_score_takes_more_orders_only_if_it_decides_a_contender(monkeypatch, gap, log_bf, multiple):
    monkeypatch.setattr(prequential, "Difference", lambda *_: SimpleNamespace(total=gap, se=1.0, mcse=0.8))
    evidence = SimpleNamespace(values={"best": 0.0, "rival": log_bf})
    assert prequential._multiple_to_advise({"best": None, "rival": None}, evidence) == pytest.approx(multiple)


def test_random_slopes_of_counts_keep_a_short_start():
    """An effect that its prior holds is not separated, however wide it is, and a flat slope is not a scale."""
    rng = np.random.default_rng(2)
    subject, period = np.repeat(np.arange(30), 4), np.tile(np.arange(1.0, 5), 30)
    y = rng.poisson(np.exp(2 + rng.normal(0, 0.7, 30)[subject] + rng.normal(0, 0.15, 30)[subject] * period))
    with pm.Model() as model:
        effects = pm.HalfNormal("sd", 2.5, shape=2) * pm.Normal("z", shape=(30, 2))
        slope = pm.Flat("b") + effects[subject, 1]
        pm.Poisson("y", pm.math.exp(pm.Flat("a") + effects[subject, 0] + slope * period), observed=y)
    options = read_options({"shuffles": 2, **ref.QUIET}, purpose="comparison")
    with options.compute.workers() as workers, warnings.catch_warnings(action="ignore"):
        start = make_plan({"slopes": model}, options, workers).scoring.start
    assert start.length == 30  # This is the default for so many parameters: a quarter of the rows.
