"""The affine transport against Normal posteriors, and a hierarchy's score against quadrature."""

import numpy as np
import pymc as pm
import pytest
import reference as ref
from scipy import special, stats
from smc.targets import Toy

import pymc_scores as pms
from pymc_scores.smc import rejuvenation
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Particles, Position, log_total
from pymc_scores.smc.transport import transported

D, COUNT = 20, 4000
PRIOR = LocationScale.diagonal(np.ones(D), np.ones(D)).reshaped(np.zeros(D), 0.5 * np.eye(D) + 0.5)
COVARIANCE = PRIOR.root.T @ PRIOR.root


def after_one_step(X, y, seed, is_allowed=lambda theta: True):
    """Draws from a Normal prior, weighted by rows y ~ N(Xθ, 1/4), and then transported."""
    target = Toy(
        lambda t: np.where(is_allowed(t), -(PRIOR.standardise(t) ** 2).sum(axis=1) / 2, -np.inf),
        lambda t: stats.norm.logpdf(y, t @ X.T, 0.5).sum(axis=1, keepdims=True),
    )
    rng = np.random.default_rng(seed)
    theta = PRIOR.centre + rng.normal(size=(COUNT, D)) @ PRIOR.root
    theta = theta[np.isfinite(target.prior(theta))]
    old = Particles(theta, target.prior(theta), np.zeros(len(theta))).reweighted(target.increments(theta, 0, 1)[:, 0])
    return old, transported(target, old, PRIOR, Position(0), Position(1), rng)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_a_normal_posterior_its_mass_and_its_metric(seed, rows):
    X, y = np.eye(D)[:rows], np.array([2.0, 1.5])[:rows]
    old, (new, metric) = after_one_step(X, y, seed)
    assert old.efficiency < 0.5 and new.efficiency > 0.97
    spread = X @ COVARIANCE @ X.T + np.eye(rows) / 4
    gain = COVARIANCE @ X.T @ np.linalg.inv(spread)
    mean, covariance = 1 + gain @ (y - 1), COVARIANCE - gain @ X @ COVARIANCE
    mass = stats.multivariate_normal.logpdf(y, np.ones(rows), spread)
    assert log_total(new.log_weights) - np.log(COUNT) == pytest.approx(mass, abs=0.01)
    for found in (new.weights @ new.theta, metric.centre):
        np.testing.assert_allclose(found, mean, atol=0.06)
    for found in (np.cov(new.theta.T, aweights=new.weights), metric.root.T @ metric.root):
        np.testing.assert_allclose(found, covariance, atol=0.08)
    np.testing.assert_allclose(metric.root @ metric.inverse, np.eye(D), atol=1e-12)
    assert metric.log_det == pytest.approx(np.linalg.slogdet(metric.root)[1])


def test_no_gap_is_left_beside_a_wall():
    X, y = np.eye(D)[:1], np.array([2.0])
    assert after_one_step(X, y, 0, lambda theta: theta[:, 1] > 0)[1] is None


def test_a_change_in_many_directions_is_left_to_the_markov_chains():
    assert after_one_step(0.4 * np.eye(D), np.full(D, 0.4), 0)[1] is None


@pytest.mark.parametrize("rule", ["log", "hyvarinen"])
def test_poisson_groups_agree_with_quadrature_and_need_few_moves(rule, monkeypatch):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(20), 3)
    y = rng.poisson(np.exp(1.5 + 0.6 * rng.normal(size=20))[group])
    with pm.Model() as model:
        level = pm.Normal("level", pm.Flat("mean"), pm.LogNormal("tau", -0.5, 0.3), shape=20)
        pm.Poisson("y", pm.math.exp(level[group]), observed=y)
    grid, logs = np.linspace(-3, 6, 181), np.linspace(-1.7, 0.7, 25)
    weights = stats.norm.pdf(grid, np.linspace(0, 3, 41)[:, None, None], np.exp(logs)[:, None]) * 0.05

    def marginal(y):
        terms = np.add.reduceat(stats.poisson.logpmf(y[:, None], np.exp(grid)), np.arange(0, len(y), 3))
        return special.logsumexp(np.log(weights @ np.exp(terms).T).sum(axis=2) + stats.norm.logpdf(logs, -0.5, 0.3))

    sweeps, sweep = [], rejuvenation.sweep
    monkeypatch.setattr(rejuvenation, "sweep", lambda *arguments: sweeps.append(1) or sweep(*arguments))
    result = pms.prequential_score(model, rule=rule, start=15, **ref.QUIET)
    term = ref.forward_difference() if rule != "log" else lambda m, y, _: m(y[:-1]) - m(y)
    ref.assert_matches(result, ref.prequential(term, marginal, y, 15))
    assert len(sweeps) < 8 * 8  # under one for two groups, where each would otherwise need its own


@pytest.mark.exhaustive
def test_its_correction_is_not_mistaken_for_a_probability_above_one():
    rng, group, models = np.random.default_rng(1), np.repeat(np.arange(25), 8), {}
    y = rng.binomial(1, special.expit(3 * rng.normal(size=25))[group])
    for sd in (3, 4):
        with pm.Model() as models[sd]:
            pm.Bernoulli("y", logit_p=pm.Normal("level", 0, sd, shape=25)[group], observed=y)
    result = pms.select(models, shuffles=16, evidence="intrinsic", **ref.QUIET).results[3]
    grid = np.linspace(-15, 15, 601)
    terms = stats.bernoulli.logpmf(y[:, None], special.expit(grid))

    def marginal(rows):
        return special.logsumexp(np.eye(25)[group[rows]].T @ terms[rows] + stats.norm.logpdf(grid, 0, 3), 1).sum()

    exact = np.mean([marginal(order[: result.start]) - marginal(order) for order in result.order])
    assert result.score == pytest.approx(exact, abs=0.5) and result._terms().values.min() < -1e-3
