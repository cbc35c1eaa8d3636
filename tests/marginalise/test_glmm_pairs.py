"""A random intercept and slope in a model of counts, integrated out together, against sums over a fine grid."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from scipy import special, stats

import pymc_scores as pms
from pymc_scores.comparison.options import read_options
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.integrate.marginalised import for_tempering
from pymc_scores.predictive.read.settle import read_models, settle

RNG = np.random.default_rng(0)
GROUPS = 13
N = 48
GROUP = RNG.permutation(N) % (GROUPS - 1)  # The last group has no rows.
X = RNG.normal(size=N)
COUNTS = RNG.poisson(np.exp(RNG.normal(1, 0.7, GROUPS)[GROUP] + RNG.normal(0, 0.4, GROUPS)[GROUP] * X))
TRIALS = COUNTS + RNG.integers(1, 9, N)
AXIS, SPACING = np.linspace(-6, 6, 121, retstep=True)
GRID = np.stack(np.meshgrid(AXIS, AXIS), axis=-1).reshape(-1, 2)

# Each family has its PyMC likelihood of the predictor and a positive parameter, and SciPy's log density.
FAMILIES = {
    "Poisson": (
        lambda eta, alpha: pm.Poisson("y", pt.exp(eta), observed=COUNTS),
        lambda eta, alpha: stats.poisson.logpmf(COUNTS, np.exp(eta)),
    ),
    "Bernoulli": (
        lambda eta, alpha: pm.Bernoulli("y", logit_p=eta, observed=COUNTS > 2),
        lambda eta, alpha: special.log_expit(np.where(COUNTS > 2, eta, -eta)),
    ),
    "binomial": (
        lambda eta, alpha: pm.Binomial("y", TRIALS, logit_p=eta, observed=COUNTS),
        lambda eta, alpha: stats.binom.logpmf(COUNTS, TRIALS, special.expit(eta)),
    ),
    "negative binomial": (
        lambda eta, alpha: pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=alpha, observed=COUNTS),
        lambda eta, alpha: stats.nbinom.logpmf(COUNTS, alpha, alpha / (alpha + np.exp(eta))),
    ),
}
INDEPENDENT = np.diag([1.0, 0.5])
CORRELATED = np.array([[1.0, 0.0], [0.3, 0.4]])


def two_variables(a, scale):
    intercepts = pm.Normal("u", a, scale, shape=GROUPS)
    slopes = pm.Deterministic("v", scale / 2 * pm.Normal("z", shape=GROUPS))
    return intercepts[GROUP] + slopes[GROUP] * X


def one_long_vector(a, scale):
    effects = scale * pm.Normal("z", shape=2 * GROUPS)
    return a + effects[GROUP] + effects[GROUPS + GROUP] * X / 2


def not_centred(a, scale):
    effects = pm.Normal("z", shape=(GROUPS, 2)) @ (scale * CORRELATED).T
    return a + effects[GROUP, 0] + effects[GROUP, 1] * X


def multivariate(a, scale):
    effects = pm.MvNormal("u", pt.stack([a, 0]), chol=scale * CORRELATED, shape=(GROUPS, 2))
    return effects[GROUP, 0] + effects[GROUP, 1] * X


ROOTS = {two_variables: INDEPENDENT, one_long_vector: INDEPENDENT, not_centred: CORRELATED, multivariate: CORRELATED}


def marginalised(model):
    read = read_options({"rule": "log", "weights": None, "shuffles": 0}, purpose="formula")
    candidates, _ = settle(read_models({None: model}, read.reading), read.reading, read.request, read.compute)
    return for_tempering(candidates[None], is_split=False)


def by_grid(family, root, a, log_scale):
    intercepts, slopes = np.exp(log_scale) * root @ GRID.T
    terms = FAMILIES[family][1](a + intercepts[:, None] + slopes[:, None] * X, np.exp(a))
    levels = [terms[:, group == GROUP].sum(axis=1) + stats.norm.logpdf(GRID).sum(axis=1) for group in range(GROUPS)]
    return special.logsumexp(levels, axis=1, b=SPACING**2).sum()


@pytest.mark.parametrize(
    "family, form",
    [*((family, two_variables) for family in FAMILIES), *(("Poisson", form) for form in list(ROOTS)[1:])],
)
def test_the_likelihood_and_its_gradient(family, form):
    with pm.Model() as model:
        a = pm.Flat("a")
        FAMILIES[family][0](form(a, pt.exp(pm.Flat("log_scale"))), pt.exp(a))
    found = marginalised(model)
    assert found.graph.vector.labels == ["a", "log_scale"]
    likelihood = Likelihood(found.graph, [], None, "always")
    schedule = Schedule([np.zeros(N, int)], 1)
    thetas = np.array([[0.9, -3.0], [0.3, 0.0]])
    totals, gradients = likelihood.density(schedule, 1, gradient=True)(thetas)
    np.testing.assert_array_equal(likelihood.density(schedule, 1)(thetas)[0], totals)

    def expected(theta):
        return by_grid(family, ROOTS[form], *theta)

    for theta, total, gradient in zip(thetas, totals, gradients):
        assert total == pytest.approx(expected(theta), abs=1e-3)
        differences = [expected(theta + h) - expected(theta - h) for h in 1e-4 * np.eye(2)]
        np.testing.assert_allclose(gradient, np.divide(differences, 2e-4), atol=5e-3)
    assert found.marginal_warnings(thetas) == []


def test_effects_too_wide_for_the_rule_get_a_warning():
    with pm.Model() as model:
        FAMILIES["Bernoulli"][0](two_variables(pm.Flat("a"), pt.exp(pm.Flat("log_scale"))), None)
    (warning,) = marginalised(model).marginal_warnings(np.array([[0.0, 4.0]]))
    assert "is off by about" in warning


NEAR_MISSES = {
    "a product of the effects": lambda u, v: pm.Poisson("y", pt.exp(u[GROUP] * v[GROUP]), observed=COUNTS),
    "crossed effects": lambda u, v: pm.Poisson("y", pt.exp(u[GROUP] + v[GROUP[::-1]]), observed=COUNTS),
    "a probit link": lambda u, v: pm.Binomial("y", TRIALS, pm.math.invprobit(u[GROUP] + v[GROUP] * X), observed=COUNTS),
    "an effect on the dispersion": lambda u, v: pm.NegativeBinomial(
        "y", mu=pt.exp(u[GROUP]), alpha=pt.exp(v[GROUP]), observed=COUNTS
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_structures_keep_some_effects(name):
    with pm.Model() as model:
        NEAR_MISSES[name](*(pm.Normal(v, 0, pm.HalfNormal(f"sd_{v}"), shape=GROUPS) for v in "uv"))
    assert marginalised(model).latents_left


def test_the_fractional_factor_for_a_random_slope():
    def model(predictor):
        with pm.Model() as built:
            FAMILIES["Poisson"][0](predictor(1.0, pm.LogNormal("scale", -0.5, 0.5)), None)
        return built

    log_scales = np.linspace(-3, 1, 31)

    def gain(root):
        levels = np.array([by_grid("Poisson", root, 1.0, log_scale) for log_scale in log_scales])
        log_prior = stats.norm.logpdf(log_scales, -0.5, 0.5)
        return special.logsumexp(log_prior + levels) - special.logsumexp(log_prior + levels / 10)

    intercepts = model(lambda a, scale: pm.Normal("u", a, scale, shape=GROUPS)[GROUP])
    found = pms.bayes_factor(model(two_variables), intercepts, fraction=0.1, **ref.QUIET)
    assert found.method == "fractional"
    assert found.log_value == pytest.approx(gain(INDEPENDENT) - gain(np.diag([1.0, 0.0])), abs=0.08)


def test_a_search_takes_random_slopes():
    predictors = np.column_stack([np.log(COUNTS + 1) - 1.4, np.random.default_rng(1).normal(size=N)])
    with pm.Model(coords={"term": ["strong", "noise"]}) as model:
        effects = two_variables(pm.Flat("a"), pm.HalfNormal("scale"))
        FAMILIES["Poisson"][0](effects + predictors @ pm.Flat("beta", dims="term"), None)
    with warnings.catch_warnings(action="ignore"):
        inclusion = pms.search(model, "beta", random_seed=1, progressbar=False).inclusion
    strong, noise = inclusion["probability"]
    assert strong > 0.99 and noise < 0.5
