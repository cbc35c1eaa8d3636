"""Rewritten graphs, sliced and batched, against the graph as it was written."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from pytensor.conditional import ifelse
from pytensor.graph.traversal import ancestors
from scipy import sparse, special

import pymc_scores as pms
from pymc_scores.backend.compiled import compile_function, evaluate
from pymc_scores.backend.graphs import frozen, simplified, vectorised
from pymc_scores.graph.slicing import Slicer

N, ROWS = 300, np.array([7, 0, 299, 7, 1, 150])
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 4)) * (RNG.random((N, 4)) < 0.4)
X[0], X[1] = 0, 1  # an empty row and a full one
BATCH = np.array([[1, 2, -1, 0.5], [-1, 0.3, 2, 1], [0.2, -2, 0.1, 3]])


def assert_sliced_and_batched(build, backend=None):
    theta, batch, rows = pt.dvector(shape=(4,)), pt.dmatrix(shape=(None, 4)), pt.lvector()
    whole = pt.sin(build(theta))
    oracle = pytensor.function([theta], whole[ROWS], mode="FAST_COMPILE")
    slopes = [[(oracle(b + h) - oracle(b - h)).sum() / 2e-6 for h in 1e-6 * np.eye(4)] for b in BATCH]
    expected = [[oracle(b) for b in BATCH], slopes]

    (graph,) = frozen([whole])
    part = Slicer(rows, N).take(simplified(graph))
    function = compile_function([batch, rows], vectorised([part, pt.grad(part.sum(), theta)], {theta: batch}), backend)
    for ours, theirs in zip(function(BATCH, ROWS), expected):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7)
    if backend is None:
        sizes = []
        function(BATCH, ROWS, watch=lambda a: sizes.append(np.size(a)))
        assert max(sizes) < N
        np.testing.assert_allclose(evaluate([whole], {theta: BATCH[0]})[0][ROWS], expected[0][0])
        unsimplified = evaluate(vectorised([whole], {theta: batch}), {batch: BATCH})[0]
        np.testing.assert_allclose(unsimplified[:, ROWS], expected[0], atol=1e-12)


PRODUCTS = {
    "vector": lambda S, b: ps.dot(S, b),
    "column": lambda S, b: ps.structured_dot(S, b[:, None])[:, 0],
    "matrix": lambda S, b: ps.structured_dot(S, pt.stack([b, b**2], 1)),
    "vector on the left": lambda S, b: ps.dot(b, S.T),
    "row on the left": lambda S, b: ps.structured_dot(b[None], S.T)[0],
    "through toarray": lambda S, b: pt.dot(S.toarray(), b),
    "scaled": lambda S, b: ps.dot(S * b[0], b),
    "scaled entry by entry": lambda S, b: ps.dot(S * X, b),
    "scaled by column": lambda S, b: ps.dot(S * b, b),
}


@pytest.mark.parametrize("held", [ps.as_sparse_variable, pytensor.shared])
@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("name", PRODUCTS)
def test_sparse_products(name, form, held):
    assert_sliced_and_batched(lambda b: PRODUCTS[name](held(form(X)), b))


@pytest.mark.parametrize("matrix", [np.eye(4, dtype=int)[np.arange(N) % 4], np.eye(N, 4), np.zeros((N, 4))])
def test_indicator_matrices(matrix):
    assert_sliced_and_batched(lambda b: ps.dot(sparse.csr_matrix(matrix), b) + b[0])


def test_sparse_products_on_other_backends():
    assert_sliced_and_batched(lambda b: ps.dot(sparse.csr_matrix(X), b), "numba")
    with pytest.raises(pms.ScoreError, match="backend='jax' cannot compile"):  # the rows decide an array's length
        assert_sliced_and_batched(lambda b: ps.dot(sparse.csr_matrix(X), b), "jax")


def test_a_large_matrix_stays_sparse():
    size, v = 200_000, pt.dvector()
    hub = sparse.vstack([np.ones((1, size)), sparse.eye(size - 1, size)], "csr")
    graph = simplified(ps.dot(hub, v))
    assert max(np.size(a.data) for a in ancestors([graph]) if hasattr(a, "data")) < 2 * size
    np.testing.assert_allclose(evaluate([graph], {v: np.arange(size)})[0], hub @ np.arange(size))


def test_a_sparse_product_of_the_wrong_shape_is_refused():
    v = pt.dvector()
    with pytest.raises(AssertionError, match="shape"):
        evaluate([simplified(ps.dot(sparse.csr_matrix(X), v))], {v: np.ones(5)})


TARGETS = RNG.integers(-N, N, 2 * N)
OTHERS = {
    "ifelse of scalars": lambda b: ifelse(b[0] > 0, b[1], 2 * b[2]) * X[:, 0],
    "ifelse of rows": lambda b: ifelse(b[0] > 0, X @ b, pt.exp(X @ b)),
    "ifelse of lists": lambda b: pt.mul(*ifelse(b[1] > 0, [b[0], X @ b], [b[2], -X @ b])),
    "ifelse on a constant": lambda b: ifelse(pt.constant(2) < 1, b[0] * b[1], b[2]) * X[:, 0],
    "a sparse product within each row": lambda b: ps.dot(X * b, sparse.csr_matrix(X[1:5])),
    "sums by group": lambda b: (X @ b)[TARGETS].inc(np.tile(X, (2, 1)) @ b**2),
    "counts by group": lambda b: (X @ b)[TARGETS].inc(b[0]),
    "a column of a slice": lambda b: (X * b)[:, 1:][:, 0],
}


@pytest.mark.parametrize("name", OTHERS)
def test_branches_and_scatters(name):
    assert_sliced_and_batched(OTHERS[name])


def test_a_logistic_regression_computes_one_term():
    x, y = pt.dvector(shape=(8,)), np.arange(8) % 2
    graph, logits = simplified(pm.logp(pm.Bernoulli.dist(logit_p=x), y)), np.repeat([-800, -1, 0.5, 800], 2)
    assert sum(v.owner.op == pt.softplus for v in ancestors([graph]) if v.owner) == 1
    value, slope = compile_function([x], [graph, pt.grad(graph.sum(), x)])(logits)
    np.testing.assert_allclose(value, special.log_expit(logits * (2 * y - 1)))
    np.testing.assert_allclose(slope, y - special.expit(logits))


def test_a_model_scores_as_its_dense_twin():
    y, scores = np.random.default_rng(1).normal(size=40), []
    for form, times, choose in [(sparse.csc_matrix, ps.dot, ifelse), (np.asarray, pt.dot, pt.switch)]:
        with pm.Model() as model:
            a = pm.Normal("a")
            b = pm.Normal("b", times(form(np.eye(4)), a * np.ones(4)), choose(a > 0, 1 + a**2, 1 + 2 * a**2))
            pm.Normal("y", pm.Deterministic("mean", times(form(X[:40]), b)), choose(a > 0, 1 + a, 1 - a), observed=y)
        scores.append(pms.prequential_score(model, cores=1, progressbar=False, random_seed=1))
    assert scores[0].score == pytest.approx(scores[1].score, abs=4 * np.hypot(scores[0].mcse, scores[1].mcse))
