"""The protocol is settled before any model is rewritten."""

import warnings

import numpy as np
import pymc as pm
import pytest
import reference as ref
from scipy import special, stats

import pymc_scores as pms
from pymc_scores.predictive.integrate import sequential

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(40), RNG.normal(size=40)])
Y = X[:, 1] + RNG.normal(size=40)


def select(models, **options):
    with warnings.catch_warnings(action="ignore", category=pms.ScoreWarning):
        return pms.select(models, **ref.QUIET | options)


@pytest.mark.parametrize("shuffles, chains", [(3, 2), (2, 3)])
def test_fewer_orders_and_chains_than_share_the_particles(shuffles, chains):
    models = {p: ref.regression(X[:, :p], Y) for p in (1, 2)}
    result = select(models, shuffles=shuffles, chains=chains).log_results[2]
    expected = np.mean([ref.log_evidence(X[r], Y[r]) for r in result.order[:, : result.start]]) - ref.log_evidence(X, Y)
    assert len(result.order) == shuffles and result.score == pytest.approx(expected, abs=0.15)


def test_a_latent_walk_takes_random_orders():
    y, models = Y[:20].cumsum(), {}
    for sd in (1.0, 0.1):
        with pm.Model() as models[sd]:
            pm.Normal("y", pm.Flat("a") + pm.Normal("steps", 0, sd, shape=20).cumsum(), 1, observed=y)
    result = select(models, shuffles=8).log_results[1.0]
    cov = 1e6 + np.minimum.outer(*[np.arange(1, 21)] * 2) + np.eye(20)
    starts = [stats.multivariate_normal.logpdf(y[r], cov=cov[np.ix_(r, r)]) for r in result.order[:, : result.start]]
    assert len(starts) == 8
    assert result.score == pytest.approx(np.mean(starts) - stats.multivariate_normal.logpdf(y, cov=cov), abs=0.1)


@pytest.mark.exhaustive
def test_the_rule_that_auto_chooses_runs_as_if_it_were_named():
    group = np.repeat(np.arange(10), 4)
    y = RNG.binomial(1, special.expit(RNG.normal(size=10)[group]))
    with pm.Model() as varying:
        pm.Bernoulli("y", logit_p=pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=10)[group], observed=y)
    with pm.Model() as fair:
        pm.Bernoulli("y", np.full(40, 0.5), observed=y)
    options = {"groups": group, "shuffles": 2, "particles": 64}
    auto, named = (select({"varying": varying, "fair": fair}, rule=rule, **options) for rule in ("auto", "log"))
    assert auto.table.equals(named.table)
    assert "quadrature" in auto.results["varying"].diagnostics["marginalised"].item()


def test_censored_rows_fall_to_the_log_rule():
    times, models = RNG.exponential(size=30), {}
    for shape in (1, 4):
        with pm.Model() as models[shape]:
            rate = pm.Gamma("rate", shape, 1)
            pm.Exponential("y", rate, observed=times[times < 1])
            pm.Potential("tail", -rate * np.ones((times >= 1).sum()))
    selection = select(models, potentials={name: {"tail": "censored"} for name in models}, start=0, shuffles=0)
    events, exposure = (times < 1).sum(), times.clip(max=1).sum()
    assert selection.rule == "log" and "'tail' holds censored rows" in str(selection.plan)
    expected = (events + 1) * np.log(1 + exposure) - special.gammaln(events + 1)
    assert selection.results[1].score == pytest.approx(expected, abs=0.05)


def test_a_bad_argument_is_not_blamed_on_the_model():
    with pytest.raises(pms.ScoreError, match="var_names=3 must name"):
        pms.prequential_score(ref.regression(X, Y), var_names=3)


def test_nor_is_a_fault_of_the_package(monkeypatch):
    monkeypatch.setattr(sequential, "Likelihood", None)
    with pytest.raises(TypeError):
        pms.prequential_score(ref.regression(X, Y), **ref.QUIET)
