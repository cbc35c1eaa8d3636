"""What the operations of a graph do to a value that passes through them."""

from collections.abc import Iterable, Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import Erf, Erfc, Erfcx, Sigmoid, Softplus
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape, Shape_i

_SMOOTH = (
    *(ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Sqr, ps.Identity, ps.Second, ps.Exp, ps.Expm1),
    *(ps.Sin, ps.Cos, ps.Sinh, ps.Cosh, ps.Tanh, ps.ArcTan, ps.ArcSinh, Erf, Erfc, Erfcx, Sigmoid, Softplus),
)
_BROKEN = (ps.Abs, ps.Sign, ps.Clip, ps.Floor, ps.Ceil, ps.Maximum, ps.Minimum, ps.basic.LogicalComparison)
_SELECTIONS = ("Max", "Min", "Argmax", "SortOp", "ArgSortOp", "Scan", "OpFromGraph", "IfElse")
MATRIX_FUNCTIONS = ("Det", "SLogDet", "Cholesky", "Eigh", "Eigvalsh", "MatrixInverse")


def operation(node: Apply) -> Op:
    """What a node does to each element or core block."""
    op = node.op
    return op.scalar_op if isinstance(op, Elemwise) else op.core_op if isinstance(op, Blockwise) else op


def read_inputs(node: Apply) -> list[Variable]:
    """The inputs whose values, and not merely whose shapes, reach the output."""
    op = operation(node)
    if isinstance(op, Shape | Shape_i):
        return []
    if isinstance(op, CheckAndRaise):
        return node.inputs[:1]
    return node.inputs[1:] if isinstance(op, ps.Second) else node.inputs


def dependents(output: Variable, *sources: Variable) -> set[Variable]:
    """The variables on the way to `output` that change with the values of `sources`."""
    found = set(sources)
    for node in toposort([output], blockers=sources):
        if not found.isdisjoint(read_inputs(node)):
            found.update(node.outputs)
    return found


def depends_on(outputs: Iterable[Variable], *inputs: Variable) -> bool:
    return not set(inputs).isdisjoint(ancestors(outputs))


def has_break(outputs: Sequence[Variable], value: Variable) -> bool:
    """Whether `value` passes through an operation with a kink or a jump."""
    moving = (v for output in outputs for v in dependents(output, value))
    return any(v.owner and isinstance(operation(v.owner), _BROKEN) for v in moving)


def may_be_rough(output: Variable, value: Variable) -> bool:
    """Whether `value` passes through any operation that is not smooth on the whole real line."""
    moving = {value}
    for node in toposort([output], blockers=[value]):
        # A determinant of the data marks the edge of a matrix's support, where its density dies away.
        if moving.isdisjoint(read_inputs(node)) or type(operation(node)).__name__ in MATRIX_FUNCTIONS:
            continue
        moving.update(node.outputs)
        if not _is_smooth(node, moving):
            return True
    return False


def _is_smooth(node: Apply, moving: set[TensorVariable]) -> bool:
    op = operation(node)
    if not isinstance(node.op, Elemwise):
        return type(op).__name__ not in _SELECTIONS
    if isinstance(op, ps.Pow):
        exponent = node.inputs[1]
        while exponent.owner and isinstance(exponent.owner.op, DimShuffle):
            exponent = exponent.owner.inputs[0]
        return isinstance(exponent, Constant) and bool(np.all((exponent.data % 1 == 0) & (exponent.data >= 0)))
    if isinstance(op, ps.TrueDiv) and node.inputs[1] not in moving:
        return True
    if isinstance(op, ps.Cast):
        return node.outputs[0].dtype.startswith("float")
    return isinstance(op, _SMOOTH)


def predictors(graphs: Sequence[Variable], n_rows: int) -> list[np.ndarray]:
    """The constant vectors and matrices with an entry for each row."""
    arrays = (v.data for v in graph_inputs(graphs) if isinstance(v, Constant) and isinstance(v.data, np.ndarray))
    return [a if len(a) == n_rows else a.T for a in arrays if a.ndim in (1, 2) and n_rows in a.shape]


def by_row(logp: Variable) -> Variable:
    """The sum over all axes but the first."""
    return logp.sum(axis=list(range(1, logp.ndim))) if logp.ndim > 1 else logp


def unsummed(total: Variable) -> Variable:
    """The terms of a sum. Any other graph is left as it is."""
    return total.owner.inputs[0] if total.owner and isinstance(total.owner.op, Sum) else total
