"""One importance sample for each power of a likelihood, against closed forms."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.masses import log_masses

POWERS = 2.0 ** np.arange(7)


def masses(log_likelihood, d, seed=0, slope=None):
    def log_density(theta, position):
        return POWERS[position.steps - 1] * log_likelihood(theta)

    target = SimpleNamespace(
        log_density=log_density,
        gradient=lambda theta, position: (log_density(theta, position), POWERS[position.steps - 1] * slope(theta)),
        increments=lambda theta, start, stop: POWERS[start - 1] * log_likelihood(theta)[:, None],
    )
    guess = LocationScale.diagonal(np.zeros(d), np.ones(d))
    with np.errstate(all="ignore"):
        return log_masses(target, [[guess]], len(POWERS), [0, 6], 1, lambda x, w: w @ x, np.random.default_rng(seed))


@pytest.mark.parametrize("d", [1, 4])
def test_the_log_of_a_gamma_variable_and_an_honest_error(d):
    exact = d * (special.gammaln(POWERS) - POWERS * np.log(POWERS))
    found = np.array([masses(lambda theta: (theta - np.exp(theta)).sum(axis=1), d, seed).logs for seed in range(20)])
    np.testing.assert_allclose(found.mean(axis=(0, 1)), exact, atol=0.05)
    scatter, claimed = (
        np.sqrt(((found.mean(axis=1) - exact) ** 2).mean(axis=0)),
        found.std(axis=1, ddof=1).mean(axis=0) / 4,
    )
    assert (scatter < 1.6 * claimed).all() and claimed[0] < 0.025


def test_it_follows_modes_that_part():
    found = masses(lambda theta: -((np.abs(theta[:, 0]) - 3) ** 2) / 2, 1)
    assert found.logs[:, -1].mean() == pytest.approx(np.log(2 * np.sqrt(2 * np.pi / POWERS[-1])), abs=0.06)
    assert found.statistics[-1] == pytest.approx(0, abs=0.6)  # the modes are at ±3


def test_annealing_serves_in_many_dimensions():
    exact = 50 * (special.gammaln(POWERS) - POWERS * np.log(POWERS))
    found = masses(lambda theta: (theta - np.exp(theta)).sum(axis=1), 50, slope=lambda theta: 1 - np.exp(theta))
    assert found.first_proposal is None
    np.testing.assert_allclose(found.logs.mean(axis=0), exact, atol=0.25)
    np.testing.assert_allclose(found.logs.mean(axis=0)[[0, 6]], exact[[0, 6]], atol=0.1)


def test_it_stops_where_a_shell_grows_too_thin():
    def radius(theta):
        return np.linalg.norm(theta, axis=1, keepdims=True)

    found = masses(lambda x: -10 * (radius(x)[:, 0] - 3) ** 2, 6, slope=lambda x: -20 * (1 - 3 / radius(x)) * x)
    r, dr = np.linspace(0, 6, 10_001, retstep=True)
    exact = np.log([np.pi**3 * (r**5 * np.exp(-10 * power * (r - 3) ** 2)).sum() * dr for power in POWERS])
    trusted = found.logs.shape[1]
    assert 0 < trusted < len(POWERS)
    np.testing.assert_allclose(found.logs.mean(axis=0), exact[:trusted], atol=0.2)
