"""The sampler against conjugate posteriors, with no PyMC."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats
from smc.targets import Toy

from pymc_scores.smc.ibis import After, ImpossibleStep, ibis, reweight
from pymc_scores.smc.location_scale import LocationScale, even_student_draws
from pymc_scores.smc.particles import Particles, Position, normalised, tempering_step
from pymc_scores.smc.population import Population
from pymc_scores.smc.rejuvenation import rejuvenate, sweep
from pymc_scores.smc.start import initialise

COUNTS = np.r_[0, 1, 0, 0, 25, np.random.default_rng(0).poisson(2, 60)]  # the 25 needs tempering
POISSON = Toy(lambda t: (t - np.exp(t))[:, 0], lambda t: COUNTS * t - np.exp(t) - special.gammaln(COUNTS + 1))


def first_state(target, dimension=1, seed=0, count=4096):
    guess = LocationScale.diagonal(np.zeros(dimension), np.ones(dimension))
    rng = np.random.default_rng(seed)
    return initialise(target, [(guess, 0.0)], Population(count, dimension), Position(0), rng)[0], rng


@pytest.mark.parametrize("seed", range(3))
def test_every_posterior_and_predictive_of_a_poisson_rate(seed):
    state, rng = first_state(POISSON, seed=seed)
    blocks = list(ibis(state, len(COUNTS), rng))
    after = [b for b in blocks if isinstance(b, After)]
    shape, rate = 1 + np.r_[0, COUNTS.cumsum()], 1.0 + np.arange(len(COUNTS) + 1)
    for own, part in ((after, slice(1, None)), ([b for b in blocks if not isinstance(b, After)], slice(-1))):
        means = np.concatenate([np.exp(b.state.particles.theta[:, 0]) @ b.weights for b in own])
        np.testing.assert_allclose(means, (shape / rate)[part], rtol=0.08)
    exact = stats.nbinom.logpmf(COUNTS, shape[:-1], rate[:-1] / (rate[:-1] + 1))
    np.testing.assert_allclose(np.concatenate([b.log_predictive for b in after]), exact, atol=0.3)
    assert max(b.stages for b in after) > 3


def test_hmc_keeps_a_curved_density():
    banana = Toy(lambda t: -(t[:, 0] ** 2 + 4 * (t[:, 1] - t[:, 0] ** 2 / 2) ** 2) / 2, lambda t: t[:, :0])
    state, rng = first_state(banana, 2, count=64)
    x, noise = rng.normal(size=(2, 4000))
    walkers = state.kernel.walkers_at(np.c_[x, x**2 / 2 + noise / 2], state.position)
    moved = sweep(state.kernel, walkers, state.position, rng).particles.theta[-4000:]
    assert np.corrcoef(moved[:, 0], x)[0, 1] < 0.5
    assert stats.kstest(moved[:, 0], "norm").pvalue > 0.01
    assert stats.kstest(2 * moved[:, 1] - moved[:, 0] ** 2, "norm").pvalue > 0.01


def test_steps_leave_their_state_as_it_was():
    state, _ = first_state(POISSON, count=256)
    kept = copy.deepcopy(state)
    reweight(state, POISSON.increments(state.particles.theta, 0, 3), 0.1)
    one, other = (rejuvenate(state, np.random.default_rng(1)) for _ in range(2))
    np.testing.assert_array_equal(one.particles.theta, other.particles.theta)
    np.testing.assert_array_equal(state.particles.log_weights, kept.particles.log_weights)
    np.testing.assert_array_equal(state.kernel.metric.root, kept.kernel.metric.root)


def test_a_step_that_no_particle_allows_is_named():
    state, rng = first_state(Toy(lambda t: -(t[:, 0] ** 2), lambda t: 0 * t + [0, 0, 0]), count=64)
    blocked = Toy(lambda t: -(t[:, 0] ** 2), lambda t: 0 * t + [0, 0, -np.inf])
    with pytest.raises(ImpossibleStep, match="2"), np.errstate(all="ignore"):
        list(ibis(replace(state, kernel=replace(state.kernel, target=blocked)), 3, rng))


def test_a_tempering_step_keeps_the_share_asked_for():
    increment = 50 * np.random.default_rng(0).normal(size=20_000)
    power = tempering_step(np.zeros(20_000), increment, 1.0, 0.5)
    assert power == pytest.approx(np.sqrt(np.log(2)) / 50, rel=0.1)  # the efficiency is exp(−variance)


def test_systematic_resampling_is_within_one_of_the_expected_counts():
    log_weights = np.random.default_rng(0).normal(size=50)
    drawn = Particles(np.arange(50), log_weights, log_weights).resampled(1000, np.random.default_rng(1))
    assert np.abs(np.bincount(drawn, minlength=50) - 1000 * normalised(log_weights)).max() < 1


def test_the_proposal_draws_from_its_own_density():
    shape = LocationScale.diagonal(np.array([1.0, -2.0]), np.ones(2)).reshaped(
        np.zeros(2), np.array([[2, 1], [1, 3.0]])
    )
    z = even_student_draws(4096, 2, 5.0, np.random.default_rng(0))
    assert stats.kstest(z[:, 1], stats.t(5).cdf).pvalue > 0.1
    points = shape.centre + z @ shape.root
    expected = stats.multivariate_t.logpdf(points, [1, -2], [[2, 1], [1, 3]], df=5)
    np.testing.assert_allclose(shape.log_density(points, 5.0), expected)
