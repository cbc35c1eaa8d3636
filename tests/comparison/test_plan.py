"""Every function that compares models makes the same plan, and so gives the same answer."""

import inspect
import warnings

import numpy as np
import pymc as pm
import pytest
import reference as ref
from reference import QUIET

import pymc_scores as pms

X, Y = ref.regression_data(40, 2, seed=3)
DESIGNS = {"level": X[:, :1], "line": X}


def regressions():
    return {name: ref.regression(design, 50 * Y) for name, design in DESIGNS.items()}


def counts():
    models, events = {}, np.random.default_rng(0).poisson(np.exp(1 + 0.4 * X[:, 1]))
    for name, design in DESIGNS.items():
        with pm.Model() as models[name]:
            pm.Poisson("y", pm.math.exp(design @ pm.Flat("beta", shape=design.shape[1])), observed=events)
    return models


@pytest.mark.filterwarnings("ignore:A few steps decide")
@pytest.mark.parametrize("build", [regressions, counts])
def test_one_seed_gives_one_score_factor_and_one_bayes_factor(build):
    models, options = build(), QUIET | {"shuffles": 8, "particles": 128}
    selection = pms.select(models, **options)
    row, error = selection.table.loc["level"], selection.table["mcse_diff"].max()
    factor = pms.score_factor(*models.values(), **options)
    assert factor.rule == selection.rule and factor.value == pytest.approx(row["score_diff"], abs=error / 2)
    assert np.array_equal(pms.score_models(models, **options)["line"].order, selection.results["line"].order)
    alone = pms.bayes_factor(*models.values(), particles=128, **QUIET)
    assert (alone.method, alone.log_value) == ("fractional", pytest.approx(row["log_bf"], abs=0.02))


@pytest.mark.parametrize("kind", ["fractional", "intrinsic"])
def test_closed_forms_agree_with_each_other_and_with_sampling(kind):
    closed = pms.exact.select(DESIGNS, Y, evidence=kind, random_seed=1).table["log_bf"]
    alone = pms.exact.bayes_factor(*DESIGNS.values(), Y, method=kind, random_seed=1)
    assert closed["level"] - closed["line"] == pytest.approx(alone.log_value)
    sampled = pms.select(regressions(), evidence=kind, particles=128, **QUIET).table
    miss = sampled["log_bf"]["level"] - sampled["log_bf"]["line"] - alone.log_value
    assert abs(miss) < 3 * sampled["mcse_log_bf"].max() + 0.03


def test_a_comparison_can_give_the_plain_sum():
    factor = pms.score_factor(*regressions().values(), weights=None, shuffles=0, start=12, **QUIET)
    level, line = (ref.prequential(ref.hyvarinen(), ref.linear(x), Y, 12)[12:].sum() for x in DESIGNS.values())
    assert factor.value == pytest.approx((level - line) / 50**2, abs=4 * factor.mcse)


@pytest.mark.exhaustive
def test_the_plan_names_each_role_and_the_number_of_observations_can_be_set():
    group = np.arange(40) % 10
    with pm.Model() as groups:
        sigma = pm.HalfFlat("sigma")
        pm.Potential("jeffreys", -pm.math.log(sigma))
        effects = pm.Normal("effect", pm.Flat("mu"), pm.HalfNormal("tau"), shape=10)
        pm.Normal("y", effects[group], sigma, observed=Y + np.sin(group))
    models = {"groups": groups, "pooled": ref.regression(X[:, :1], Y + np.sin(group))}
    with warnings.catch_warnings(action="ignore", category=pms.ScoreWarning):
        usual, by_group = (pms.select(models, n_obs=n, shuffles=2, chains=8, particles=64, **QUIET) for n in (None, 10))
    roles = usual.plan.variables[usual.plan.models.index("groups")]
    assert list(roles.values()) == [["sigma", "mu"], ["tau"], ["effect"], ["jeffreys"]]
    assert (usual.plan.observations, by_group.plan.observations) == ([40, 40], [10, 10])
    assert by_group.plan.fractions == [0.3, 0.3] and "10, as n_obs= gave" in str(by_group.plan)
    at_four_times, given = (own["groups"] - own["pooled"] for own in (usual.sensitivity.loc[4], by_group.table.log_bf))
    assert given == pytest.approx(at_four_times, abs=0.15)
    roles["latents"].clear()
    assert "effect" in str(usual.plan)


def test_a_search_takes_the_number_of_observations():
    """With known noise the factor is E[(1 + g)^(−1/2) exp(½zg/(1 + g))], for g ~ InverseGamma(½, n/2)."""
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * X[:, 1], 1, observed=Y / 2)
    gain = np.var(Y / 2) * 40 - np.linalg.lstsq(X, Y / 2)[1][0]
    g = 10 / np.random.default_rng(0).chisquare(1, 10**6)
    factor = np.mean(np.exp(gain * g / (1 + g) / 2) / np.sqrt(1 + g))
    found = pms.search(model, "b", n_obs=10, progressbar=False).table["log_bf"]
    assert np.ptp(found) == pytest.approx(abs(np.log(factor)), abs=0.01)


def test_the_front_door_shows_its_options_and_shares_their_defaults():
    front, scores = (inspect.signature(function).parameters for function in (pms.select, pms.score_models))
    assert all(own.kind is not own.VAR_KEYWORD for own in front.values())
    assert set(front) ^ set(scores) == {"evidence", "n_obs", "block_size", "kind", "loo"}
    assert all(front[name].default == scores[name].default for name in set(front) & set(scores))
