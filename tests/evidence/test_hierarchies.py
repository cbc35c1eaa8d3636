"""A hierarchy meets its fixed effects on fair terms, however either is written."""

import warnings

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import reference as ref
from reference import QUIET
from scipy import special, stats

import pymc_scores as pms
from pymc_scores.evidence.hierarchies import rivalries
from pymc_scores.predictive.options import Reading
from pymc_scores.predictive.read.settle import read_models

RNG = np.random.default_rng(0)
GROUP = np.arange(48) % 12
Y = RNG.normal(size=12)[GROUP] + RNG.normal(size=48)
X = RNG.normal(size=(48, 10))
DUMMIES = np.eye(12)[GROUP]


def normal(mean, y=Y):
    with pm.Model() as model:
        pm.Normal("y", mean(), 1, observed=y)
    return model


def student(mean):
    with pm.Model() as model:
        pm.StudentT("y", nu=4, mu=mean(), sigma=1, observed=Y)
    return model


def centred():
    return pm.Normal("effect", pm.Flat("mu"), pm.HalfNormal("tau"), shape=12)[GROUP]


def non_centred():
    return pm.Flat("mu") + DUMMIES @ (pm.HalfNormal("tau") * pm.Normal("z", shape=12))


def dummies():
    return pm.Flat("effect", shape=12)[GROUP]


def rotated():
    return np.linalg.qr(DUMMIES @ np.random.default_rng(1).normal(size=(12, 12)))[0] @ pm.Normal("b", 0, 100, shape=12)


def covariates():
    return X @ pm.Flat("b", shape=10)


def covariates_of_groups():
    return centred() + DUMMIES @ X[:12] @ pm.Flat("b", shape=10)


def meets_fixed_effects(hierarchy, rival):
    return [own.fixed for own in rivalries(read_models({"a": hierarchy, "b": rival}, Reading()))] == ["b"]


@pytest.mark.parametrize("hierarchy", [centred, non_centred])
@pytest.mark.parametrize(
    "rival, expected", [(dummies, True), (rotated, True), (covariates, False), (covariates_of_groups, False)]
)
def test_fixed_effects_are_told_from_other_parameters(hierarchy, rival, expected):
    assert meets_fixed_effects(normal(hierarchy), normal(rival)) == expected


@pytest.mark.parametrize("count, expected", [(5, False), (6, True)])
def test_a_rival_of_nothing_but_fixed_effects_counts_from_half_of_the_latents_on(count, expected):
    rival = normal(lambda: pm.Flat("effect", shape=count)[GROUP % count])
    assert meets_fixed_effects(normal(centred), rival) == expected


def test_in_raw_units_in_bambi_and_across_families():
    assert meets_fixed_effects(normal(centred, 1e6 + 1e4 * Y), normal(dummies, 1e6 + 1e4 * Y))
    assert meets_fixed_effects(student(centred), normal(dummies))
    frame = pd.DataFrame({"y": Y, "g": GROUP.astype(str), "other": (np.arange(48) // 4).astype(str)})
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        mixed, same, other = (bmb.Model(f"y ~ {terms}", frame) for terms in ("(1 | g)", "g", "other"))
        assert meets_fixed_effects(mixed, same) and not meets_fixed_effects(mixed, other)


def test_they_are_compared_on_training_samples_even_when_groups_are_the_steps():
    def log_ratio(rows):
        y, Z = Y[rows], DUMMIES[rows]
        fixed = -((y - Z @ np.linalg.lstsq(Z, y)[0]) ** 2).sum() / 2 - np.log(Z.sum(axis=0)).sum() / 2
        taus = np.arange(0.02, 5, 0.04)
        levels = [stats.multivariate_normal.logpdf(y, cov=1e5 + np.eye(len(y)) + tau**2 * Z @ Z.T) for tau in taus]
        return special.logsumexp(levels + stats.halfnorm.logpdf(taus)) + len(y) / 2 * np.log(2 * np.pi) - fixed

    models = {"hierarchy": normal(centred), "fixed": normal(dummies)}
    factor = pms.bayes_factor(*models.values(), **QUIET)
    expected = log_ratio(np.arange(48)) - np.mean([log_ratio(rows) for rows in factor.training])
    assert (factor.method, factor.log_value) == ("intrinsic", pytest.approx(expected, abs=0.15)) and expected > 0
    with pytest.warns(pms.ScoreWarning, match="n_obs= has no effect"):
        selection = pms.select(models, groups=GROUP, n_obs=20, **QUIET)
    assert selection.best == "hierarchy" and "has fixed effects where 'hierarchy' has latents" in str(selection.plan)
    assert -selection.table.loc["fixed", "log_bf"] == pytest.approx(factor.log_value, abs=0.01)


SUCCESSES = np.random.default_rng(2).binomial(30, special.expit(0.5 * RNG.normal(size=12))).clip(1, 29)


def binomial(logit):
    with pm.Model() as model:
        pm.Binomial("y", 30, logit_p=logit(), observed=SUCCESSES)
    return model


def log_marginal(tau):
    z = np.linspace(-8, 8, 801)
    rows = stats.binom.logpmf(SUCCESSES[:, None], 30, special.expit(tau * z)) + stats.norm.logpdf(z)
    return special.logsumexp(rows, axis=1, b=0.02).sum()


def test_an_effect_for_each_row_is_integrated_out_under_its_prior_and_a_flat_one_is_refused():
    pooled = binomial(lambda: pm.Normal("a", 0, pm.HalfNormal("tau"), shape=12))
    flat = binomial(lambda: pm.Flat("a", shape=12))
    with pytest.raises(pms.ScoreError, match='a proper prior.*method="fractional"'):
        pms.bayes_factor(pooled, flat, **QUIET)
    with pytest.warns(pms.ScoreWarning, match="favours it by about half a unit"):
        assert pms.bayes_factor(pooled, flat, method="fractional", particles=64, **QUIET).fraction == 12 / 360

    factor = pms.bayes_factor(pooled, binomial(lambda: pm.Normal("a", 0, 1.5, shape=12)), **QUIET)
    taus, b = np.arange(0.01, 5, 0.02), 1 / 360
    levels = np.array([log_marginal(tau) for tau in taus])
    whole, part = (special.logsumexp(power * levels + stats.halfnorm.logpdf(taus)) for power in (1, b))
    assert factor.log_value == pytest.approx(whole - part - (1 - b) * log_marginal(1.5), abs=0.1)
    assert any("'a' have a fixed prior, whose width bears" in note for note in factor.notes)


def test_latents_that_cannot_be_integrated_out_are_tempered_as_they_are_if_asked():
    group, y = np.arange(24) % 3, np.random.default_rng(0).poisson(5, 24)
    with pm.Model() as varying:
        pm.Poisson("y", 5 * pm.math.exp(pm.Normal("e", 0, pm.HalfNormal("tau"), shape=3))[group], observed=y)
    with pm.Model() as fixed:
        pm.Poisson("y", np.full(24, 5.0), observed=y)
    options = QUIET | {"particles": 64}
    selection = pms.select({"a": varying, "b": fixed}, evidence="fractional", shuffles=8, **options)
    factor = pms.bayes_factor(varying, fixed, method="fractional", **options)
    assert "given the latents is tempered" in selection.notes[0] == factor.notes[0]
    assert selection.table["log_bf"]["a"] - selection.table["log_bf"]["b"] == pytest.approx(factor.log_value, abs=0.1)


def test_no_fraction_is_a_refusal_whose_remedy_works():
    with pm.Model() as two:
        pm.Normal("y", pm.Flat("a"), 1, observed=Y)
        pm.Normal("x", pm.Flat("b"), 1, observed=X[:, 0])
    with pytest.raises(pms.ScoreError, match='whole likelihood.*method="auto"'):
        pms.bayes_factor(two, ref.regression(np.ones((48, 1)), Y, 2), method="fractional", var_names="y", **QUIET)
    factor = pms.bayes_factor(two, ref.regression(np.ones((48, 1)), Y, 2), var_names="y", particles=64, **QUIET)
    assert factor.method == "intrinsic"
