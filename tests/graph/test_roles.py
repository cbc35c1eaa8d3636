"""What is a latent, and what is a lag, however each is written."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_scores.graph.reading import read_model
from pymc_scores.protocol.lags import lag_order

RNG = np.random.default_rng(0)
GROUP, (X, Y) = np.arange(24) % 6, RNG.normal(size=(2, 24))
MEANS = {
    "centred": (lambda s: pm.Normal("e", 0, pm.HalfNormal("tau"), shape=6)[GROUP], "latent"),
    "not centred": (lambda s: pm.HalfNormal("tau") * pm.Normal("e", shape=6)[GROUP], "latent"),
    "by a matrix": (lambda s: np.eye(6)[GROUP] @ (pm.Normal("e", shape=6) * pt.exp(pm.Normal("tau"))), "latent"),
    "Student t": (lambda s: pm.StudentT("e", nu=4, sigma=pm.HalfNormal("tau"), shape=6)[GROUP], "latent"),
    "one for each row": (lambda s: pm.Normal("e", shape=24), "latent"),
    "vague": (lambda s: pm.Normal("e", 0, 100, shape=12)[np.arange(24) % 12], "parameter"),
    "narrow": (lambda s: pm.Normal("e", shape=6)[GROUP], "parameter"),
    "in units of the noise": (lambda s: pm.Normal("e", 0, 10 * s, shape=6)[GROUP], "parameter"),
    "the same, not centred": (lambda s: 10 * s * pm.Normal("e", shape=6)[GROUP], "parameter"),
    "the height of a curve": (lambda s: pm.Normal("e") * pt.exp(-pm.HalfNormal("rate") * X), "parameter"),
}


@pytest.mark.parametrize("name", MEANS)
def test_the_role_of_a_variable(name):
    mean, role = MEANS[name]
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma")
        pm.Normal("y", mean(sigma), sigma, observed=Y)
    roles = {p.name: p.role for p in read_model(model, None, 100).parameters}
    assert (roles["e"], roles["sigma"], roles.get("tau", "hyperparameter")) == (role, "parameter", "hyperparameter")


SERIES = pd.Series(5 + RNG.normal(size=80))
LAGS = {
    "centred and scaled": (SERIES.shift(1) - 5) / 3,
    "seasonal": SERIES.shift(12),
    "logged": np.log(SERIES.shift(2)),
    "single precision": SERIES.shift(1).astype("float32"),
    "a moving average": SERIES.shift(1).rolling(4).mean(),
    "a running total": SERIES.cumsum().shift(1),
}


@pytest.mark.parametrize("name", LAGS)
def test_a_lag_is_seen(name):
    table = np.column_stack([RNG.normal(size=60), LAGS[name][20:]])
    assert lag_order(table, SERIES[20:].to_numpy()) and not lag_order(table[:, :1], SERIES[20:].to_numpy())


@pytest.mark.exhaustive
def test_no_lag_is_seen_where_there_is_none():
    rng = np.random.default_rng(1)
    for n in (12, 15, 20, 40) * 50:
        x = np.sort(rng.normal(size=(n, 3)), axis=0)
        table = np.column_stack([x, rng.integers(2, size=(n, 3)), np.arange(n), np.arange(n) % 3])
        for y in (rng.normal(size=n), rng.integers(2, size=n), np.sort(rng.normal(size=n)), np.sort(rng.poisson(3, n))):
            assert not lag_order(table, y)


def is_series(model):
    return read_model(model, None, 100).observed[0].in_time_order


def test_lags_in_models():
    frame = pd.DataFrame({"y": SERIES, "before": SERIES.shift(2)}).dropna()
    assert is_series(bmb.Model("y ~ scale(before)", frame))
    both = RNG.normal(size=(30, 2))
    with pm.Model() as vector:
        pm.MvNormal("y", both[:-1] @ pm.Normal("A", shape=(2, 2)), np.eye(2), observed=both[1:])
    with pm.Model() as volatility:
        pm.Normal("y", 0, pt.sqrt(1 + pm.HalfNormal("a") * Y[:-1] ** 2), observed=Y[1:])
    assert is_series(vector) and is_series(volatility)


@pytest.mark.parametrize("read, expected", [(lambda y: y.mean(), False), (lambda y: pt.roll(y, 1) > 0, True)])
def test_a_model_that_reads_its_own_data(read, expected):
    with pm.Model() as model:
        y = pm.Data("data", Y)
        pm.Normal("y", read(y) + pm.Normal("a"), observed=y)
    assert is_series(model) == expected


def test_bambi_s_auxiliary_parameters_come_in_one_order():
    model = bmb.Model("y ~ x", pd.DataFrame({"x": X, "y": Y}), family="t")
    model.build()
    free, orders = model.backend.model.free_RVs, set()
    for _ in range(2):  # as another hash would have it
        first = next(rv for rv in free if rv.name in ("nu", "sigma"))
        free.sort(key=lambda rv, first=first: (rv.name not in ("nu", "sigma"), rv is first))
        orders.add(tuple(p.name for p in read_model(model, None, 100).parameters))
    assert len(orders) == 1
