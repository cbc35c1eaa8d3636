"""A hierarchy has the same posterior in both its forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from stages import prepare

from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.chains.posterior import Posterior
from pymc_scores.smc.particles import Position

GROUP, X = np.tile(np.arange(4), 6), np.linspace(-1, 1, 24)


def z(shape=4):
    return pm.Normal("z", shape=shape)


def tau(**shape):
    return pm.HalfNormal("tau", **shape)


def basis_functions():
    kernel = pm.gp.cov.ExpQuad(1, pm.LogNormal("length", -1, 0.3)) * tau()
    return pm.gp.HSGP(m=[4], c=1.5, cov_func=kernel).prior("f", X=X[:, None])


MEANS = {  # with the number of coordinates that have another form
    "centred": (lambda: pm.Normal("a", 0, tau(), shape=4)[GROUP], 4),
    "scaled, then indexed": (lambda: (tau() * z())[GROUP], 4),
    "indexed, then scaled by a later parameter": (lambda: z()[GROUP] * tau() * X, 4),
    "a scale of either sign": (lambda: (z() * pm.Normal("loading"))[GROUP], 4),
    "a scale for each column": (lambda: (z((4, 2)) * tau(shape=2))[GROUP].sum(axis=1), 8),
    "basis functions": (basis_functions, 4),
    "a product of latents": (lambda: (z() * pm.Normal("other", shape=4))[GROUP], 0),
    "a scale that reads the latent": (lambda: ((own := z()) * pt.exp(own.sum()))[GROUP], 0),
    "a scale for each row": (lambda: z()[GROUP] * pt.exp(tau() * X), 0),
}


@pytest.mark.parametrize("name", MEANS)
def test_the_forms_differ_by_their_jacobian(name):
    mean, count = MEANS[name]
    with pm.Model() as model:
        pm.Normal("y", mean(), 1, observed=np.sin(5 * X))
    likelihood = Likelihood(prepare(model).graph, [], None, "always")
    assert (likelihood.can_centre | likelihood.can_uncentre).sum() == count
    posterior, rng, end = Posterior(likelihood, Schedule([np.arange(24)], 24)), np.random.default_rng(0), Position(24)
    one, other = (
        posterior.with_centring(centred=False),
        posterior.with_centring(np.arange(len(likelihood.initial)) % 3 > 0),
    )
    for point in rng.normal(0, 0.5, (3, len(likelihood.initial))):
        steps = 1e-6 * np.eye(len(point))
        jacobian = (other.converted(point + steps, one) - other.converted(point - steps, one)) / 2e-6
        level, slope = other.gradient(other.converted(point[None], one), end)
        assert level + np.linalg.slogdet(jacobian).logabsdet == pytest.approx(one.log_density(point[None], end))
        np.testing.assert_allclose(one.converted(other.converted(point[None], one), other), [point])
        up, down = (other.log_density(other.converted(point[None], one) + s, end) for s in (steps, -steps))
        np.testing.assert_allclose(slope[0], (up - down) / 2e-6, rtol=1e-4, atol=1e-6)
