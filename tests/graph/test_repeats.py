"""Rows that repeat are computed once, and rows that only look alike are not."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from stages import prepare

import pymc_scores as pms
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.graph.repeats import representatives

RNG = np.random.default_rng(0)
X, Y = RNG.integers(3, size=200), RNG.poisson(2, 200)


@pytest.mark.parametrize("x", [X, np.linspace(0, 2, 200)])
def test_the_likelihood_of_any_steps(x):
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Flat("a") * (x > pm.Flat("threshold"))), observed=Y)
    graph, theta, steps = prepare(model).graph, np.array([[0.3, 0.5], [0.8, 1.5]]), RNG.permutation(200)
    like = representatives(graph, graph.terms[0])
    assert len(set(like)) == len(set(zip(x, Y))) if x is X else like is None
    likelihood, schedule = Likelihood(graph, [], None, "always"), Schedule([steps], 200)
    terms = stats.poisson.logpmf(Y, np.exp(theta[:, :1] * (x > theta[:, 1:])))[:, steps.argsort()]
    np.testing.assert_allclose(likelihood.increments(schedule, theta, 20, 180), terms[:, 20:180])
    total, _ = likelihood.density(schedule, 150, 0.3, gradient=True)(theta)
    np.testing.assert_allclose(total, terms[:, :150].sum(axis=1) + 0.3 * terms[:, 150])


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_a_missing_value_code_is_named_and_both_remedies_work():
    def score(code, kind=pm.Normal, **shape):
        with pm.Model():
            kind(
                "y",
                mu=pm.Flat("a"),
                sigma=1,
                observed=np.where(np.arange(100) == 60, code, np.sin(np.arange(100))),
                **shape,
            )
            return pms.prequential_score(cores=1, particles=128, random_seed=1, progressbar=False).score

    with pytest.raises(pms.ScoreError, match="row 60 of 'y' is so far"):
        score(9999)
    assert np.isfinite([score(np.nan), score(9999, pm.StudentT, nu=4)]).all()
