"""Whole functions: every backend, and the accuracy of rearranged sums."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_scores import ScoreError
from pymc_scores.backend.compiled import BACKENDS, compile_function, given
from pymc_scores.backend.graphs import vectorised

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_gives_the_density_and_its_gradient(backend):
    y, sigma, batch = RNG.normal(size=20), pt.dscalar("sigma"), pt.dvector("batch")
    logp = pm.logp(pm.Normal.dist(0, sigma), y).sum()
    function = compile_function([batch], vectorised([logp, pt.grad(logp, sigma)], {sigma: batch}), backend)
    value, slope = function(np.array([2.0, -1.0]))
    np.testing.assert_allclose(value, [stats.norm.logpdf(y, 0, 2).sum(), -np.inf])
    assert slope[0] == pytest.approx(y @ y / 8 - 10)


def test_an_unknown_backend_is_refused():
    with pytest.raises(ScoreError, match="backend='C' is unknown"):
        compile_function([], [pt.constant(1.0)], "C")


TERMS = {
    "residual": lambda y, mu, s: y - mu,
    "scaled residual": lambda y, mu, s: (mu - y) / s - s,
    "looked-up residual": lambda y, mu, s: mu[:, np.zeros(500, int)] - y,
    "square": lambda y, mu, s: -(((y - mu) / s) ** 2) / 2 - s,
    "product": lambda y, mu, s: (y - mu) * (y - mu + s) * s,
}


@pytest.mark.parametrize("offset", [0, 1e12])
@pytest.mark.parametrize("name", TERMS)
def test_sums_keep_their_accuracy(name, offset):
    y, weights = offset + RNG.normal(size=(1, 500)), RNG.random((500, 1))
    arrays = [y, offset + RNG.normal(size=(4, 1)), 1 + RNG.random((4, 1)), weights]
    inputs = [pt.drow(), pt.dcol(), pt.dcol(), pt.dcol()]
    for total in (lambda terms, w: terms @ w, lambda terms, w: terms.sum(axis=1)):
        function = compile_function(inputs, [total(TERMS[name](*inputs[:3]), inputs[3])])
        np.testing.assert_allclose(function(*arrays)[0], total(TERMS[name](*arrays[:3]), weights), rtol=1e-10)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("but", [0, 1])
def test_a_function_with_arguments_given_can_be_called_again(backend, but):
    x, y = pt.dvector(shape=(3,)), pt.dvector(shape=(3,))
    function = compile_function([x, y], [pt.exp(x)[0].inc(x[1])[1].inc(y[2])[2].inc(1), x * 2], backend, stable=True)
    arguments = [np.arange(3.0), np.ones(3)]
    partly = given(function, *arguments, but=but)
    for arguments[but] in np.random.default_rng(0).normal(size=(3, 3)):
        a, b = arguments
        np.testing.assert_allclose(partly(arguments[but]), [np.exp(a) + np.array([a[1], b[2], 1]), 2 * a])
