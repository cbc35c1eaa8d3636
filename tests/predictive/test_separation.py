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
