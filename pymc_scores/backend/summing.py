"""Move whatever does not vary over both particles and rows out of a sum over rows.

Σᵢ wᵢ[c − (rᵢ/σ)²/2] takes six passes over a (particles, rows) array as PyMC writes it, and two as
c·Σw − (r² @ w)/2σ². A "column" varies over the particles only, a "row" over the rows only, and a "full"
array over both.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot, Sum


def factor_sums(graph: FunctionGraph) -> None:
    for node in reversed(graph.toposort()):
        better = _factored(graph, node) if node in graph.apply_nodes else None
        if better is not None and better.type.broadcastable == node.outputs[0].type.broadcastable:
            graph.replace(node.outputs[0], better, reason="factor_sums")


def _factored(graph: FunctionGraph, node: Apply) -> Variable | None:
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
        return pt.alloc(x.owner.inputs[0].sum(axis=1), x.owner.inputs[1])
    return _weighted(graph, x, None)[:, 0] if _scalar_op(x) else None


def _scalar_op(x: Variable) -> ps.ScalarOp | None:
    return x.owner.op.scalar_op if x.owner and isinstance(x.owner.op, Elemwise) and x.dtype == "float64" else None


def _is_column(x: Variable) -> bool:
    return x.type.broadcastable[1]


def _is_full(x: Variable) -> bool:
    return not any(x.type.broadcastable)


def _is_shifted_square(x: Variable) -> bool:
    """Whether x is a multiple of a square, plus rows and columns.

    Only then may its terms be summed apart. Those of a residual y − μ can be huge, and would cancel.
    """
    full = [v for v in x.owner.inputs if _is_full(v)] if _scalar_op(x) else []
    if isinstance(_scalar_op(x), ps.Add | ps.Sub | ps.Switch):
        return len(full) == 1 and _is_shifted_square(full[0])
    full = [factor for factor in _factors(x) if _is_full(factor)]
    if len(full) == 1:
        return full[0] is not x and _is_shifted_square(full[0])
    return len(full) == 2 and full[0] is full[1]


def _weighted(graph: FunctionGraph, x: Variable, weights: Variable | None) -> Variable:
    """x @ weights, where None stands for a column of ones."""
    op = _scalar_op(x)
    inputs = x.owner.inputs if x.owner else []
    if _is_column(x) and weights is not None:
        return x * weights.sum(axis=0, keepdims=True)
    splits = weights is not None and len(graph.clients.get(x, ())) == 1 and _is_shifted_square(x)
    if isinstance(op, ps.Add | ps.Sub) and splits:
        parts = [_weighted(graph, term, weights) for term in inputs]
        return parts[0] - parts[1] if isinstance(op, ps.Sub) else pt.add(*parts)
    if isinstance(op, ps.Switch) and splits and _is_column(inputs[0]):
        return pt.switch(inputs[0], *(_weighted(graph, branch, weights) for branch in inputs[1:]))

    factors = _factors(x) if _is_full(x) else [x]
    columns = [f for f in factors if _is_column(f)]
    full = [f for f in factors if _is_full(f)]
    if len(factors) == 1 or not full or len(full) > 2:
        return x.sum(axis=1, keepdims=True) if weights is None else pt.dot(x, weights)
    for row in (f for f in factors if not _is_column(f) and not _is_full(f)):
        weights = row.T if weights is None else row.T * weights
    if len(full) == 1:
        return pt.mul(*columns, _weighted(graph, full[0], weights))
    product = pt.sqr(full[0]) if full[0] is full[1] else full[0] * full[1]
    return pt.mul(*columns, product.sum(axis=1, keepdims=True) if weights is None else pt.dot(product, weights))


def _factors(x: Variable) -> list[Variable]:
    """Variables whose product is x."""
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
    return 2 * _factors(inputs[0]) if is_square or isinstance(op, ps.Sqr) else [x]
