"""One random model, written in several ways, gets one answer."""

import itertools
import warnings

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from scipy import special, stats

import pymc_scores as pms


def in_pymc(data, width, by_matrix, centred, scalars):
    count = int(data.g.max()) + 1
    with pm.Model() as model:
        tau = pm.HalfNormal("tau", width)
        spread = tau if centred else 1
        e = (
            pt.stack([pm.Normal(f"e{k}", 0, spread) for k in range(count)])
            if scalars
            else pm.Normal("e", 0, spread, shape=count)
        )
        e = e if centred else tau * e
        mean = (
            pm.Flat("a") + pm.Flat("b") * data.x.values + (np.eye(count)[data.g] @ e if by_matrix else e[data.g.values])
        )
        pm.Normal("y", mean, 1, observed=data.y.values)
    return model


def in_bambi(data, width, centred):
    effect = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=width))
    priors = {"Intercept": bmb.Prior("Flat"), "x": bmb.Prior("Flat"), "1|g": effect, "sigma": 1.0}
    return bmb.Model("y ~ x + (1|g)", data, priors=priors, noncentered=not centred, auto_scale=False)


def log_integral(data, width, power):
    """Of the likelihood to a power, with the effects integrated out."""
    X, y, values, taus = (
        np.column_stack([np.ones(len(data)), data.x]),
        data.y.values,
        [],
        np.arange(0.01, 6, 0.02) * width,
    )
    for tau in taus:
        precision = np.linalg.inv(np.eye(len(y)) + tau**2 * np.equal.outer(data.g.values, data.g.values))
        A, c = X.T @ precision @ X, X.T @ precision @ y
        fit = np.linalg.slogdet(precision / (2 * np.pi))[1] - y @ precision @ y + c @ np.linalg.solve(A, c)
        values.append(power * fit / 2 - np.linalg.slogdet(power * A)[1] / 2)
    return special.logsumexp(values + stats.halfnorm.logpdf(taus, scale=width))


@pytest.mark.parametrize("number", [0, 1])
def test_a_mixed_model(number):
    rng = np.random.default_rng(number)
    count, each, width = rng.integers(4, 7), rng.integers(4, 7), rng.uniform(0.5, 2)
    data = pd.DataFrame({"g": np.repeat(np.arange(count), each), "x": rng.normal(size=count * each)})
    data["y"], n = data.x + rng.normal(size=count)[data.g] + rng.normal(size=len(data)), len(data)
    ways = list(itertools.product([False, True], repeat=3))
    models = [in_pymc(data, width, *ways[k]) for k in rng.permutation(8)[:2]] + [
        in_bambi(data, width, rng.random() < 0.5)
    ]
    with pm.Model() as null:
        pm.Normal("y", np.zeros(n), 1, observed=data.y.values)
    expected = (
        log_integral(data, width, 1) - log_integral(data, width, 3 / n) - (1 - 3 / n) * stats.norm.logpdf(data.y).sum()
    )
    for model in models:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            factor = pms.bayes_factor(model, null, method="fractional", chains=4, **ref.QUIET)
        assert factor.fraction == 3 / n and abs(factor.log_value - expected) < 0.15
