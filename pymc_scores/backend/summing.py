"""Speed up the sum of a log likelihood over the observations, by moving factors and terms out of the sum.

The graphs here work on matrices with shape (particles, observations), where a particle is one parameter vector. As PyMC
writes it, Σᵢ wᵢ[c − (rᵢ/σ)²/2] takes six passes over such a matrix. Written as c·Σw − (r² @ w)/2σ², it takes two.

Each variable is one of three kinds. A "column", such as σ, has shape (particles, 1), or is a single number. A "row",
such as the data, has shape (1, observations). A "full" variable, such as the residual r, varies over both axes. Columns
can leave the sum, and rows can be merged into the weights w.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot, Sum


def factor_sums(graph: FunctionGraph) -> None:
    """Rewrite the graph in place, so that each sum over the observations does less work on full matrices."""
    for node in reversed(graph.toposort()):
        if node not in graph.apply_nodes:  # An earlier replacement has removed it.
            continue
        better = _factored(graph, node)
        if better is not None and better.type.broadcastable == node.outputs[0].type.broadcastable:
            graph.replace(node.outputs[0], better, reason="factor_sums")


def _factored(graph: FunctionGraph, node: Apply) -> Variable | None:
    """A cheaper form of the node's output, if it is `x.sum(axis=1)` or `x @ weights` for a full x. Otherwise None."""
    if not isinstance(node.op, Dot | Sum) or node.outputs[0].dtype != "float64":
        return None
    x = node.inputs[0]
    if x.type.broadcastable != (False, False) or x.owner is None:
        return None
    if isinstance(node.op, Dot):
        return _weighted(graph, x, node.inputs[1]) if _scalar_op(x) else None
    if node.op.axis != (1,):
        return None
    if isinstance(x.owner.op, Alloc) and x.owner.inputs[0].type.broadcastable == (True, False):
        # The same row is repeated for every particle, so it is summed once.
        row, n_particles, _ = x.owner.inputs
        return pt.alloc(row.sum(axis=1), n_particles)
    return _weighted(graph, x, weights=None)[:, 0] if _scalar_op(x) else None


def _scalar_op(x: Variable) -> ps.ScalarOp | None:
    """The elementwise operation that gives x, or None if there is none or x is not float64."""
    return x.owner.op.scalar_op if x.owner and isinstance(x.owner.op, Elemwise) and x.dtype == "float64" else None


def _is_column(x: Variable) -> bool:
    return x.type.broadcastable[1]


def _is_full(x: Variable) -> bool:
    return not any(x.type.broadcastable)


def _is_shifted_square(x: Variable) -> bool:
    """Whether x is a multiple of the square of a full variable, plus rows and columns.

    Only then is it safe to sum the terms of x separately. The terms of a residual y − μ, by contrast, can be huge, so
    that their separate sums would cancel and lose their digits.
    """
    if isinstance(_scalar_op(x), ps.Add | ps.Sub | ps.Switch):
        full = [v for v in x.owner.inputs if _is_full(v)]
        return len(full) == 1 and _is_shifted_square(full[0])
    full = [factor for factor in _factors(x) if _is_full(factor)]
    if len(full) == 1:
        return full[0] is not x and _is_shifted_square(full[0])
    return len(full) == 2 and full[0] is full[1]


def _weighted(graph: FunctionGraph, x: Variable, weights: Variable | None) -> Variable:
    """The product x @ weights, rearranged to be cheap. `weights` has a row for each observation, or is None for 1s."""
    op = _scalar_op(x)
    inputs = x.owner.inputs if x.owner else []
    if _is_column(x) and weights is not None:
        return x * weights.sum(axis=0, keepdims=True)
    # If something else reads x, it has to be computed anyway, and splitting it would only add work.
    has_one_reader = len(graph.clients.get(x, ())) == 1
    splits = weights is not None and has_one_reader and _is_shifted_square(x)
    if isinstance(op, ps.Add | ps.Sub) and splits:
        parts = [_weighted(graph, term, weights) for term in inputs]
        return parts[0] - parts[1] if isinstance(op, ps.Sub) else pt.add(*parts)
    if isinstance(op, ps.Switch) and splits and _is_column(inputs[0]):
        return pt.switch(inputs[0], *(_weighted(graph, branch, weights) for branch in inputs[1:]))

    factors = _factors(x) if _is_full(x) else [x]
    columns = [f for f in factors if _is_column(f)]
    rows = [f for f in factors if not _is_column(f) and not _is_full(f)]
    full = [f for f in factors if _is_full(f)]
    if len(factors) == 1 or not full or len(full) > 2:
        return _plain_product(x, weights)
    for row in rows:
        weights = row.T if weights is None else row.T * weights
    if len(full) == 1:
        return pt.mul(*columns, _weighted(graph, full[0], weights))
    product = pt.sqr(full[0]) if full[0] is full[1] else full[0] * full[1]
    return pt.mul(*columns, _plain_product(product, weights))


def _plain_product(x: Variable, weights: Variable | None) -> Variable:
    """The product x @ weights as it stands, where None means a column of ones."""
    return x.sum(axis=1, keepdims=True) if weights is None else pt.dot(x, weights)


def _factors(x: Variable) -> list[Variable]:
    """A list of variables whose product is x. Only full variables are broken down, and a square gives each twice."""
    op = _scalar_op(x)
    inputs = x.owner.inputs if x.owner else []
    if not _is_full(x):
        return [x.astype("float64")]
    if isinstance(op, ps.Mul):
        return [factor for term in inputs for factor in _factors(term)]
    if isinstance(op, ps.Neg):
        return [pt.constant([[-1.0]]), *_factors(inputs[0])]
    if isinstance(op, ps.TrueDiv) and not _is_full(inputs[1]):
        return [*_factors(inputs[0]), 1 / inputs[1].astype("float64")]
    is_square = isinstance(op, ps.Pow) and isinstance(inputs[1], Constant) and (inputs[1].data == 2).all()
    if is_square or isinstance(op, ps.Sqr):
        of_base = _factors(inputs[0])
        return [*of_base, *of_base]
    return [x]
