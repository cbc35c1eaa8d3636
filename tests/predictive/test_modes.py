"""Several modes are found and weighed, or named; one mode raises no alarm."""

import warnings

import multimodal
import numpy as np
import pymc as pm
import pytest
import reference as ref
from reference import QUIET

import pymc_scores as pms

IN_ORDER = QUIET | {"start": multimodal.START, "order": np.arange(multimodal.N)}


@pytest.mark.parametrize("build", multimodal.PROBLEMS)
def test_against_a_grid(build):
    model, y, grid = build(21)
    result = pms.prequential_score(model, **IN_ORDER)
    ref.assert_matches(result, ref.prequential(ref.hyvarinen(), grid, y, multimodal.START))


def test_the_log_score_follows_a_mode_that_takes_over():
    model, y, grid = multimodal.late_mode(0)
    result = pms.prequential_score(model, rule="log", **IN_ORDER)
    assert result.score == pytest.approx(grid(y[: multimodal.START]) - grid(y), abs=0.15)


def with_nuisance(location):
    """A late mode in too many dimensions for one importance sample."""
    _, y, _ = multimodal.late_mode(0, nu=1)
    with pm.Model() as model:
        pm.Normal("nuisance", shape=14)
        pm.StudentT("y", 1, mu=location(), sigma=1, observed=y)
    return model


def test_a_mode_that_the_particles_lack_is_named_and_a_constraint_removes_it():
    with pytest.warns(pms.ScoreWarning) as caught:
        pms.prequential_score(with_nuisance(lambda: pm.Flat("centre")), particles=256, **IN_ORDER)
    assert "several modes, most of all in 'centre'" in str(caught[0].message)
    with warnings.catch_warnings(action="ignore"):
        constrained = pms.prequential_score(with_nuisance(lambda: pm.Uniform("centre", -3, 3)), **IN_ORDER)
    _, y, _ = multimodal.late_mode(0, nu=1)
    grid = ref.Grid(lambda v, a: -ref.total(np.log1p((v - a) ** 2)), a=(-3, 3, 601))
    assert not any("modes" in text for text in constrained.warnings)
    ref.assert_matches(constrained, ref.prequential(ref.hyvarinen(), grid, y, multimodal.START), tolerance=1)


def test_relabellings_need_no_warning():
    y = np.random.default_rng(0).normal(size=60) + np.tile([-3, 3], 30)
    with pm.Model():
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 0, 3, shape=2), 1, observed=y)
        result = pms.prequential_score(start=12, **QUIET)

    def log_joint(v, a, b):
        return ref.total(np.logaddexp(-((v - a) ** 2) / 2, -((v - b) ** 2) / 2)) - (a**2 + b**2) / 18

    ref.assert_matches(
        result, ref.prequential(ref.hyvarinen(), ref.Grid(log_joint, a=(-7, 7, 99), b=(-7, 7, 99)), y, 12)
    )


def test_a_funnel_is_one_mode():
    y, se = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18])  # Rubin (1981)
    with pm.Model():
        pm.Normal("y", pm.Normal("school", pm.Flat("mu"), pm.HalfCauchy("tau", 5), shape=8), se, observed=y)
        result = pms.prequential_score(**QUIET)

    def log_joint(v, mu, b):
        variance = se[: len(v)] ** 2 + np.exp(2 * b)
        return ref.total(-np.log(variance) - (v - mu) ** 2 / variance) / 2 + b - np.log1p(np.exp(2 * b) / 25)

    grid = ref.Grid(log_joint, mu=(-150, 150, 301), b=(-8, 7, 76))
    ref.assert_matches(result, ref.prequential(ref.hyvarinen(step=0.05), grid, y, result.start))
