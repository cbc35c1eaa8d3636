"""The sampler against conjugate posteriors, with no PyMC."""

import copy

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


@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_every_posterior_and_predictive_of_a_poisson_rate(seed, looks_ahead):
    state, rng = first_state(POISSON, seed=seed)
    blocks = list(ibis(state, len(COUNTS), rng, looks_ahead=looks_ahead))
    after = [b for b in blocks if isinstance(b, After)]
    shape, rate = 1 + np.r_[0, COUNTS.cumsum()], 1.0 + np.arange(len(COUNTS) + 1)
    for own, part in ((after, slice(1, None)), ([b for b in blocks if not isinstance(b, After)], slice(-1))):
        means = np.concatenate([np.exp(b.state.particles.theta[:, 0]) @ b.weights for b in own])
        np.testing.assert_allclose(means, (shape / rate)[part], rtol=0.08)
    exact = stats.nbinom.logpmf(COUNTS, shape[:-1], rate[:-1] / (rate[:-1] + 1))
    np.testing.assert_allclose(np.concatenate([b.log_predictive for b in after]), exact, atol=0.3)
    assert max(b.stages for b in after) > 3


def test_looking_ahead_saves_rejuvenations_and_leaks_nothing_into_the_predictives():
    y = np.random.default_rng(0).normal(size=(300, 6))
    means = Toy(lambda t: -(t**2).sum(axis=1) / 2, lambda t: t @ y.T - (t**2).sum(axis=1, keepdims=True) / 2)
    precision = 1.0 + np.arange(len(y) + 1)
    sums = np.vstack([np.zeros(6), y.cumsum(axis=0)])
    exact = np.diff((sums**2).sum(axis=1) / precision / 2 - 3 * np.log(precision))
    stages = {}
    for looks_ahead in (False, True):
        state, rng = first_state(means, 6, count=2048)
        after = [b for b in ibis(state, len(y), rng, looks_ahead=looks_ahead) if isinstance(b, After)]
        errors = np.concatenate([b.log_predictive for b in after]) - exact
        assert abs(errors[10:].sum()) < 0.15  # a posterior that had seen each row would gain 6 log 30 = 20
        stages[looks_ahead] = sum(b.stages for b in after if b.start >= 10)
    assert stages[True] < 0.75 * stages[False]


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


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_step_that_no_particle_allows_is_named(looks_ahead):
    blocked = Toy(POISSON.prior, lambda t: np.where(np.arange(len(COUNTS)) == 7, -np.inf, POISSON.terms(t)))
    state, rng = first_state(blocked, count=256)
    with pytest.raises(ImpossibleStep, match="7"), np.errstate(all="ignore"):
        list(ibis(state, 20, rng, looks_ahead=looks_ahead))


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
