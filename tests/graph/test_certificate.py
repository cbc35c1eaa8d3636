"""A model that is read or rewritten stays the model that PyMC would fit."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
import statsmodels.api as sm
from pymc_extras.distributions import DiscreteMarkovChain
from pymc_extras.statespace import BayesianSARIMAX, structural
from scipy import special, stats
from stages import prepare

import pymc_scores as pms
from pymc_scores.graph import reading, rows
from pymc_scores.marginalise import conjugate, discrete, effects, gaussian, kalman, quadrature

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
LOG = {"rule": "log", "start": 0, **ref.QUIET}
X, Y = np.random.default_rng(0).normal(size=(2, 600))


def hierarchy(mean, n=30, size=None, family=pm.Normal):
    with pm.Model() as model:
        z = pm.Normal("z", 0, pm.HalfNormal("tau"), shape=size or n)
        family("y", mean(z), 1, observed=Y[:n])
    return model


def wider(function):
    return lambda sd: 1.02 * function(sd)


SPOILED = {
    "rows": (lambda: hierarchy(lambda z: z), conjugate, "variance_of", wider),
    "walk": (lambda: hierarchy(pt.cumsum), kalman, "variance_of", wider),
    "long walk": (lambda: hierarchy(pt.cumsum, 600), kalman, "variance_of", wider),
    "groups": (lambda: hierarchy(lambda z: z[np.arange(600) % 60], 600, 60), effects, "variance_of", wider),
    "dense": (lambda: hierarchy(lambda z: z + pt.roll(z, 1)), gaussian, "variance_of", wider),
    "quadrature": (
        lambda: hierarchy(lambda z: z, family=pm.Logistic),
        quadrature,
        "parameters",
        lambda function: lambda dist: [1.02 * v for v in function(dist)],
    ),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_pass_with_a_fault_is_dropped(name, monkeypatch):
    build, module, attribute, spoil = SPOILED[name]
    (honest,) = prepare(build()).factors.passes
    monkeypatch.setattr(module, attribute, spoil(getattr(module, attribute)))
    assert honest not in prepare(build()).factors.passes


def test_a_sum_with_a_fault_is_refused(monkeypatch):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * (np.arange(20) > pm.DiscreteUniform("t", 0, 19)), observed=Y[:20])
    original = discrete.over
    monkeypatch.setattr(discrete, "over", lambda *arguments: original(*arguments)[::-1])
    with pytest.raises(pms.ScoreError, match="not the one that PyMC gives"):
        prepare(model)


@pytest.mark.parametrize("stage", ["reading", "slicing"])
def test_a_reading_with_a_fault_is_refused(stage, monkeypatch):
    with pm.Model() as model:
        pm.MvNormal("y", np.zeros(5), pm.HalfNormal("s") * np.eye(5), observed=Y[:5])
    if stage == "reading":
        original = reading.with_dense
        monkeypatch.setattr(reading, "with_dense", lambda o, dense: original(o, replace(dense, mean=dense.mean + 0.1)))
    else:
        monkeypatch.setattr(rows, "with_optional_centring", lambda f: replace(f, potentials=[pt.constant(0.1)]))
    with pytest.raises(pms.ScoreError, match="'y' as this package reads it"):
        prepare(model)


def test_missing_coordinates_that_a_regression_reads():
    cov, missing = np.array([[1, 0.9], [0.9, 1]]), np.arange(20) < 6
    data = np.column_stack([X[:20], 0.9 * X[:20] + 0.44 * X[20:40]])
    y = 2 * data[:, 1] + Y[:20]
    with pm.Model() as model:
        imputed = pm.MvNormal("X", np.zeros(2), cov, observed=np.where(missing[:, None] & [False, True], np.nan, data))
        pm.Normal("y", 2 * imputed[:, 1], 1, observed=y)
    each = np.where(missing, stats.norm.logpdf(data[:, 0]), stats.multivariate_normal.logpdf(data, cov=cov))
    each += stats.norm.logpdf(y, 2 * np.where(missing, 0.9 * data[:, 0], data[:, 1]), np.sqrt(1 + missing * 0.76))
    assert pms.prequential_score(model, **LOG).score == pytest.approx(-each.sum(), abs=0.1)
    with pytest.raises(pms.ScoreError, match='missing values that another variable reads.*rule="log"'):
        pms.prequential_score(model, **ref.QUIET)


@pytest.mark.parametrize("transform", [pm.distributions.transforms.ordered, pm.distributions.transforms.Interval(0, 5)])
def test_quadrature_keeps_to_the_image_of_a_transform(transform):
    with pm.Model() as model:
        rates = pm.LogNormal("r", 1, 1, shape=6, transform=transform, initval=np.linspace(1.5, 4, 6))
        pm.Poisson("y", rates, observed=[9, 7, 5, 3, 2, 1])
    assert not prepare(model).factors.passes


def test_one_latent_broadcast_along_a_walk():
    with pm.Model() as model:
        steps = pm.Normal("d", 0, 3, shape=14)[:1] * (1 + X[:14]) + pm.HalfNormal("s", 0.01) * pm.Normal("z", shape=14)
        pm.Normal("y", pt.cumsum(steps), 1, observed=Y[:14])
    loading = np.cumsum(1 + X[:14])
    expected = -stats.multivariate_normal.logpdf(Y[:14], cov=9 * np.outer(loading, loading) + np.eye(14))
    assert pms.prequential_score(model, **LOG).score == pytest.approx(expected, abs=0.05)


def state_space(built, values, exogenous=None, **options):
    index = pd.date_range("2000", periods=24)
    with pm.Model(coords=built.coords | {"time": index}) as model:
        for name in built.data_names:
            pm.Data(name, exogenous, dims=built.data_info[name]["dims"])
        for name, value in values.items():
            pm.Deterministic(name, pt.as_tensor(np.array(value, float)))
        built.build_statespace_graph(pd.DataFrame({"y": Y[:24]}, index=index), **options)
    return model


def test_another_filter_is_refused_and_the_standard_one_scored():
    parts = structural.LevelTrend(order=1, innovations_order=1) + structural.MeasurementError("obs")
    values = {"initial_level_trend": [0], "P0": [[100]], "sigma_level_trend": [0.5], "sigma_obs": 0.3}

    def built(kind, jitter):
        """pymc-extras has moved the jitter from the graph's options to the model's."""
        own = parts.build(verbose=False, filter_type=kind)
        options = {} if hasattr(own, "cov_jitter") else {"cov_jitter": jitter}
        own.cov_jitter = jitter
        return state_space(own, values, **options)

    for kind, jitter in (("cholesky", 0.0), ("standard", 0.01)):
        with pytest.raises(pms.ScoreError, match='filter_type="standard".*cov_jitter=0'):
            pms.prequential_score(built(kind, jitter), **LOG)
    cov = 100 + 0.25 * np.minimum.outer(*[np.arange(24)] * 2) + 0.09 * np.eye(24)
    result = pms.prequential_score(built("standard", 0.0), **LOG)
    assert result.score == pytest.approx(-stats.multivariate_normal.logpdf(Y[:24], cov=cov))


def test_a_state_space_model_with_regressors():
    built, exogenous = (
        BayesianSARIMAX(order=(1, 0, 0), exog_state_names=["a", "b"], verbose=False),
        X[:48].reshape(24, 2),
    )
    model = state_space(built, {"ar_params": [0.5], "sigma_state": 0.7, "beta_exog": [0.3, -0.2]}, exogenous)
    expected = -sm.tsa.SARIMAX(Y[:24], exogenous, order=(1, 0, 0)).filter([0.3, -0.2, 0.5, 0.49]).llf
    assert pms.prequential_score(model, **LOG).score == pytest.approx(expected, abs=1e-4)


def test_an_observed_markov_chain():
    states = (Y[:40].cumsum() % 4 > 2).astype(int)
    with pm.Model() as model:
        P = pm.Dirichlet("P", np.ones((2, 2)))
        DiscreteMarkovChain("y", P=P, init_dist=pm.Categorical.dist([0.5, 0.5]), observed=states)
    counts = np.bincount(2 * states[:-1] + states[1:]).reshape(2, 2)
    expected = np.log(2) - special.betaln(*(counts.T + 1)).sum()
    assert pms.prequential_score(model, **LOG).score == pytest.approx(expected, abs=0.05)
    with pytest.raises(pms.ScoreError, match="time series"):
        pms.prequential_score(model, shuffles=2, **LOG)


def test_a_binary_predictor_with_gaps():
    x, missing = (X[:60] > 0).astype(int), np.arange(60) % 3 == 0
    y, p = 2 * x + Y[:60], np.linspace(0.001, 0.999, 999)[:, None]
    with pm.Model() as model:
        pm.Normal("y", 2 * pm.Bernoulli("x", pm.Beta("p", 1, 1), observed=np.ma.array(x, mask=missing)), observed=y)
    joint = np.array([(1 - p) * stats.norm.pdf(y), p * stats.norm.pdf(y, 2)])
    each = np.where(missing, joint.sum(axis=0), np.where(x, joint[1], joint[0]))
    expected = -special.logsumexp(np.log(each).sum(axis=1), b=0.001)
    assert pms.prequential_score(model, **LOG).score == pytest.approx(expected, abs=0.05)
