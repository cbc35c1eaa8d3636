"""The normaliser of a hand-written multivariate density."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from reference import QUIET
from scipy import stats
from scipy.special import logsumexp, softmax

import pymc_scores as pms
from pymc_scores.checks.integrals import log_normaliser

ROWS = np.random.default_rng(0).normal(size=(40, 3))
SHARES, BITS = softmax(ROWS, axis=1), (ROWS > 0).astype(int)
FAST = QUIET | {"particles": 128}


def volume(surface, rows, searches=6):
    return log_normaliser(surface, rows, rows.std(axis=0), searches)


@pytest.mark.parametrize("size", [2, 10, 50])
def test_a_correlated_normal_in_raw_units(size):
    rng = np.random.default_rng(size)
    root = np.linalg.cholesky(0.9 + 0.1 * np.eye(size)) * np.logspace(-3, 4, size)[:, None]
    inverse = np.linalg.inv(root)

    def surface(v):
        z = (v - 500) @ inverse.T
        return -(z**2).sum(axis=1) / 2, -z @ inverse

    found, error = volume(surface, 500 + rng.normal(size=(30, size)) @ root.T)
    assert found == pytest.approx(size / 2 * np.log(2 * np.pi) + np.linalg.slogdet(root)[1], abs=4 * error)


def test_heavy_tails_and_kinks():
    def cauchy(v):
        return stats.multivariate_t.logpdf(v, np.zeros(3), df=1).reshape(-1), -4 * v / (1 + (v**2).sum(1)[:, None])

    assert volume(cauchy, ROWS)[0] == pytest.approx(0, abs=0.04)
    assert volume(lambda v: (-np.abs(v).sum(axis=1), -np.sign(v)), ROWS)[0] == pytest.approx(np.log(8), abs=0.04)


def test_separated_modes_are_all_counted():
    means = np.random.default_rng(1).normal(0, 20, (8, 3))

    def surface(v):
        levels = stats.norm.logpdf(v[:, None], means).sum(axis=2)
        return logsumexp(levels, axis=1), softmax(levels, axis=1) @ means - v

    assert volume(surface, ROWS + means[np.arange(40) % 8], 120)[0] == pytest.approx(np.log(8), abs=0.04)


def test_no_figure_is_given_for_an_infinite_integral():
    def ridge(v):
        gap = v[:, 0] - v[:, 1]
        return -(gap**2) / 2, gap[:, None] * [-1, 1]

    assert np.isnan(volume(ridge, ROWS[:, :2])[0])
    assert np.isnan(volume(lambda v: (v.sum(axis=1), np.ones_like(v)), ROWS)[0])


def model(logp, y=ROWS):
    with pm.Model() as built:
        shape = pm.Normal("a", 0, 0.3, shape=3)
        pm.CustomDist("y", shape, logp=logp, signature="(n)->(n)", observed=y, dtype=y.dtype.name)
    return built


def scaled(v, a):
    return -((v * pt.exp(a)) ** 2).sum(-1) / 2


def dirichlet(v, a):
    return pm.logp(pm.Dirichlet.dist(pt.exp(a)), v)


@pytest.mark.parametrize(
    ("logp", "y", "options", "message"),
    [
        (scaled, ROWS, {}, "ScorePotential"),
        (lambda v, a: -(v * pt.exp(a)).sum(-1), np.exp(ROWS), {"support": "positive"}, "ScorePotential"),
        (lambda v, a: (v * a).sum(-1), BITS, {"support": range(2), "rule": "log"}, "ScorePotential"),
        (lambda v, a: scaled(v, a) + a.sum(-1), ROWS, {"rule": "log"}, "Add the missing constant"),
        (dirichlet, SHARES, {"support": "unit"}, "tied by a constraint"),
        (lambda v, a: (v * a).sum(-1), ROWS / np.linalg.norm(ROWS, axis=1)[:, None], {}, "tied by a constraint"),
    ],
)
def test_refusal(logp, y, options, message):
    with pytest.raises(pms.ScoreError, match=f"'y'.*{message}"):
        pms.prequential_score(model(logp, y), **options, **FAST)


def test_a_missing_constant_is_harmless():
    with pm.Model() as known:
        pm.MvNormal("y", np.zeros(3), pt.diag(pt.exp(-2 * pm.Normal("a", 0, 0.3, shape=3))), observed=ROWS)
    found, expected = (pms.prequential_score(m, **QUIET) for m in (model(lambda v, a: scaled(v, a) + a.sum(-1)), known))
    assert found.score == pytest.approx(expected.score, abs=0.2)


def test_shares_work_under_the_log_rule():
    with pm.Model() as known:
        pm.Dirichlet("y", pt.exp(pm.Normal("a", 0, 0.3, shape=3)), observed=SHARES)
    found = pms.prequential_score(model(dirichlet, SHARES), rule="log", support="unit", **QUIET)
    assert found.score == pytest.approx(pms.prequential_score(known, rule="log", **QUIET).score, abs=0.1)
