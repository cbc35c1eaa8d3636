"""A mixed model with small groups, whose first replicate tells the noise from the effects."""

import numpy as np
import pymc as pm
import pytest
from reference import QUIET
from scipy import special, stats

import pymc_scores as pms

GROUP = np.tile(np.arange(20), 2)
RNG = np.random.default_rng(0)
Y = 3 * RNG.normal(size=20)[GROUP] + RNG.normal(size=40)
TIED = np.where((GROUP < 3) & (np.arange(40) >= 20), np.roll(Y, 20), Y)  # rows 20 to 22 repeat rows 0 to 2
NOISES = {
    "deviation": lambda unit: pm.HalfNormal("noise", 2 * unit),
    "precision": lambda unit: pm.Gamma("noise", 0.4, 0.01 * unit**2) ** -0.5,
    "variance": lambda unit: pm.Gamma("noise", 0.5, 1 / (8 * unit**2)) ** 0.5,
    "inverse of a heavy tail": lambda unit: 1 / pm.HalfCauchy("noise", 1 / unit),
    "vague": lambda unit: pm.LogNormal("noise", 0, 10),
    "never zero": lambda unit: pm.LogNormal("noise", np.log(unit), 0.5),
}


def mixed(y, noise="deviation", unit=1.0, spread=4):
    with pm.Model() as model:
        level = pm.Normal("level", 0, pm.HalfNormal("tau", spread * unit), shape=20)
        pm.Normal("y", level[GROUP], NOISES[noise](unit), observed=unit * y)
    return model


def log_score(start, prior):
    """By a grid over the two scales."""
    tau, sigma = np.geomspace(0.5, 12, 60)[:, None], np.geomspace(1e-3, 8, 150)
    total = tau**2 + sigma**2
    terms = [stats.norm.logpdf(y, 0, total**0.5) for y in TIED[:20]]
    terms += [
        stats.norm.logpdf(y, first * tau**2 / total, (total - tau**4 / total) ** 0.5)
        for first, y in zip(TIED, TIED[20:])
    ]
    heights = np.cumsum(terms, axis=0) + stats.halfnorm.logpdf(tau, 0, 4) + prior.logpdf(sigma) + np.log(tau * sigma)
    return special.logsumexp(heights[start - 1]) - special.logsumexp(heights[-1])


@pytest.mark.parametrize(
    "noise, unit", [("deviation", 1), ("deviation", 1e5), ("variance", 1e-5), ("inverse of a heavy tail", 1)]
)
def test_a_tie_before_the_first_replicate_is_refused(noise, unit):
    with pytest.raises(pms.ScoreError, match="Tied rows let 'noise'.*start=24 or later"):
        pms.prequential_score(mixed(TIED, noise, unit), start=10, **QUIET)


@pytest.mark.parametrize(
    "noise, start, prior", [("deviation", 24, stats.halfnorm(0, 2)), ("never zero", 10, stats.lognorm(0.5))]
)
def test_both_ways_out_give_the_score(noise, start, prior):
    result = pms.prequential_score(mixed(TIED, noise), start=start, rule="log", **QUIET)
    assert result.score == pytest.approx(log_score(start, prior), abs=0.15)


@pytest.mark.parametrize("y, noise", [(Y, "deviation"), (TIED, "precision")])
def test_a_proper_posterior_keeps_its_order(y, noise):
    result = pms.prequential_score(mixed(y, noise), rule="log", particles=64, **QUIET)
    assert np.array_equal(result.order, np.arange(40))


def test_a_vague_prior_is_not_taken_for_a_tie():
    result = pms.prequential_score(mixed(Y, "vague", 1e3), start=10, rule="log", particles=64, **QUIET)
    assert np.array_equal(result.order, np.arange(40))


@pytest.mark.exhaustive
@pytest.mark.parametrize("y", [Y, TIED])
def test_each_start_of_a_verdict_holds_a_replicate(y):
    selection = pms.select({spread: mixed(y, spread=spread) for spread in (4, 5)}, shuffles=16, **QUIET)
    result = selection.results[4]
    assert result.start == 6
    for rows in result.order[:, : result.start]:
        assert any(np.ptp(y[rows[GROUP[rows] == g]]) > 0 for g in GROUP[rows])
    assert selection.table.mcse_diff.max() < 1
