"""The compiled filters against dense linear algebra, enumeration and finite differences."""

from itertools import product

import numpy as np
import pytensor
import pytest
from filelock import FileLock, Timeout
from scipy import special, stats

from pymc_scores.marginalise import recursions

TIMES, WEIGHTS = np.array([1, 2, 2, 5, 6]), np.array([0.0, 1, 1, 1, 0.3])


def assert_gradients(function, floats, rest, symmetric=()):
    rng, results = np.random.default_rng(1), function(*floats, *rest)
    for i, x in enumerate(floats):
        step = rng.normal(size=x.shape) * 1e-6
        step = step + step.mT if i in symmetric else step
        up, down = (function(*floats[:i], x + s, *floats[i + 1 :], *rest)[0] for s in (step, -step))
        assert (results[1 + i] * step).sum() == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-13)


def test_no_other_process_can_compile_a_filter_at_the_same_time(monkeypatch):
    def compile_and_try_the_lock(function):
        with pytest.raises(Timeout):
            FileLock(pytensor.config.compiledir / ".lock").acquire(timeout=0)
        return function

    monkeypatch.setattr(recursions, "guvectorize", lambda *_, **__: compile_and_try_the_lock)
    assert recursions._gufunc("(t)->()", integers=())(sum)([1, 2]) == 3


def test_kalman():
    rng = np.random.default_rng(0)
    y, Z, H = rng.normal(size=5), rng.normal(size=(5, 2)), rng.uniform(0.5, 1, 5)
    T, c, R = rng.normal(size=(3, 2, 2)) / 2, rng.normal(size=(3, 2)), rng.normal(size=(3, 2, 2))
    level, loadings, states = np.zeros(2), np.zeros((2, 14)), []
    for t in range(7):
        level, loadings = T[s := min(t, 2)] @ level + c[s], T[s] @ loadings
        loadings[:, 2 * t : 2 * t + 2] = R[s]
        states.append((level, loadings))
    mean, root = (np.array([z @ states[t][k] for z, t in zip(Z, TIMES)]) for k in (0, 1))
    covariance = root @ root.T + np.diag(H)
    evidence = [0, *(stats.multivariate_normal.logpdf(y[:t], mean[:t], covariance[:t, :t]) for t in range(1, 6))]
    floats = [y, Z, H, T, c, R @ R.mT]
    total, *_, predicted, variance = recursions.kalman(*floats, WEIGHTS, TIMES)
    assert total == pytest.approx(WEIGHTS @ np.diff(evidence))
    np.testing.assert_allclose(stats.norm.logpdf(y, predicted, np.sqrt(variance)), np.diff(evidence))
    assert_gradients(recursions.kalman, floats, [WEIGHTS, TIMES], symmetric=[5])


def test_markov():
    rng = np.random.default_rng(0)
    logp, initial, P = rng.normal(size=(5, 3)), rng.dirichlet(np.ones(3)), rng.dirichlet(np.ones(3), 3)
    paths = np.array(list(product(range(3), repeat=7)))
    prior = np.log(initial[paths[:, 0]] * P[paths[:, :-1], paths[:, 1:]].prod(axis=1))
    steps = np.diff(special.logsumexp(prior[:, None] + logp[np.arange(5), paths[:, TIMES]].cumsum(1), 0), prepend=0)
    assert recursions.markov(logp, initial, P, WEIGHTS, TIMES)[0] == pytest.approx(WEIGHTS @ steps)
    predicted = recursions.markov(logp, initial, P, 0 * WEIGHTS, TIMES)[-1]
    np.testing.assert_allclose(special.logsumexp(predicted + logp, axis=1), steps)
    assert_gradients(recursions.markov, [logp, initial, P], [WEIGHTS, TIMES])


@pytest.mark.parametrize("size", [1, 100, 2000])  # a state that has underflowed may come back
def test_mixture(size):
    rng, groups, rows = np.random.default_rng(0), np.array([1, 0, 1, 1, 0]), np.array([4, 2, 0, 1, 3])
    logp, prior, classes = size * rng.normal(size=(5, 3)), np.log([0.1, 0.2, 0.3, 0.4]), rng.integers(3, size=(5, 4))
    each, steps = np.take_along_axis(logp, classes[rows], axis=1), np.zeros(5)
    order = groups.argsort(kind="stable")
    for own in (groups == 0, groups == 1):
        steps[own] = np.diff(special.logsumexp(prior + each[own].cumsum(axis=0), axis=1), prepend=0)
    assert recursions.mixture(logp, prior, WEIGHTS, rows, groups, order, classes)[0] == pytest.approx(WEIGHTS @ steps)
    with np.errstate(all="ignore"):
        predicted = recursions.mixture(logp, prior, 0 * WEIGHTS, rows, groups, order, classes)[-1]
    np.testing.assert_allclose(special.logsumexp(predicted + logp, axis=1), steps)
    if size == 1:
        assert_gradients(recursions.mixture, [logp, prior], [WEIGHTS, rows, groups, order, classes])


@pytest.mark.parametrize("rows", [[0, 1, 3, 4, 6], [4, 1, 0, 6, 3]])
@pytest.mark.parametrize("extreme", [0, -2000, -1e30, -np.inf])
def test_switchpoint(rows, extreme):
    rng, rows, firsts = np.random.default_rng(0), np.array(rows), np.array([3, 0, 2, 7, 3, 5])
    logp, prior = rng.normal(size=(5, 2)), np.log(rng.dirichlet(np.ones(6)))
    logp[1, 1] += extreme
    each = np.take_along_axis(logp, (rows[:, None] >= firsts).astype(int), axis=1)
    steps = np.diff(special.logsumexp(prior + each.cumsum(axis=0), axis=1), prepend=0)
    with np.errstate(all="ignore"):
        assert recursions.switchpoint(logp, prior, WEIGHTS, rows, firsts)[0] == pytest.approx(WEIGHTS @ steps)
        predicted = recursions.switchpoint(logp, prior, 0 * WEIGHTS, rows, firsts)[-1]
        np.testing.assert_allclose(special.logsumexp(predicted + logp, axis=1), steps)
        assert_gradients(recursions.switchpoint, [logp, prior], [WEIGHTS, rows, firsts])
