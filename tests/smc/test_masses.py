"""One importance sample for each power of a likelihood, against closed forms."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.masses import log_masses

POWERS = 2.0 ** np.arange(7)


def masses(log_likelihood, d, seed=0):
    target = SimpleNamespace(
        log_density=lambda theta, position: POWERS[position.steps - 1] * log_likelihood(theta),
        increments=lambda theta, start, stop: POWERS[start - 1] * log_likelihood(theta)[:, None],
    )
    guess = LocationScale.diagonal(np.zeros(d), np.ones(d))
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


def test_it_gives_up_on_a_thin_shell():
    assert masses(lambda theta: -10 * (np.linalg.norm(theta, axis=1) - 3) ** 2, 6) is None
