"""State-space models, censored rows and functions of the response, as their users write them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from pymc_extras.statespace import BayesianSARIMAX, structural
from scipy import special, stats

import pymc_scores as pms

RUN = {"rule": "log", "start": 0, "cores": 1, "random_seed": 1, "progressbar": False}
NILE = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
RNG = np.random.default_rng(0)
TIMES, LIMITS = 3 * RNG.weibull(1.5, 40), RNG.uniform(2, 6, 40)
CENSORED, SEEN = TIMES > LIMITS, np.minimum(TIMES, LIMITS)


def dated(y):
    return pd.DataFrame({"y": y}, index=pd.date_range("2000", periods=len(y), freq="D"))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("written", ["walk", "pymc-extras"])
def test_the_nile_agrees_with_statsmodels(written):
    y = np.where(np.arange(100) % 17 == 5, np.nan, NILE)
    if written == "walk":
        with pm.Model() as model:
            level = pm.GaussianRandomWalk("level", 0, 38.0, init_dist=pm.Normal.dist(1000, 300), shape=100)
            pm.Normal("y", level, 123.0, observed=y)
    else:
        built = (structural.LevelTrend(order=1, innovations_order=1) + structural.MeasurementError("obs")).build(
            verbose=False
        )
        with pm.Model(coords=built.coords) as model:
            given = {"initial_level_trend": [1000.0], "P0": [[9e4]], "sigma_level_trend": [38.0], "sigma_obs": 123.0}
            for name, value in given.items():
                pm.Deterministic(name, pt.as_tensor(np.array(value)))
            built.build_statespace_graph(dated(y))
    peer = sm.tsa.UnobservedComponents(y, "local level", loglikelihood_burn=0)
    peer.ssm.initialize_known(np.array([1000.0]), np.array([[9e4]]))
    filtered = peer.filter([123.0**2, 38.0**2])
    assert pms.prequential_score(model, **RUN).score == pytest.approx(-filtered.llf_obs.sum())
    v, F = (a.ravel()[np.isfinite(y)] for a in (filtered.forecasts_error, filtered.forecasts_error_cov))
    local, reference = (
        pms.prequential_score(model, **RUN | {"rule": "hyvarinen"}).score,
        pms.score(pm.Normal.dist(0, np.sqrt(F)), v).eval(mode="FAST_COMPILE").sum(),
    )
    assert local == pytest.approx(reference)


def test_a_pure_autoregression_agrees_with_statsmodels():
    y, built = (NILE[:40] - 950) / 150, BayesianSARIMAX(order=(2, 0, 0), verbose=False)
    with pm.Model(coords=built.coords) as model:
        pm.Deterministic("ar_params", pt.stack([pm.Uniform("rho", 0, 0.9), -0.25]))
        pm.Deterministic("sigma_state", pt.ones(()))
        built.build_statespace_graph(dated(y))
    peer, grid = sm.tsa.SARIMAX(y, order=(2, 0, 0)), np.arange(0.005, 0.9, 0.01)
    evidence = special.logsumexp([peer.loglike([rho, -0.25, 1.0]) for rho in grid], b=1 / len(grid))
    assert pms.prequential_score(model, **RUN).score == pytest.approx(-evidence, abs=0.1)


def test_sarimax_agrees_with_statsmodels():
    y, built, grid = (
        (NILE[:60] - 950) / 150,
        BayesianSARIMAX(order=(1, 0, 1), verbose=False),
        np.arange(0.005, 0.9, 0.01),
    )
    with pm.Model(coords=built.coords) as model:
        pm.Uniform("ar_params", 0, 0.9, shape=1)
        pm.Deterministic("ma_params", pt.as_tensor([-0.25])), pm.Deterministic("sigma_state", pt.ones(()))
        built.build_statespace_graph(dated(y))
    peer = sm.tsa.SARIMAX(y, order=(1, 0, 1))
    evidence = special.logsumexp([peer.loglike([rho, -0.25, 1.0]) for rho in grid], b=1 / len(grid))
    assert pms.prequential_score(model, **RUN).score == pytest.approx(-evidence, abs=0.1)


def survival(written):
    with pm.Model() as model:
        scale = pm.LogNormal("scale", 1, 0.5)
        if written == "Censored":
            pm.Censored("y", pm.Weibull.dist(1.5, scale), None, LIMITS, observed=SEEN)
        else:
            pm.Weibull("y", 1.5, scale, observed=SEEN[~CENSORED])
            pm.Potential("tail", -((pm.Data("limits", SEEN[CENSORED]) / scale) ** 1.5))
    return model


@pytest.mark.parametrize("label", ["Censored", "censored", "limits"])
def test_censored_rows(label):
    grid = np.linspace(0, 2.5, 501)
    law = stats.weibull_min(1.5, scale=np.exp(grid)[:, None])
    joint = np.where(CENSORED, law.logsf(SEEN), law.logpdf(SEEN)).sum(axis=1) + stats.norm.logpdf(grid, 1, 0.5)
    result = pms.prequential_score(survival(label), potentials=None if label == "Censored" else {"tail": label}, **RUN)
    assert result.score == pytest.approx(-special.logsumexp(joint, b=0.005), abs=0.05)


def test_censored_rows_need_the_log_rule():
    with pytest.raises(pms.ScoreError, match='censored rows.*rule="log"'):
        pms.prequential_score(survival("censored"), potentials={"tail": "censored"})


def observing(v):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 3), observed=v)
    return model


@pytest.mark.parametrize("power", [-1, -0.5, 0.5, 2])
@pytest.mark.parametrize("alone", [False, True])
def test_a_box_cox_ladder(power, alone):
    y = 1 + TIMES / 4
    v, function = special.boxcox(y, power), lambda y: (y**power - 1) / power
    models = {"scaled": observing(v)} | ({} if alone else {"raw": observing(y)})
    result = pms.score_models(models, response={"scaled": function}, **RUN)["scaled"]
    evidence = stats.multivariate_normal.logpdf(v, cov=np.eye(40) + 9) + (power - 1) * np.log(y).sum()
    assert result.score == pytest.approx(-evidence, abs=0.1)


def test_a_function_scores_as_its_name_does():
    run = RUN | {"rule": "hyvarinen", "start": 3}
    named, function = (pms.prequential_score(observing(np.log(TIMES)), response=f, **run) for f in ("log", np.log))
    assert function.score == pytest.approx(named.score)


@pytest.mark.parametrize(
    ("v", "function", "cause"),
    [
        ((TIMES - 2) ** 2, lambda y: (y - 2) ** 2, "not monotone"),
        (1 / (TIMES - 2), lambda y: 1 / (y - 2), "not monotone"),
        (1 / TIMES, lambda y: 2 / y, "not that function"),
        (TIMES, lambda y: special.boxcox(y, 1), "could not be differentiated"),
    ],
)
def test_functions_that_are_refused(v, function, cause):
    with pytest.raises(pms.ScoreError, match=cause):
        pms.score_models({"raw": observing(TIMES), "scaled": observing(v)}, response={"scaled": function}, **RUN)
