"""Small questions about a PyTensor graph: what depends on what, and whether it does so smoothly.

The Hyvärinen score needs a log density that is twice differentiable in the data. Following the data through the graph
shows whether they meet an operation with a kink, such as ``abs``, or with a jump, such as a comparison.

The last three functions are small tools for the graph of a log density: they find its predictors, or its terms.
"""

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

# The elementwise operations that are smooth on the whole real line.
_SMOOTH = (
    *(ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Sqr, ps.Identity, ps.Second, ps.Exp, ps.Expm1),
    *(ps.Sin, ps.Cos, ps.Sinh, ps.Cosh, ps.Tanh, ps.ArcTan, ps.ArcSinh, Erf, Erfc, Erfcx, Sigmoid, Softplus),
)
# The elementwise operations that have a kink or a jump.
_BROKEN = (ps.Abs, ps.Sign, ps.Clip, ps.Floor, ps.Ceil, ps.Maximum, ps.Minimum, ps.basic.LogicalComparison)
# The other operations that may not be smooth, since they choose among their inputs or hide a graph of their own.
# They are matched by their exact class names, so a smooth subclass of OpFromGraph, such as Softmax, does not count.
_SELECTIONS = ("Max", "Min", "Argmax", "SortOp", "ArgSortOp", "Scan", "OpFromGraph", "IfElse")
# The operations through which a density of a matrix, such as the Wishart, reads it.
MATRIX_FUNCTIONS = ("Det", "SLogDet", "Cholesky", "Eigh", "Eigvalsh", "MatrixInverse")


def operation(node: Apply) -> Op:
    """The Op of a node, without the wrapper that repeats it for each element (Elemwise) or block (Blockwise)."""
    if isinstance(node.op, Elemwise):
        return node.op.scalar_op
    if isinstance(node.op, Blockwise):
        return node.op.core_op
    return node.op


def read_inputs(node: Apply) -> list[Variable]:
    """The inputs whose values, and not merely whose shapes, reach the output of a node."""
    op = operation(node)
    if isinstance(op, Shape | Shape_i):
        return []
    if isinstance(op, CheckAndRaise):  # It returns its first input, and the others are conditions.
        return node.inputs[:1]
    if isinstance(op, ps.Second):  # It broadcasts its second input to the shape of the first.
        return node.inputs[1:]
    return node.inputs


def dependents(output: Variable, *sources: Variable) -> set[Variable]:
    """The `sources`, and all the variables in the graph of `output` that change with their values."""
    found = set(sources)
    for node in toposort([output], blockers=sources):
        if not found.isdisjoint(read_inputs(node)):
            found.update(node.outputs)
    return found


def depends_on(outputs: Iterable[Variable], *inputs: Variable) -> bool:
    """Whether any of the `inputs` appears in the graph of any of the `outputs`, even if only for its shape."""
    return not set(inputs).isdisjoint(ancestors(outputs))


def has_break(outputs: Sequence[Variable], value: Variable) -> bool:
    """Whether `value`, on its way to the `outputs`, passes through an operation known to have a kink or a jump."""
    on_the_way = (v for output in outputs for v in dependents(output, value))
    return any(v.owner and isinstance(operation(v.owner), _BROKEN) for v in on_the_way)


def may_be_rough(output: Variable, value: Variable) -> bool:
    """Whether `value`, on its way to `output`, passes through an operation not known to be smooth everywhere.

    This is more cautious than `has_break`: a logarithm or a square root of the value counts too.
    """
    on_the_way = {value}
    for node in toposort([output], blockers=[value]):
        if on_the_way.isdisjoint(read_inputs(node)):
            continue
        # The value is not followed through a determinant or the like. The logarithm that comes next is singular only
        # at the edge of a matrix's support, where the density dies away.
        if type(operation(node)).__name__ in MATRIX_FUNCTIONS:
            continue
        on_the_way.update(node.outputs)
        if not _is_smooth(node, on_the_way):
            return True
    return False


def _is_smooth(node: Apply, varying: set[TensorVariable]) -> bool:
    """Whether a node is smooth in those of its inputs that are among the `varying` variables."""
    op = operation(node)
    if not isinstance(node.op, Elemwise):
        return type(op).__name__ not in _SELECTIONS
    if isinstance(op, ps.Pow):
        # A power is smooth at zero only if the exponent is one of 0, 1, 2, ...
        exponent = node.inputs[1]
        while exponent.owner and isinstance(exponent.owner.op, DimShuffle):
            exponent = exponent.owner.inputs[0]
        return isinstance(exponent, Constant) and bool(np.all((exponent.data % 1 == 0) & (exponent.data >= 0)))
    if isinstance(op, ps.TrueDiv):
        denominator = node.inputs[1]
        return denominator not in varying
    if isinstance(op, ps.Cast):
        return node.outputs[0].dtype.startswith("float")
    return isinstance(op, _SMOOTH)


def predictors(graphs: Sequence[Variable], n_rows: int) -> list[np.ndarray]:
    """The arrays in the graphs that may be predictors for a data set of `n_rows` rows.

    They are the constant vectors and matrices that have an axis of that length, and are returned with that axis first.
    """
    found = []
    for var in graph_inputs(graphs):
        if isinstance(var, Constant) and isinstance(var.data, np.ndarray):
            array = var.data
            if array.ndim in (1, 2) and n_rows in array.shape:
                found.append(array if len(array) == n_rows else array.T)
    return found


def by_row(logp: Variable) -> Variable:
    """The log density of each row of the data, which is the sum of `logp` over all its axes but the first."""
    return logp.sum(axis=list(range(1, logp.ndim))) if logp.ndim > 1 else logp


def unsummed(total: Variable) -> Variable:
    """The array x if `total` is ``x.sum()``, and otherwise `total` itself."""
    return total.owner.inputs[0] if total.owner and isinstance(total.owner.op, Sum) else total
