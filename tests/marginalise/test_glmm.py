"""The group effects of count models, integrated out row by row, against sums over a fine grid."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats
from stages import prepare

from pymc_scores.graph.likelihood import Likelihood, Schedule

RNG = np.random.default_rng(0)
GROUPS = 21
N = 60
GROUP = RNG.permutation(N) % (GROUPS - 1)  # The last group has no rows.
X = RNG.normal(size=N)
EXPOSURE = RNG.uniform(0.5, 2, N)
COUNTS = RNG.poisson(np.exp(RNG.normal(1, 1, GROUPS)[GROUP]))
TRIALS = COUNTS + RNG.integers(1, 9, N)
Z, DZ = np.linspace(-9, 9, 6001, retstep=True)

# Each family has its data, its PyMC likelihood of the predictor and a positive parameter, and SciPy's log density.
FAMILIES = {
    "Poisson": (
        COUNTS,
        lambda eta, alpha, y: pm.Poisson("y", EXPOSURE * pt.exp(eta), observed=y),
        lambda eta, alpha, y: stats.poisson.logpmf(y, EXPOSURE * np.exp(eta)),
    ),
    "Bernoulli": (
        np.minimum(COUNTS // 3, 1),
        lambda eta, alpha, y: pm.Bernoulli("y", logit_p=eta, observed=y),
        lambda eta, alpha, y: special.log_expit((2 * y - 1) * eta),
    ),
    "binomial": (
        COUNTS,
        lambda eta, alpha, y: pm.Binomial("y", TRIALS, pm.math.sigmoid(eta), observed=y),
        lambda eta, alpha, y: stats.binom.logpmf(y, TRIALS, special.expit(eta)),
    ),
    "negative binomial": (
        COUNTS,
        lambda eta, alpha, y: pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=alpha, observed=y),
        lambda eta, alpha, y: stats.nbinom.logpmf(y, alpha, alpha / (alpha + np.exp(eta))),
    ),
}
# Each form gives the predictor from a coefficient and a scale, and how far each row moves with its standardised effect.
FORMS = {
    "not centred": (lambda a, scale: a * X + (scale * pm.Normal("z", shape=GROUPS))[GROUP], np.ones(N)),
    "centred": (lambda a, scale: a * X + pm.Normal("u", 0, scale, shape=GROUPS)[GROUP], np.ones(N)),
    "slopes": (lambda a, scale: X * pm.Normal("u", a, scale, shape=GROUPS)[GROUP], X),
}


def prepared(family, form):
    y, observe, _ = FAMILIES[family]
    with pm.Model() as model:
        a = pm.Flat("a")
        observe(FORMS[form][0](a, pt.exp(pm.Flat("log_scale"))), pt.exp(a), y)
    return prepare(model)


def by_grid(family, form, theta, y, seen):
    """The log likelihood of the rows that are `seen`."""
    a, log_scale = theta
    eta = a * X + np.exp(log_scale) * Z[:, None] * FORMS[form][1]
    with np.errstate(all="ignore"):
        terms = np.nan_to_num(FAMILIES[family][2](eta, np.exp(a), y), nan=-np.inf)
    levels = [terms[:, seen & (group == GROUP)].sum(axis=1) + stats.norm.logpdf(Z) for group in range(GROUPS)]
    return special.logsumexp(levels, axis=1, b=DZ).sum()


@pytest.mark.parametrize(
    "family, form", [*((family, "not centred") for family in FAMILIES), ("Poisson", "centred"), ("Poisson", "slopes")]
)
def test_the_likelihood_its_gradient_and_each_prediction_in_a_random_order(family, form):
    model = prepared(family, form)
    assert model.graph.vector.labels == ["a", "log_scale"]
    likelihood = Likelihood(model.graph, [], None, "always", [0])
    y = FAMILIES[family][0]
    steps = np.random.default_rng(1).permutation(N)
    schedule = Schedule([steps], N)
    thetas = np.array([[0.4, -3.0], [-0.3, 0.0], [0.2, 2.5]])

    def expected(theta, stop, values=y):
        return by_grid(family, form, theta, values, steps < stop)

    totals, gradients = likelihood.density(schedule, 40, gradient=True)(thetas)
    increments = likelihood.increments(schedule, thetas, 25, 40)
    for theta, total, gradient, own in zip(thetas, totals, gradients, increments):
        assert total == pytest.approx(expected(theta, 40), abs=1e-3)
        differences = [expected(theta + h, 40) - expected(theta - h, 40) for h in 1e-4 * np.eye(2)]
        np.testing.assert_allclose(gradient, np.divide(differences, 2e-4), atol=5e-3)
        assert own.sum() == pytest.approx(expected(theta, 40) - expected(theta, 25), abs=1e-3)

    # The last row is predicted at other values, from the rest of its group.
    tile = likelihood.tile(schedule, N - 1, N)
    found = likelihood.profile(0, thetas[1:2], tile.arguments(), np.array([[0], [1]])).ravel()
    wanted = [expected(thetas[1], N, np.where(steps == N - 1, value, y)) for value in (0, 1)]
    np.testing.assert_allclose(found, np.subtract(wanted, expected(thetas[1], N - 1)), atol=1e-4)


def test_a_negative_binomial_whose_mean_is_a_deterministic_and_the_same_within_each_group():
    with pm.Model() as model:
        a = pm.Flat("a")
        eta = a + (pt.exp(pm.Flat("log_scale")) * pm.Normal("z", shape=GROUPS))[GROUP]
        pm.NegativeBinomial("y", mu=pm.Deterministic("mu", pt.exp(eta)), alpha=2.0, observed=COUNTS)
    likelihood = Likelihood(prepare(model).graph, [], None, "always")
    terms = stats.nbinom.logpmf(COUNTS, 2, 2 / (2 + np.exp(0.5 + Z[:, None])))

    def expected(stop):
        levels = [terms[:, :stop][:, GROUP[:stop] == g].sum(axis=1) + stats.norm.logpdf(Z) for g in range(GROUPS)]
        return special.logsumexp(levels, axis=1, b=DZ).sum()

    schedule, theta = Schedule([np.arange(N)], N), np.array([[0.5, 0.0]])
    assert likelihood.density(schedule, N)(theta)[0] == pytest.approx(expected(N), abs=1e-3)
    np.testing.assert_allclose(
        likelihood.increments(schedule, theta, 50, N)[0], np.diff([*map(expected, range(50, 61))]), atol=1e-4
    )


NEAR_MISSES = {
    "two effects in a row": lambda u: pm.Poisson("y", pt.exp(u[GROUP] + u[GROUP[::-1]]), observed=COUNTS),
    "a square": lambda u: pm.Poisson("y", pt.exp(u[GROUP] ** 2), observed=COUNTS),
    "an additive background": lambda u: pm.Poisson("y", 0.5 + pt.exp(u[GROUP]), observed=COUNTS),
    "a slope that some rows gain at other parameters": lambda u: pm.Poisson(
        "y", pt.exp(u[GROUP] * pt.maximum(np.arange(N) % 9 - pm.Normal("knot", 4.5, 2), 0)), observed=COUNTS
    ),
    "a probit link": lambda u: pm.Binomial("y", TRIALS, pm.math.invprobit(u[GROUP]), observed=COUNTS),
    "a floor under the probability": lambda u: pm.Binomial(
        "y", TRIALS, 0.1 + 0.9 * pm.math.sigmoid(u[GROUP]), observed=COUNTS
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_likelihoods_keep_their_effects(name):
    with pm.Model() as model:
        NEAR_MISSES[name](pm.Normal("u", 0, pm.HalfNormal("scale"), shape=GROUPS))
    assert [p.size for p in prepare(model).factors.parameters if p.name == "u"] == [GROUPS]


def test_a_negative_size_has_no_density():
    with pm.Model() as model:
        size = pm.Flat("size")
        effects = pm.Normal("u", 0, pt.exp(pm.Flat("log_scale")), shape=GROUPS)
        pm.NegativeBinomial("y", n=size + 5, p=pm.math.sigmoid(effects[GROUP]), observed=COUNTS)
    density = Likelihood(prepare(model).graph, [], None, "always").density(Schedule([np.arange(N)], N), N)
    allowed, negative = density(np.array([[0.0, 0.0], [-5.5, 0.0]]))[0]
    assert np.isfinite(allowed) and negative == -np.inf


def test_second_differences_in_a_large_count_survive_the_quadrature():
    y = np.full(N, 20_000)
    with pm.Model() as model:
        effects = pm.Normal("u", pm.Flat("a"), pt.exp(pm.Flat("log_scale")), shape=GROUPS)
        pm.Poisson("y", pt.exp(effects[GROUP]), observed=y)
    likelihood = Likelihood(prepare(model).graph, [], None, "always", [0])
    first_row = likelihood.tile(Schedule([np.arange(N)], N), 0, 1)
    means = np.linspace(9, 11, 2001)
    thetas = np.column_stack([means, np.full(len(means), np.log(0.7))])
    found = likelihood.profile(0, thetas, first_row.arguments(), y[0] + np.array([[-1], [0], [1]]))
    # So large a count is its rate, to within 1%, and so has a log-normal density.
    expected = (1 + (np.log(y[0]) - means - 1) / 0.7**2) / y[0] ** 2
    np.testing.assert_allclose(np.diff(found[..., 0], 2).ravel(), expected, atol=1 / y[0] ** 2)
