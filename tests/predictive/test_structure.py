"""Several observed variables, hierarchies, latent states, and Bambi's models."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from reference import QUIET, Grid, total
from scipy import special, stats

import pymc_scores as pms

N = 24
M, NOISE, OTHER = np.random.default_rng(4).normal(size=(3, N))
Y = 0.7 * M + NOISE
WIDE = (-4, 4, 401)


def mediation():
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Normal("y", a * pm.Normal("m", a, observed=M), observed=Y)
    grid = Grid(
        lambda v, a: total(stats.norm.logpdf(v[:, 0] - a) + stats.norm.logpdf(v[:, 1] - a * v[:, 0])) - a**2 / 2,
        a=WIDE,
    )
    return model, grid, np.c_[M, Y]


def test_an_observed_parent_counts_in_both_densities():
    model, grid, data = mediation()
    with pytest.warns(pms.ScoreWarning, match="depends on its units"):
        joint = pms.joint_score(grid.draws(data), model=model, progressbar=False)
    prequential = pms.prequential_score(model, start=5, transform=None, **QUIET)
    for column, name in enumerate("my"):
        ref.assert_matches(joint, ref.joint(ref.hyvarinen(), grid, data)[:, column], name, 0.1)
        ref.assert_matches(prequential, ref.prequential(ref.hyvarinen(), grid, data, 5)[:, column], name, 0.1)


def test_variables_that_are_not_scored_are_conditioned_on():
    model, grid, data = mediation()
    result = pms.prequential_score(model, var_names="y", start=5, **QUIET)
    assert list(result.pointwise) == ["y"]
    ref.assert_matches(result, ref.prequential(ref.hyvarinen(), grid, data, 5)[:, 1], tolerance=0.1)

    def given_mediator(t):
        return special.logsumexp(grid.log_joint(data[:t], **grid.points) + stats.norm.logpdf(M[t] - grid.points["a"]))

    logged = pms.prequential_score(model, var_names="y", rule="log", start=5, **QUIET)
    assert logged.score == pytest.approx(sum(given_mediator(t) - grid(data[: t + 1]) for t in range(5, N)), abs=0.02)


def test_discrete_parents_and_children_of_mixed_kinds():
    rng = np.random.default_rng(0)
    data = np.c_[rng.poisson(2, N), rng.binomial(1, 0.5, N)]
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Bernoulli("y", logit_p=a * pm.Poisson("k", pt.exp(a), observed=data[:, 0]), observed=data[:, 1])

    def log_joint(v, a):
        return (
            total(stats.poisson.logpmf(v[:, 0], np.exp(a)) + special.log_expit((2 * v[:, 1] - 1) * a * v[:, 0]))
            - a**2 / 2
        )

    grid, result = Grid(log_joint, a=WIDE), pms.prequential_score(model, start=8, **QUIET)
    assert result.rule == "root + brier"
    for column, name, term in [(0, "k", ref.root()), (1, "y", ref.brier([0, 1]))]:
        terms = [term(grid, data[: t + 1], (t, column)) if t >= 8 else np.nan for t in range(N)]
        ref.assert_matches(result, np.array(terms), name, 0.1)


def test_variables_of_different_lengths_are_interleaved():
    with pm.Model():
        mu = pm.Flat("mu")
        pm.Normal("long", mu, observed=Y)
        pm.Normal("short", mu, observed=OTHER[:8])
        result = pms.prequential_score(transform=None, start=4, **QUIET)
    assert result.order[:8].tolist() == [0, 1, 24, 2, 3, 4, 25, 5]
    exact = pms.exact.linear_score(np.ones(32), np.r_[Y, OTHER[:8]], sigma=1, order=result.order, start=4)
    ref.assert_matches(result, exact.pointwise["y"].values[N:], "short", 0.1)


def two_scales(kernel, log_prior_of_sigma, axis):
    """y ~ N(0, tau² kernel + sigma² I), with log tau ~ N(0, 0.5²)."""

    def log_joint(y, log_tau, sigma):
        values, vectors = np.linalg.eigh(kernel[: len(y), : len(y)])
        sd = np.sqrt(np.exp(2 * log_tau) * values.clip(0) + sigma**2)
        return total(-np.log(sd) - (y @ vectors / sd) ** 2 / 2) - 2 * log_tau**2 + log_prior_of_sigma(sigma)

    return Grid(log_joint, log_tau=(-2.5, 2.5, 41), sigma=axis)


@pytest.mark.parametrize("centred", [True, False])
def test_varying_intercepts(centred):
    group = np.tile(np.arange(6), 4)
    y = NOISE + OTHER[group]
    with pm.Model():
        tau = pt.exp(pm.Normal("log_tau", 0, 0.5))
        effects = pm.Normal("a", 0, tau, shape=6) if centred else tau * pm.Normal("z", shape=6)
        pm.Normal("y", effects[group], pm.LogNormal("sigma", 0, 0.3), observed=y)
        result = pms.prequential_score(start=4, **QUIET)
    grid = two_scales(1.0 * (group[:, None] == group), stats.lognorm(0.3).logpdf, (0.2, 3.5, 67))
    ref.assert_matches(result, ref.prequential(ref.hyvarinen(), grid, y, 4), tolerance=0.5)


LEVELS = {
    "steps": lambda tau: tau * pm.Normal("z", shape=N).cumsum(),
    "walk": lambda tau: pm.GaussianRandomWalk("x", 0, tau, init_dist=pm.Normal.dist(0, tau), shape=N),
    "series": lambda tau: pm.AR("x", [1.0], tau, init_dist=pm.Normal.dist(0, tau), shape=N),
}


@pytest.mark.parametrize("level", LEVELS)
def test_a_latent_level_with_noise_near_zero_agrees_with_its_marginal(level):
    y = OTHER.cumsum() + 0.3 * NOISE
    with pm.Model():
        pm.Normal("y", LEVELS[level](pt.exp(pm.Normal("log_tau", 0, 0.5))), pm.HalfNormal("sigma"), observed=y)
        result = pms.prequential_score(start=8, **QUIET)
    kernel = np.minimum.outer(np.arange(N), np.arange(N)) + 1.0
    grid = two_scales(kernel, stats.norm.logpdf, (0.025, 3.525, 71))
    ref.assert_matches(result, ref.prequential(ref.hyvarinen(), grid, y, 8), tolerance=0.5)


def noise_warnings(prior, likelihood):
    with pm.Model():
        likelihood(pm.Normal("z", shape=N).cumsum(), prior("sigma"))
        with pytest.warns(pms.ScoreWarning):
            result = pms.prequential_score(**QUIET, particles=64, chains=2)
    return [text for text in result.warnings if "'sigma' lets the noise" in text]


def test_noise_that_may_vanish_is_flagged_where_it_cannot_be_integrated_out():
    def robust(level, sigma):
        pm.StudentT("y", 4, mu=level, sigma=sigma, observed=Y)

    def volatility(level, sigma):
        pm.Normal("y", 0, sigma * pt.exp(level / 5), observed=Y)

    assert noise_warnings(pm.HalfNormal, robust)
    assert not noise_warnings(pm.LogNormal, robust)
    assert not noise_warnings(pm.HalfNormal, volatility)


def test_discrete_latents_serve_both_scores():
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("z", 0.4, shape=N), 1, observed=Y)
    share = special.expit(special.logit(0.4) + Y - 0.5)
    idata = ref.as_idata(z=np.random.default_rng(0).binomial(1, share, (8000, N)))
    terms = ref.joint(ref.hyvarinen(), lambda v: np.log(0.6 * stats.norm.pdf(v) + 0.4 * stats.norm.pdf(v - 1)).sum(), Y)
    ref.assert_matches(pms.joint_score(idata, model=model, progressbar=False), terms)
    ref.assert_matches(pms.prequential_score(model, start=0, **QUIET), terms)  # no parameter is left to learn


def test_discrete_latents_that_rule_outcomes_out_are_refused():
    y = np.array([0, 2, 0, 1])
    with pm.Model() as model:
        pm.Poisson("y", 2 * pm.Bernoulli("z", 0.5, shape=4), observed=y)
    idata = ref.as_idata(z=np.random.default_rng(0).binomial(1, np.where(y > 0, 1, 0.12), (400, 4)))
    with pytest.raises(pms.ScoreError, match="'z'.*Marginalise"):
        pms.joint_score(idata, model=model, progressbar=False)


@pytest.mark.exhaustive
def test_bambi_with_a_centred_intercept_and_group_effects():
    group, x = np.tile(np.arange(6), 4), 50 + M
    y = Y + OTHER[group]
    effect = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("LogNormal", mu=0, sigma=0.5))
    priors = {"Intercept": bmb.Prior("Flat"), "x": bmb.Prior("Flat"), "1|g": effect, "sigma": 1.0}
    model = bmb.Model("y ~ x + (1|g)", pd.DataFrame({"y": y, "x": x, "g": group}), priors=priors)
    design, kernel = np.c_[np.ones(N), M], 1.0 * (group[:, None] == group)

    def log_joint(v, log_tau):
        covariance = np.exp(2 * log_tau)[..., None] * kernel[: len(v), : len(v)] + np.eye(len(v))
        covariance = covariance + 1e4 * design[: len(v)] @ design[: len(v)].T
        quadratic = np.linalg.solve(covariance, v[None, :, None])[..., 0] @ v
        return -(quadratic + np.linalg.slogdet(covariance)[1]) / 2 - 2 * log_tau[:, 0] ** 2

    grid, term = Grid(log_joint, log_tau=(-2.5, 2.5, 41)), ref.hyvarinen(step=0.01)
    ref.assert_matches(pms.prequential_score(model, start=8, **QUIET), ref.prequential(term, grid, y, 8))
    idata = model.fit(1500, chains=2, target_accept=0.95, **QUIET)
    ref.assert_matches(pms.joint_score(idata, model=model, progressbar=False), ref.joint(term, grid, y), tolerance=1.5)
    with pytest.raises(pms.ScoreError, match="bambi.Model itself"):
        pms.joint_score(idata, model=model.backend.model)
