"""Example 1 of the paper: each closed form against the general route and against pseudo-likelihood."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pymc_scores as pms
from pymc_scores.exact import tridiagonal_precision, wishart_precision


def neighbours(size):
    return np.eye(size, k=1) + np.eye(size, k=-1)


def simulate(size, count=None):
    covariance = np.linalg.inv(2 * np.eye(size) - 0.6 * neighbours(size))
    return np.random.default_rng(0).multivariate_normal(np.zeros(size), covariance, count)


def chain_model(y, **options):
    with pm.Model() as model:
        alpha, beta = pm.HalfFlat("alpha"), pm.Flat("beta")

        def chain(v):
            return -alpha * (v**2).sum(-1) / 2 - beta * (v[..., 1:] * v[..., :-1]).sum(-1)

        pms.ScorePotential("y", chain, y, support="real", **options)
    return model


def test_the_score_of_a_series_is_equation_5():
    y = simulate(50)
    alpha, beta = tridiagonal_precision(y)
    fit = pms.minimum_score(chain_model(y), block_size=2)
    np.testing.assert_allclose(fit.summary()["estimate"], [alpha, beta], rtol=1e-8)
    assert fit.score == pytest.approx(-100 * alpha + np.sum((alpha * y + beta * neighbours(50) @ y) ** 2))


def test_replicated_series_are_pooled():
    y = simulate(6, 40)
    fit = pms.minimum_score(chain_model(y))
    np.testing.assert_allclose(fit.summary()["estimate"], tridiagonal_precision(y), rtol=1e-8)


@pytest.mark.exhaustive
def test_the_tridiagonal_estimate_is_the_pseudo_likelihood_estimate():
    y = simulate(40)

    def pseudo(theta):
        return -stats.norm.logpdf(y, -theta[1] / theta[0] * neighbours(40) @ y, theta[0] ** -0.5).sum()

    direct = optimize.minimize(pseudo, [1.0, 0.0], method="Nelder-Mead", options={"xatol": 1e-8}).x
    np.testing.assert_allclose(tridiagonal_precision(y), direct, rtol=1e-6)
    fit = pms.minimum_score(chain_model(y, rule=pms.rules.Conditional("log")), block_size=2)
    np.testing.assert_allclose(fit.summary()["estimate"], direct, rtol=1e-6)


def test_the_wishart_estimate_through_its_unnormalised_density():
    series, (i, j) = simulate(5, 30), np.triu_indices(5)
    with pm.Model() as model:
        precision = pm.HalfFlat("alpha") * np.eye(5) + pm.Flat("beta") * neighbours(5)

        def wishart(v):
            matrix = pt.zeros((5, 5))[i, j].set(v)[j, i].set(v)
            return (30 - 5 - 1) / 2 * pt.linalg.slogdet(matrix)[1] - pt.sum(precision * matrix) / 2

        pms.ScorePotential("S", wishart, (series.T @ series)[i, j])
    with pytest.warns(pms.ScoreWarning, match="No standard errors"):
        fit = pms.minimum_score(model)
    np.testing.assert_allclose(fit.summary()["estimate"], wishart_precision(series.T @ series, 30), rtol=1e-8)
    assert fit.summary()["se"].isna().all() and len(fit.warnings) == 1


@pytest.mark.filterwarnings("ignore:The score is least")
def test_the_wishart_estimate_is_unbiased():
    draws = stats.wishart.rvs(15, np.linalg.inv(2 * np.eye(4) - 0.6 * neighbours(4)), 2000, random_state=1)
    estimates = np.array([wishart_precision(S, 15) for S in draws])
    assert (np.abs(estimates.mean(axis=0) - [2, -0.6]) < 3 * stats.sem(estimates)).all()


def test_a_minimum_outside_the_positive_definite_region_is_reported():
    walk = np.random.default_rng(0).normal(size=300).cumsum()
    y = 50 * np.sin(np.arange(1, 301) * np.pi / 301) + 0.3 * walk
    with pytest.warns(pms.ScoreWarning, match="positive definite"):
        alpha, beta = tridiagonal_precision(y)
    assert np.linalg.eigvalsh(alpha * np.eye(300) + beta * neighbours(300))[0] < 0
    with pytest.warns(pms.ScoreWarning, match="positive definite"):
        pms.minimum_score(chain_model(y, learning_rate=2), block_size=10)


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (tridiagonal_precision, ([1.0],), "shape"),
        (tridiagonal_precision, ([1.0, 1.0],), "no unique minimum"),
        (tridiagonal_precision, ([1.0, np.nan, 2.0],), "missing"),
        (wishart_precision, (np.eye(3), 4), "nu > N \\+ 1 = 4"),
        (wishart_precision, (np.ones((3, 3)), 9), "positive definite"),
        (wishart_precision, ([[2, 1], [0, 2]], 9), "symmetric"),
        (wishart_precision, (np.ones((3, 2)), 9), "square"),
    ],
)
def test_bad_input_is_refused_with_its_cause(function, arguments, cause):
    with pytest.raises(pms.ScoreError, match=cause):
        function(*arguments)


def test_the_general_wishart_route_reports_an_indefinite_precision():
    scatter, (i, j) = np.linalg.inv(0.01 * np.eye(4) + np.ones((4, 4))), np.triu_indices(4)
    with pytest.warns(pms.ScoreWarning, match="positive definite"):
        wishart_precision(scatter, 30)
    with pm.Model() as model:
        precision = pm.HalfFlat("alpha") * np.eye(4) + pm.Flat("beta") * neighbours(4)

        def wishart(v):
            matrix = pt.zeros((4, 4))[i, j].set(v)[j, i].set(v)
            return 25 / 2 * pt.linalg.slogdet(matrix)[1] - pt.sum(precision * matrix) / 2

        pms.ScorePotential("S", wishart, scatter[i, j], learning_rate=2)
    with pytest.warns(pms.ScoreWarning) as caught:
        pms.minimum_score(model)
    assert "positive definite" in str(caught[0].message)
