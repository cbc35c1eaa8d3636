"""Every sub-model of one model, against brute force."""

import itertools
import warnings

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import integrate, special, stats

import pymc_scores as pms
from pymc_scores.subsets.quadratic import Quadratic
from pymc_scores.subsets.smooth import Smooth

QUIET = {"progressbar": False, "random_seed": 1}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4)) + RNG.normal(size=(60, 1))
Y, COUNTS = X[:, 0] / 2 + RNG.normal(size=60), RNG.poisson(np.exp(0.5 + X[:, 0] / 4))
MASKS = np.array(list(itertools.product([False, True], repeat=4)))
BETA_BINOMIAL = special.beta(MASKS.sum(axis=1) + 1, (~MASKS).sum(axis=1) + 1)


def over_g(factor, n=60):
    return integrate.quad(
        lambda t: factor(np.exp(t)) * stats.invgamma.pdf(np.exp(t), 0.5, scale=n / 2) * np.exp(t), -5, 40
    )[0]


def from_deviance(z, k, n=60):
    return over_g(lambda g: (1 + g) ** (-k / 2) * np.exp(z / 2 * g / (1 + g)), n)


def flat(shape):
    return pm.Flat("b", shape=shape)


def regression(X, y, family="normal", prior=flat):
    with pm.Model() as model:
        eta = pm.Flat("a") + X @ prior(X.shape[1])
        if family == "normal":
            pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=y)
        elif family == "poisson":
            pm.Poisson("y", pt.exp(eta), observed=y)
        else:
            pm.Bernoulli("y", logit_p=eta, observed=y)
    return model


def design(mask):
    return np.column_stack([np.ones(60), X[:, mask]])


def test_a_linear_model_and_its_coefficients():
    fits, factors, means = [sm.OLS(Y, design(mask)).fit() for mask in MASKS], [], np.zeros((16, 4))
    for fit, mask, mean in zip(fits, MASKS, means):

        def factor(g, fit=fit):
            return (1 + g) ** (-fit.df_model / 2) * ((1 + g) / (1 + g * fit.ssr / fits[0].ssr)) ** (59 / 2)

        factors.append(over_g(factor))
        mean[mask] = fit.params[1:] * over_g(lambda g: factor(g) * g / (1 + g)) / factors[-1]
    found, weights = pms.search(regression(X, Y), "b", **QUIET), factors * BETA_BINOMIAL / (factors @ BETA_BINOMIAL)
    np.testing.assert_allclose(found.inclusion["probability"], weights @ MASKS, atol=1e-4)
    np.testing.assert_allclose(
        found.coefficients["mean"], [Y.mean() - X.mean(axis=0) @ (weights @ means), *weights @ means], atol=1e-3
    )
    alone = pms.search(regression(X[:, :1], Y), "b", **QUIET).coefficients["sd"]
    np.testing.assert_allclose(alone, fits[8].bse, rtol=0.1)


@pytest.mark.parametrize("prior", ["uniform", 0.2])
def test_a_poisson_regression(prior):
    fits = [sm.GLM(COUNTS, design(mask), sm.families.Poisson()).fit() for mask in MASKS]
    factors = np.array(
        [from_deviance(2 * (fit.llf - fits[0].llf), mask.sum(), COUNTS.sum()) for fit, mask in zip(fits, MASKS)]
    )
    found = pms.search(regression(X, COUNTS, "poisson"), "b", prior=prior, **QUIET)
    weights = factors * (1 if prior == "uniform" else 0.25 ** MASKS.sum(axis=1))
    np.testing.assert_allclose(found.inclusion["probability"], weights @ MASKS / weights.sum(), atol=1e-3)
    np.testing.assert_allclose(np.sort(found.table["log_bf"]), np.sort(np.log(factors)), atol=1e-3)
    alone = pms.search(regression(X[:, :1], COUNTS, "poisson"), "b", prior=0.9999, **QUIET).coefficients
    np.testing.assert_allclose(alone[["mean", "sd"]].T, [fits[8].params, fits[8].bse], rtol=0.15)


@pytest.mark.parametrize("family, y", [("normal", Y), ("poisson", COUNTS)])
def test_units_priors_and_aliased_columns_change_nothing(family, y):
    plain = pms.search(regression(X, y, family), "b", **QUIET)
    raw = np.add(X, [0, 2000, -50, 1e5]) * [1e-4, 1, 1e3, 10]
    bounded = regression(raw, y, family, lambda shape: pm.Uniform("b", -1e5, 1e5, shape=shape))
    pd.testing.assert_frame_equal(pms.search(bounded, "b", **QUIET).inclusion, plain.inclusion, atol=2e-3)
    aliased = pms.search(
        regression(np.column_stack([X[:, :2], X[:, 0] - X[:, 1], np.full(60, 3.0)]), y, family), "b", **QUIET
    )
    factors = aliased.table["log_bf"]
    np.testing.assert_allclose(factors[["b[0] + b[2]", "b[1] + b[2]"]], plain.table["log_bf"]["b[0] + b[1]"], atol=1e-3)
    # The constant column adds nothing to the intercept, and no third column adds anything to the other two.
    assert (
        len(factors) == 7 and aliased.inclusion["probability"]["b[3]"] == 0 and "already spans 'b[3]'" in str(aliased)
    )


@pytest.mark.parametrize("family, y, kind", [("normal", Y, Quadratic), ("poisson", COUNTS, Smooth)])
def test_chains_agree_with_the_list(family, y, kind, monkeypatch):
    model = regression(X, y, family)
    listed = pms.search(model, "b", **QUIET)
    monkeypatch.setattr(kind, "most_listed", 0)
    sampled = pms.search(model, "b", **QUIET)
    misses = (sampled.inclusion["probability"] - listed.inclusion["probability"]).abs()
    assert (misses < 4 * sampled.inclusion["mcse"] + 1e-3).all() and "Chains visited" in str(sampled)
    assert sampled.table["probability"].iloc[0] == pytest.approx(listed.table["probability"].iloc[0], abs=0.03)


def test_a_formula_with_a_factor_an_interaction_and_group_effects():
    frame = pd.DataFrame({"x": X[:, 0], "f": np.array([*"abc"])[np.arange(60) % 3], "g": np.arange(60) // 6})
    frame["y"] = Y + 2 * X[:10, 1][frame.g]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        found = pms.search(bmb.Model("y ~ x * f + (1 | g)", frame), prior="uniform", **QUIET)
    fits = [sm.MixedLM.from_formula(f, frame, groups="g").fit(reml=False).llf for f in ("y ~ 1", "y ~ x * f")]
    assert found.inclusion["prior"].round(6).to_dict() == {"x": 0.6, "f": 0.6, "x:f": 0.2}
    assert found.table["log_bf"]["x + f + x:f"] == pytest.approx(
        np.log(from_deviance(2 * np.diff(fits)[0], 5)), abs=0.02
    )


def test_a_score_potential_takes_wald_s_statistic():
    with pm.Model() as model:
        mean = pm.Flat("mean", shape=2)
        pms.ScorePotential("y", lambda v: -((v - mean) ** 2).sum(axis=-1) / 2, observed=np.add(X[:, :2], [0.4, 0]))
    means, variance = np.add(X[:, :2].mean(axis=0), [0.4, 0]), np.cov(X[:, :2].T) / 59
    z = means @ np.linalg.solve(variance, means) - means[1] ** 2 / variance[1, 1]
    assert pms.search(model, "mean", **QUIET).table["log_bf"]["mean[0]"] == pytest.approx(
        np.log(from_deviance(z, 1)), abs=0.05
    )


def test_the_short_list_storage_and_the_plot():
    model = regression(X, Y, prior=lambda shape: pm.Normal("b", np.arange(4), 2))
    found, point = pms.search(model, {"first": "b[0]", "<rest>": ["b[1]", "b[2]"]}, **QUIET), model.initial_point()
    small = found.models(4)["first"]
    expected = stats.norm.logpdf(Y, X @ [0.5, 0, 0, 1]).sum() + stats.norm.logpdf([0.5, 1], [0, 3], 2).sum()
    values = {"a": 0.0, "b_kept": np.array([0.5, 1]), "sigma_log__": 0.0}
    total = small.logp([small["y"], small["b_kept"]])
    assert total.eval({v: values[v.name] for v in small.value_vars}, mode="FAST_COMPILE") == pytest.approx(expected)
    assert model.initial_point().keys() == point.keys() and "&lt;rest&gt;" in found._repr_html_()
    loaded = pms.Search.from_datatree(found.to_datatree())
    assert (
        str(loaded) == str(found)
        and loaded.table.equals(found.table)
        and loaded.coefficients.equals(found.coefficients)
    )
    with pytest.raises(pms.ScoreError, match="search again"):
        loaded.models(1)
    for backend in ("matplotlib", "plotly"):
        data = pms.plot_inclusion(loaded, backend=backend).data
        assert data["probability"].values.tolist() == found.inclusion["probability"].tolist()


def test_sub_models_without_a_maximum_are_counted():
    separated = pms.search(regression(X[:, :3], X[:, 0] > 0, "logistic"), "b", **QUIET)
    assert separated.selected == ("b[0]",) and "4 of the 8 sub-models fitted have no finite estimate" in str(separated)
    with pytest.warns(pms.ScoreWarning, match="4 of the 15 sub-models fitted have no maximum"):
        assert (pms.search(regression(X[:4], Y[:4]), "b", **QUIET).table.query("size > 2")["probability"] == 0).all()


@pytest.mark.parametrize(
    "terms, options, message",
    [
        ("beta", {}, "'a', 'b', 'sigma'"),
        (None, {}, "terms="),
        ("sigma", {}, "For a variance.*pms.select"),
        ("b", {"keep": "b[7]"}, r"the terms are 'b\[0\]'"),
        ("b", {"prior": 1.5}, "prior= must be"),
    ],
)
def test_refusal(terms, options, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.search(regression(X, Y), terms, **QUIET | options)


def test_too_many_terms():
    with pytest.raises(pms.ScoreError, match="limit is 500"):
        pms.search(regression(np.zeros((60, 501)), Y), "b", **QUIET)
