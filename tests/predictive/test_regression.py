"""Sampled scores of regressions against their closed forms, with data and priors as users write them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import reference as ref
from reference import QUIET
from scipy import stats

import pymc_scores as pms

X, Y = ref.regression_data()


def expected(start=14, X=X, y=Y):
    return ref.prequential(ref.hyvarinen(step=1e-3 * y.std()), ref.linear(X), y, start)


@pytest.mark.parametrize("prior_sd", [None, 1e4, 1e8])
def test_vague_priors_agree_with_flat_ones_at_default_settings(prior_sd):
    result = pms.prequential_score(ref.regression(X, Y, prior_sd=prior_sd), **QUIET)
    assert result.start == 14 and result.warnings == ()
    ref.assert_matches(result, expected())


def test_a_constant_in_the_prior_changes_nothing():
    def score(constant):
        with ref.regression(X, Y, sigma=1):
            pm.Potential("constant", pm.math.constant(constant))
            return pms.prequential_score(**QUIET).score

    assert score(1234.5) == pytest.approx(score(0.0), rel=1e-7)


def test_data_containers_coords_transforms_and_potentials():
    days = pd.date_range("2020-01-01", periods=len(Y))
    with pm.Model(coords={"day": days, "term": list("abc")}) as model:
        sigma = pm.HalfFlat("f", initval=2.0)  # also the name of a NumPy type
        pm.Potential("jeffreys", -pm.math.log(sigma))
        mean = pm.Deterministic("mean", pm.Data("X", X, dims=["day", "term"]) @ pm.Flat("b", dims="term"))
        pm.Normal("y", mean, sigma, observed=pm.Data("data", Y.astype("float32"), dims="day"), dims="day")
    names = list(model.named_vars)
    result = pms.prequential_score(model, **QUIET)
    ref.assert_matches(result, expected())
    assert (result.pointwise["day"] == days).all() and list(model.named_vars) == names


def test_raw_predictors_and_large_units():
    rng = np.random.default_rng(1)
    year = rng.uniform(1950, 2020, 60)
    y = 4e6 + 1e4 * (year - 1950) + 1e5 * rng.normal(size=60)
    result = pms.prequential_score(ref.regression(np.vander(year, 3), y), **QUIET)
    ref.assert_matches(result, expected(X=np.vander(year / 30 - 66, 3), y=y))


def test_an_outlier_is_tempered_in():
    y = ref.with_value(Y, 40, 60.0)
    result = pms.prequential_score(ref.regression(X, y), **QUIET)
    ref.assert_matches(result, expected(y=y))
    assert result.diagnostics["moves"].sel(step=40) > 2


@pytest.mark.parametrize(("mean", "variance"), [(1, 1), (0, 5), (4, 3), (0, 1)])
def test_four_normal_cases_of_shao_and_others(mean, variance):
    y = np.random.default_rng(2).normal(mean, np.sqrt(variance), 200)
    with pm.Model() as location:
        pm.Normal("y", pm.Normal("mu", 0, np.sqrt(10)), 1, observed=y)
    with pm.Model() as scale:
        pm.Normal("y", 0, pm.math.sqrt(pm.InverseGamma("v", 0.05, 0.05)), observed=y)
    results = pms.score_models({"location": location, "scale": scale}, start=10, **ref.PLAIN_SUM, **QUIET)
    marginals = {
        "location": lambda v: (v.sum() ** 2 / (len(v) + 0.1) - v @ v) / 2,
        "scale": lambda v: -(0.05 + len(v) / 2) * np.log(0.05 + v @ v / 2),
    }
    for name, marginal in marginals.items():
        ref.assert_matches(results[name], ref.prequential(ref.hyvarinen(), marginal, y, 10), tolerance=0.1)


def test_joint_score_leaves_the_draws_alone():
    idata = ref.regression_draws(X, Y)
    before = idata.copy(deep=True)
    result = pms.joint_score(idata, model=ref.regression(X, Y), progressbar=False)
    ref.assert_matches(result, ref.joint(ref.hyvarinen(), ref.linear(X), Y))
    assert idata.identical(before) and result.warnings == ()


@pytest.mark.exhaustive
def test_mcse_matches_the_error_of_repeated_joint_scores():
    model, exact = ref.regression(X, Y), pms.exact.linear_score(X, Y, kind="joint").score
    results = [pms.joint_score(ref.regression_draws(X, Y, s, 1000), model=model, progressbar=False) for s in range(12)]
    assert stats.kstest([(r.score - exact) / r.mcse for r in results], stats.t(15).cdf).pvalue > 0.02


def test_another_local_rule_is_applied_to_the_predictive():
    result = pms.prequential_score(ref.regression(X[:, :1], Y, sigma=1), rule="logcosh", start=5, **QUIET)
    t = np.arange(5, len(Y))
    du = -t / (t + 1)
    u = du * (Y[t] - Y.cumsum()[t - 1] / t)
    terms = u * np.tanh(u) - np.log(np.cosh(u)) + du / np.cosh(u) ** 2
    np.testing.assert_allclose(result.pointwise["y"][5:], terms, atol=0.01)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_responses_are_skipped():
    kept = ~np.isin(np.arange(len(Y)), [0, 30, 59])
    model = ref.regression(X, np.ma.masked_array(Y, ~kept))
    terms = np.full((2, len(Y)), np.nan)
    terms[:, kept] = expected(X=X[kept], y=Y[kept]), ref.joint(ref.hyvarinen(), ref.linear(X[kept]), Y[kept])
    ref.assert_matches(pms.prequential_score(model, **QUIET), terms[0])
    ref.assert_matches(
        pms.joint_score(ref.regression_draws(X[kept], Y[kept]), model=model, progressbar=False), terms[1]
    )


@pytest.mark.exhaustive
def test_responses_on_three_scales_share_one():
    y, ones = np.random.default_rng(0).gamma(9, size=40), np.ones((40, 1))
    with pm.Model() as lognormal:
        pm.LogNormal("y", pm.Flat("mu"), pm.math.exp(pm.Flat("log_sigma")), observed=y)
    models = {"lognormal": lognormal} | {f.__name__: ref.regression(ones, f(y)) for f in (np.log, np.sqrt, np.array)}
    results = pms.score_models(models, response={"sqrt": "sqrt"}, start=12, **ref.PLAIN_SUM, **QUIET)
    normal = ref.linear(ones)
    marginals = {"array": normal, "sqrt": lambda v: normal(np.sqrt(v)) - np.log(v).sum() / 2}
    marginals["log"] = marginals["lognormal"] = lambda v: normal(np.log(v)) - np.log(v).sum()
    for name, marginal in marginals.items():
        ref.assert_matches(results[name], ref.prequential(ref.hyvarinen("log"), marginal, y, 12))

    pair = {name: models[name] for name in ("lognormal", "log")}
    logged = pms.score_models(pair, rule="log", response={"log": "log"}, **QUIET)
    assert logged["log"].score == pytest.approx(logged["lognormal"].score, abs=0.05)
    with pytest.raises(pms.ScoreError, match="response="):
        pms.score_models(pair, rule="log", **QUIET)
