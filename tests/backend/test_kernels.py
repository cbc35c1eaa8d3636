"""Each kernel against PyTensor's own Python implementation, on generated inputs."""

import itertools
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.dist_math import check_parameters
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg import cholesky, solve, solve_triangular

from pymc_scores.backend.compiled import compile_function, evaluate
from pymc_scores.backend.graphs import vectorised
from pymc_scores.backend.interpreter import NumPyFunction

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EDGES = [0.0, 1.0, -1.0, 2.0, 0.5, 1e-20, -1e-20, 40.0, -40.0, 800.0, -800.0, np.inf, -np.inf, np.nan]


@pytest.fixture(autouse=True)
def nothing_is_compiled():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def symbols(arrays):
    return [pt.tensor(dtype=a.dtype, shape=[1 if n == 1 else None for n in a.shape]) for a in arrays]


def by_pytensor(inputs, outputs):
    return pytensor.function(inputs, outputs, mode=pytensor.Mode("py", None), on_unused_input="ignore")


def assert_same(build, *arrays, batched=(), rtol=1e-11, atol=1e-300):
    """The inputs at the positions `batched` have a leading batch axis."""
    arrays = [np.array(a) for a in arrays]
    inputs = symbols(arrays)
    cores = [v[0].type() if i in batched else v for i, v in enumerate(inputs)]
    outputs = build(*cores)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    outputs = vectorize_graph(outputs, {cores[i]: inputs[i] for i in batched}) if batched else outputs
    expected = by_pytensor(inputs, outputs)(*arrays)
    for a in arrays:
        a.flags.writeable = False
    for ours, theirs in zip(NumPyFunction(inputs, outputs)(*arrays), expected, strict=True):
        tolerance = {"rtol": 2e-5, "atol": 1e-30} if theirs.dtype == "float32" else {"rtol": rtol, "atol": atol}
        np.testing.assert_allclose(ours, theirs, **tolerance, strict=True)


def draw(*shape, dtype="float64"):
    x = np.random.default_rng([len(shape), *shape]).normal(0, 2, shape)
    return (x > 0) if dtype == "bool" else np.asarray(np.abs(x) if dtype[0] == "u" else x).astype(dtype)


UNARY = "abs neg sign exp expm1 log log1p sqrt sqr reciprocal sin arctan tanh floor isnan isinf identity"
SPECIAL = "sigmoid softplus log1mexp gammaln psi tri_gamma erf erfc erfcx i0"


@pytest.mark.parametrize("name", f"{UNARY} {SPECIAL}".split())
def test_functions_of_one_argument(name):
    function = getattr(pt, name)
    for x in (EDGES, draw(), draw(0, 3), draw(40, 30), draw(7, dtype="float32"), draw(7, dtype="int64") * 2 + 1):
        assert_same(function, x)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "true_div", "maximum", "minimum", "lt", "ge", "eq", "second"])
def test_types_and_broadcasting(name):
    function = getattr(pt, name)
    assert_same(function, np.array(EDGES)[:, None], EDGES)
    for one, other in itertools.product(["float64", "float32", "int64", "int8", "uint8"], ["float32", "int8", "bool"]):
        assert_same(function, draw(3, 1, dtype=one), draw(4, dtype=other))


@pytest.mark.parametrize("exponent", [2, 2.0, 1, 0, -1.0, 0.5, 3, -2.5])
def test_powers(exponent):
    for x in (draw(3, 4), draw(5, dtype="float32"), np.array(EDGES)):
        assert_same(lambda x: x**exponent, x)
        assert_same(pt.pow, x, np.full(x.shape[-1], exponent))


@pytest.mark.parametrize("name", ["clip", "switch", "add", "mul"])
def test_functions_of_three_arguments(name):
    edges = np.array([0.0, 1.0, -2.0, np.inf, -np.inf, np.nan])
    assert_same(getattr(pt, name), edges[:, None, None], edges[:, None], edges)
    for first in (draw(3, 1), np.zeros((3, 1)), np.ones((3, 1), bool)):
        assert_same(getattr(pt, name), first, draw(4, dtype="int8"), draw())


def test_a_short_last_axis():
    assert_same(lambda x, y: pt.exp(pt.specify_shape(x, (None, None, 2)) * y).sum(-1), draw(5, 4, 2), draw(4, 2))


@pytest.mark.parametrize("build", [lambda a, x: pt.gammaln(a + x), lambda a, x: pt.psi(a + x), pt.gammainc])
def test_repeated_columns(build):
    a, x = np.abs(draw(9, 1)) + np.arange(500) % 2, 3.0 - np.arange(500) % 3
    assert_same(build, a[:, :1], x)
    assert_same(build, a, x)  # some columns that differ have the same sum
    assert_same(build, a[..., None], np.column_stack([x, x[::-1]]))
    a[5, 400] += 1  # the first particle is then no guide to the others
    assert_same(build, a, 2 * x)


LOOPS = {
    "gammainc": lambda a, x: pt.gammainc(a, x),
    "gammaincc": lambda a, x: pt.gammaincc(a, x),
    "betainc": lambda a, x: pt.betainc(a, 1 + a**2, x / 40),
    "hyp2f1": lambda a, x: pt.hyp2f1(a, 0.5, 1 + a, x / 70),
}


@pytest.mark.parametrize("name", LOOPS)
def test_derivatives_that_loop(name):
    def slope(a, x):
        return pt.grad(LOOPS[name](a, x).sum(), a)

    a, x = np.meshgrid([0.1, 1, 4.5, 30, -1], [0, 1e-9, 0.5, 1, 3, 35, -1])
    assert_same(slope, a, x, rtol=1e-9)
    assert_same(slope, 2.0, 3.0, rtol=1e-9)


def test_loops_with_repeated_columns_and_nan():
    a, x = pt.dmatrices("a", "x")
    shapes, points = np.meshgrid(np.linspace(0.5, 9, 40), np.arange(1, 101) % 5 + 0.5, indexing="ij")
    slope = pt.grad(pt.gammainc(a, x).sum(), a)
    expected = np.tile(by_pytensor([a, x], slope)(shapes[:, :5], points[:, :5]), 20)
    np.testing.assert_allclose(NumPyFunction([a, x], [slope])(shapes, points)[0], expected, rtol=1e-9)
    shapes[3], expected[3] = np.nan, np.nan
    np.testing.assert_allclose(NumPyFunction([a, x], [slope])(shapes, points)[0], expected, rtol=1e-9)


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "all", "any"])
def test_reductions(name):
    gaps = np.where(draw(4, 3, 2) > 2, np.nan, draw(4, 3, 2))
    arrays = [gaps, gaps.T, draw(2, 3, 20), draw(2, 3, 1), draw(2, 3, 4, dtype="bool"), draw(2, 3, 4, dtype="int8")]
    for x, axis in itertools.product(arrays, [None, 0, -1, (0, 2)]):
        assert_same(lambda x, axis=axis: getattr(pt, name)(x, axis=axis), x)


INDEX = np.array([2, 0, -1, 2, 1])
SHAPING = {
    "transpose": lambda x: x.dimshuffle(1, "x", 0),
    "drop an axis": lambda x: x[:1].sum(0, keepdims=True).dimshuffle(1),
    "reshape": lambda x: x.T.reshape((2, -1)),
    "shape": lambda x: x.shape,
    "alloc": lambda x: pt.alloc(x[0], 2, x.shape[0], 3),
    "cast": lambda x: x.astype("int32"),
    "slices": lambda x: [x[1:, ::-2], x[-1, 0], x[: x.shape[1]]],
    "lookups": lambda x: [x[INDEX], x[:, INDEX], x[1:, INDEX], x[INDEX, INDEX], x[:, INDEX[:4].reshape(2, 2)]],
    "a block": lambda x: x[INDEX[:, None], INDEX[:3]],
    "unsigned lookup": lambda x: [x[np.abs(INDEX).astype(dtype)] for dtype in ("uint8", "uint64")],
    "mask": lambda x: x[np.array([True, False, True, True])],
    "scatters": lambda x: [x[INDEX].inc(x[0]), x[:, INDEX].inc(x[:, INDEX] ** 2), x[0][INDEX].inc(1), x[INDEX].set(1)],
    "scatters on two axes": lambda x: [x[INDEX, INDEX].inc(2), x[INDEX, 1].inc(x[INDEX, 0]), x[INDEX[:0]].inc(1)],
    "scatters by a table": lambda x: [
        x[INDEX[:, None], INDEX].inc(x[0, 0]),
        x[INDEX[:4].reshape(2, 2)].inc(x[0]),
    ],
    "writes": lambda x: [x[1:3].inc(x[0]), x[1, 2].set(x[0, 0]), x[::2, 1].set(7), x[:, :1].inc(x[0, 1])],
    "joins": lambda x: [pt.join(0, x, np.ones((2, 3))), pt.join(-1, x, 2 * x), pt.stack([x[0, 0], 1.0])],
    "splits": lambda x: [*pt.split(x, [1, 3], n_splits=2), *pt.split(x, [2, 0, 1], n_splits=3, axis=-1)],
    "products": lambda x: [x @ x.T, x @ draw(3), draw(2, 4) @ x, draw(4) @ x, draw(2, 3) @ x[0], x[0] @ x[1]],
    "diagonals": lambda x: [pt.diag(x[0]), pt.diag(x), pt.tril(x)],
    "a batched solve": lambda x: solve_triangular(x[:3] + 9 * np.eye(3), x, lower=True, b_ndim=1),
    "inner graphs": lambda x: [pt.special.softmax(x, axis=0), pt.logsumexp(x, axis=1), pt.special.xlogy(x, x**2)],
}


@pytest.mark.parametrize("name", SHAPING)
def test_shaping_alone_and_in_a_batch(name):
    assert_same(SHAPING[name], draw(4, 3))
    assert_same(SHAPING[name], draw(5, 4, 3), batched=[0])


@pytest.mark.parametrize("shape", [(4, 3), (None, None)])
@pytest.mark.parametrize("name", SHAPING)
def test_a_compiled_batch_equals_its_members(name, shape):
    x, batch = pt.dmatrix(shape=shape), pt.dtensor3(shape=(None, *shape))
    outputs = SHAPING[name](x)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    outputs.append(pt.grad(sum(pt.sin(v).sum() for v in [*outputs, x]), x))
    expected = zip(*map(by_pytensor([x], outputs), draw(5, 4, 3)))
    for ours, theirs in zip(compile_function([batch], vectorised(outputs, {x: batch}))(draw(5, 4, 3)), expected):
        np.testing.assert_allclose(np.broadcast_to(ours, np.shape(theirs)), theirs, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("size", [1, 2, 3, 15])
def test_cholesky(lower, size):
    root = draw(6, size, size)
    a = root @ root.mT + np.eye(size)
    a += 0.1 * (np.triu(root, 1) if lower else np.tril(root, -1))  # the other triangle is never read
    assert_same(lambda a: cholesky(a, lower=lower), a, batched=[0], rtol=1e-9)
    a[2, -1, -1] = -1
    assert_same(lambda a: cholesky(a, lower=lower), a, batched=[0], rtol=1e-9)


@pytest.mark.parametrize(("lower", "unit"), list(itertools.product([True, False], repeat=2)))
@pytest.mark.parametrize("size", [3, 15])
def test_triangular_solves(lower, unit, size):
    def solved(a, b):
        return solve_triangular(a, b, lower=lower, unit_diagonal=unit, b_ndim=b.ndim)

    a = draw(4, size, size) / size + 2 * np.eye(size)
    a[1, 1, 1] = 0
    for columns in ((), (2,)):
        assert_same(solved, a, draw(4, size, *columns), batched=[0, 1], rtol=1e-9)
        assert_same(solved, a, draw(size, *columns), batched=[0], rtol=1e-9)
        assert_same(solved, a[0], draw(70, size, *columns), batched=[1], rtol=1e-9)


@pytest.mark.parametrize(("kind", "lower"), [("gen", False), ("sym", False), ("sym", True)])
def test_other_solves(kind, lower):
    def solved(a, b):
        return solve(a, b, assume_a=kind, lower=lower, b_ndim=b.ndim)

    a = draw(4, 3, 3)
    assert_same(solved, a, draw(3), batched=[0], rtol=1e-9)
    assert_same(solved, a[0], draw(3, 3, 2), batched=[1], rtol=1e-9)
    a[1] = 1
    assert_same(solved, a, 1 + a**2, batched=[0, 1], rtol=1e-9)


def test_an_inner_graph_in_a_batch():
    a, b = pt.dscalars("a", "b")
    op = Blockwise(OpFromGraph([a, b], [check_parameters(a * b, a > 0), 2 * b]), "(),()->(),()")
    checked, ignoring = evaluate(op(np.array([1.0, -1.0, 2.0]), np.array(3.0)))
    np.testing.assert_array_equal(checked, [3, -np.inf, 6])
    np.testing.assert_array_equal(ignoring, np.full(3, 6.0), strict=True)


INVALID = {
    "specify_shape": lambda one, three: pt.specify_shape(three, 2),
    "elementwise": lambda one, three: one + three,
    "switch": lambda one, three: pt.switch(one > 0, three, 0),
    "alloc": lambda one, three: pt.alloc(one, 3),
    "scatter": lambda one, three: three[[0, 1]].inc(one),
    "scatter of rows": lambda one, three: pt.outer(three, three)[[0, 1]].inc(one),
    "batch": lambda one, three: one[:, None, None] @ three[:, None, None],
    "split": lambda one, three: Blockwise(pt.basic.Split(2, 0), "(n),(k)->(a),(b)")(three[None], [[1, 1]])[0],
    "index": lambda one, three: three[[0, 3]],
}


@pytest.mark.parametrize("name", INVALID)
def test_what_pytensor_refuses_is_refused(name):
    inputs = pt.dvectors("one", "three")
    outputs = [INVALID[name](*inputs)]
    with pytest.raises((AssertionError, ValueError, IndexError)) as theirs:
        by_pytensor(inputs, outputs)(np.ones(1), np.ones(3))
    with pytest.raises(theirs.type):
        NumPyFunction(inputs, outputs)(np.ones(1), np.ones(3))


def test_a_function_survives_pruning_and_pickling():
    x = pt.dmatrix("x")
    function = NumPyFunction([x], [pt.exp(x).sum(1), pt.special.softmax(pt.exp(x), axis=1)])
    pruned = pickle.loads(pickle.dumps(function.pruned()))
    np.testing.assert_allclose(pruned(draw(3, 4)), [np.exp(draw(3, 4)).sum(1)])
    assert len(pruned.calls) < len(function.calls)
