"""Regions where a log density is rounding error, and starts that are fitted exactly."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from reference import QUIET
from scipy import stats
from stages import prepare

import pymc_scores as pms
from pymc_scores.graph.likelihood import Likelihood

RNG = np.random.default_rng(0)
TRIALS, SHARES = RNG.integers(20, 180, 24), np.array([0.3, 0.25, 0.45])
TABLE = np.array([RNG.multinomial(n, SHARES) for n in TRIALS])  # no overdispersion, so huge values fit well
NORMAL = RNG.normal(size=24)

FAMILIES = {
    "Dirichlet multinomial": (
        lambda c: pm.DirichletMultinomial("y", TRIALS, c * SHARES, observed=TABLE),
        lambda c: stats.dirichlet_multinomial.logpmf(TABLE, c[..., None] * SHARES, TRIALS),
    ),
    "beta binomial": (
        lambda c: pm.BetaBinomial("y", n=TRIALS, alpha=0.3 * c, beta=0.7 * c, observed=TABLE[:, 0]),
        lambda c: stats.betabinom.logpmf(TABLE[:, 0], TRIALS, 0.3 * c, 0.7 * c),
    ),
    "negative binomial": (
        lambda c: pm.NegativeBinomial("y", mu=0.3 * TRIALS, alpha=c, observed=TABLE[:, 0]),
        lambda c: stats.nbinom.logpmf(TABLE[:, 0], c, c / (c + 0.3 * TRIALS)),
    ),
    "Student t": (lambda c: pm.StudentT("y", c, observed=NORMAL), lambda c: stats.t.logpdf(NORMAL, c)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_heavy_tailed_concentration(name):
    build, logp = FAMILIES[name]
    with pm.Model():
        build(pm.HalfCauchy("c", 50))
        result = pms.prequential_score(rule="log", start=8, **QUIET)

    def log_joint(rows, a):
        return ref.total(logp(np.exp(a))[:, : len(rows)]) + a - np.log1p(np.exp(2 * a) / 2500)

    grid = ref.Grid(log_joint, a=(-4, 20, 481))
    assert result.score == pytest.approx(grid(range(8)) - grid(range(24)), abs=0.1)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_flat_concentration_is_improper(name):
    with pm.Model(), pytest.raises(pms.ScoreError, match="'c' is improper"):
        FAMILIES[name][0](pt.exp(pm.Flat("c")))
        pms.prequential_score(rule="log", **QUIET)


def test_a_probability_above_one_is_refused():
    with pm.Model(), pytest.raises(pms.ScoreError, match="'y' gets a probability above 1"):
        logp = lambda v, a: -((v - a) ** 2).sum(-1) / 1e4 + 3  # noqa: E731
        pm.CustomDist("y", pm.Normal("a"), logp=logp, signature="()->(3)", dtype="int64", observed=TABLE)
        pms.prequential_score(rule="log", particles=64, **QUIET)


@pytest.mark.parametrize(("tied", "family"), [(1.0, pm.LogNormal), (3.7, pm.LogNormal), (3.7, pm.Normal)])
def test_tied_values_at_the_start(tied, family):
    y = np.r_[np.full(30, tied), np.random.default_rng(0).lognormal(size=30)]
    with pm.Model():
        family("y", pm.Normal("mu", 0, 5), pm.HalfNormal("sigma"), observed=y)
        with pytest.raises(pms.ScoreError, match="'sigma' is still improper.*start=31"):
            pms.prequential_score(start=12, **QUIET)
        assert np.isfinite(pms.prequential_score(start=31, **QUIET).score)
        result = pms.prequential_score(**QUIET)
    assert 30 in result.order[: result.start]


@pytest.mark.parametrize(("level", "n"), [(3.7, 30), (0.1, 25), (0.0, 30), (-12345.6, 60), (7.0, 40), (1 / 3, 100)])
def test_a_noise_that_is_always_zero_is_named(level, n):
    with pm.Model(), pytest.raises(pms.ScoreError, match="'sigma'.*all the data"):
        pm.Normal("y", pm.Flat("mu"), pm.HalfNormal("sigma"), observed=np.full(n, level))
        pms.prequential_score(**QUIET)


def test_two_rows_with_a_flat_mean():
    with pytest.warns(pms.ScoreWarning, match="leaves only 1"):
        result = pms.prequential_score(ref.regression(np.ones((2, 1)), np.array([0.0, 3.0]), sigma=1), **QUIET)
    assert result.score == pytest.approx(9 / 4 - 1, abs=0.05)


HURDLES = {
    "Poisson": (lambda mu, y: pm.HurdlePoisson("y", 0.5, mu, observed=y), 1 / 2),
    "negative binomial": (lambda mu, y: pm.HurdleNegativeBinomial("y", 0.5, mu=mu, alpha=2, observed=y), 3 / 4),
}


@pytest.mark.parametrize("name", HURDLES)
def test_a_hurdle_with_a_tiny_mean(name):
    """As the mean goes to zero, a positive count is 1, or 2 with a probability in proportion to the mean."""
    build, slope = HURDLES[name]
    with pm.Model() as model:
        build(pt.exp(pm.Flat("log_mean")), np.array([1, 2, 0, 1]))
    likelihood = Likelihood(prepare(model).graph, [], None, "always", [0])
    log_means = np.array([[-25.0], [-40], [-300]])
    _, found = likelihood.pointwise(log_means, likelihood.arguments())
    np.testing.assert_allclose(found, np.log(0.5) + [0, 1, 0, 0] * (log_means + np.log(slope)), atol=1e-8)
