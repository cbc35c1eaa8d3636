"""A start is never left separated, however narrow the way out is."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special

import pymc_scores as pms


def is_separated(X, y):
    """By linear programming: whether some direction lowers no row's probability, and raises that of one."""
    signed = X * (2 * y - 1)[:, None]
    return optimize.linprog(-signed.sum(axis=0), A_ub=-signed, b_ub=np.zeros(len(y)), bounds=(-1, 1)).fun < -1e-7


@pytest.mark.parametrize("seed", range(2))
def test_rare_indicators_under_flat_priors(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(180), rng.normal(0, 30, 180), rng.random((180, 5)) < [0.4, 0.07, 0.15, 0.35, 0.15]])
    y = rng.binomial(1, special.expit(X[:, 2:].sum(axis=1) * 0.8 - 1.6))
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Flat("beta", shape=7), observed=y)
    result = pms.score_models({"a": model}, shuffles=8, random_seed=seed, cores=1, progressbar=False)["a"]
    assert not any(is_separated(X[rows], y[rows]) for rows in result.order[:, : result.start])


@pytest.mark.parametrize("mean", [4, 400])
def test_the_zeros_of_a_hurdle_beside_large_counts(mean):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(120), rng.normal(size=(120, 2))])
    is_positive = rng.binomial(1, special.expit(X @ [0.5, 1.5, -1]))
    y = is_positive * (1 + rng.negative_binomial(4, 4 / (4 + mean), 120))
    with pm.Model() as model:
        psi = pm.math.sigmoid(X @ pm.Flat("gamma", shape=3))
        pm.HurdleNegativeBinomial("y", psi, mu=pm.math.exp(X @ pm.Flat("beta", shape=3)), alpha=4, observed=y)
    result = pms.score_models({"a": model}, shuffles=8, random_seed=0, cores=1, progressbar=False)["a"]
    assert not any(is_separated(X[rows], is_positive[rows]) for rows in result.order[:, : result.start])


@pytest.mark.parametrize("unit", [1, 1e3, 1e6])
@pytest.mark.parametrize("offset", [0, 1e-3])
def test_a_search_that_begins_close_to_the_mode_finds_no_separation(unit, offset):
    """The intercept begins `offset` standard errors from its estimate, and the slope far from its own."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(40), np.linspace(-30, 30, 40)])
    y = unit * (X @ [300, 10] + rng.normal(0, 100, 40))
    standard_error = unit * 100 / np.sqrt(40)
    models = []
    for columns in (2, 1):
        with pm.Model() as model:
            first_guess = np.array([y.mean() + offset * standard_error, 0])[:columns]
            beta = pm.Flat("beta", shape=columns, initval=first_guess)
            pm.Normal("y", X[:, :columns] @ beta, unit * 100, observed=y)
        models.append(model)
    factor = pms.bayes_factor(*models, random_seed=1, cores=1, progressbar=False)
    expected = pms.exact.bayes_factor(X, X[:, :1], y, sigma=unit * 100)
    assert factor.log_value == pytest.approx(expected.log_value, abs=0.1)
