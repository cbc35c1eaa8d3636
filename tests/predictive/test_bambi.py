"""Bambi's models against twins written by hand."""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import QUIET

import pymc_scores as pms

RNG, N = np.random.default_rng(0), 48
X, G, C, TRIALS = 3 + RNG.normal(size=N), np.arange(N) % 3, np.arange(N) // 3 % 3, RNG.integers(3, 9, N)
DATA = pd.DataFrame(
    {
        "x": X,
        "g": np.array(list("uvw"))[G],
        "c": np.array(list("abc"))[C],
        "n": TRIALS,
        "real": RNG.normal(size=(3, 3))[G, C] + RNG.normal(size=N),
        "count": RNG.negative_binomial(4, 4 / (4 + TRIALS)),
        "k": RNG.binomial(TRIALS, 0.4),
        "bit": RNG.binomial(1, 0.5, N),
        "size": RNG.gamma(4, 0.5, N),
        "share": RNG.beta(3, 4, N),
    }
)
UNIT, SCALE = bmb.Prior("Normal", mu=0, sigma=1), bmb.Prior("LogNormal", mu=0, sigma=0.5)
EFFECT = bmb.Prior("Normal", mu=0, sigma=SCALE)


def eta():
    """Bambi puts the intercept's prior at the mean of the predictors."""
    return pm.Normal("centre") + pm.Normal("x") * (X - X.mean())


def scale(name):
    return pm.LogNormal(name, 0, 0.5)


def effects(name, shape):
    return pm.Normal(name, 0, scale(f"{name}_sigma"), shape=shape)


# formula, options, further priors, twin
TWINS = {
    "offset": (
        "count ~ x + offset(np.log(n))",
        {"family": "poisson"},
        {},
        lambda: pm.Poisson("y", TRIALS * pt.exp(eta()), observed=DATA["count"]),
    ),
    "negative binomial": (
        "count ~ x",
        {"family": "negativebinomial"},
        {"alpha": SCALE},
        lambda: pm.NegativeBinomial("y", mu=pt.exp(eta()), alpha=scale("alpha"), observed=DATA["count"]),
    ),
    "trials and groups": (
        "p(k, n) ~ x + (1|g)",
        {"family": "binomial"},
        {"1|g": EFFECT},
        lambda: pm.Binomial("y", TRIALS, logit_p=eta() + effects("1|g", 3)[G], observed=DATA["k"]),
    ),
    "probit": (
        "bit ~ x",
        {"family": "bernoulli", "link": "probit"},
        {},
        lambda: pm.Bernoulli("y", pm.math.invprobit(eta()), observed=DATA["bit"]),
    ),
    "gamma": (
        "size ~ x",
        {"family": "gamma", "link": "log"},
        {"alpha": SCALE},
        lambda: pm.Gamma("y", a := scale("alpha"), a / pt.exp(eta()), observed=DATA["size"]),
    ),
    "beta": (
        "share ~ x",
        {"family": "beta"},
        {"kappa": SCALE},
        lambda: pm.Beta("y", mu=pt.sigmoid(eta()), nu=scale("kappa"), observed=DATA["share"]),
    ),
    "a factor within groups": (
        "real ~ x + (0 + c|g)",
        {},
        {"c|g": EFFECT, "sigma": 1.0},
        lambda: pm.Normal(
            "y",
            eta() + pm.Normal("c|g", 0, pm.LogNormal("c|g_sigma", 0, 0.5, shape=3), shape=(3, 3))[G, C],
            observed=DATA["real"],
        ),
    ),
    "truncated": (
        "truncated(size, 0) ~ x",
        {},
        {"sigma": SCALE},
        lambda: pm.TruncatedNormal("y", eta(), scale("sigma"), lower=0, observed=DATA["size"]),
    ),
}


def pair(name):
    formula, options, priors, by_hand = TWINS[name]
    with pm.Model() as twin:
        by_hand()
    return bmb.Model(formula, DATA, priors={"Intercept": UNIT, "x": UNIT} | priors, **options), twin


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", TWINS)
def test_prequential_score(name):
    ours, theirs = pms.score_models(dict(zip("ab", pair(name))), particles=256, **QUIET).values()
    assert ours.score == pytest.approx(theirs.score, abs=5 * np.hypot(ours.mcse, theirs.mcse))


@pytest.mark.filterwarnings("ignore:.*diverg", "ignore:.*not converged", "ignore:The gap", "ignore:.*Pareto")
@pytest.mark.parametrize("name", TWINS)
def test_joint_score_and_loo_from_bambis_own_draws(name):
    model, twin = pair(name)
    idata = model.fit(300, 300, chains=2, **QUIET)
    draws = idata["posterior"].to_dataset()
    draws["centre"] = draws["Intercept"] + X.mean() * draws["x"]
    draws = draws.transpose("chain", "draw", *(d for d in draws.dims if d.endswith("factor_dim")), ...)
    plain = {rv.name: draws[rv.name].values for rv in twin.free_RVs}
    entries = {"bambi": (model, idata), "twin": (twin, az.from_dict({"posterior": plain}))}
    table = pms.compare(entries, kind="joint", loo=True, progressbar=False)
    np.testing.assert_allclose(table[["score", "elpd_loo"]].iloc[0], table[["score", "elpd_loo"]].iloc[1], rtol=1e-3)
