"""Push a choice of rows down a graph to its inputs, so that cost follows the rows asked for.

PyTensor's rewriter leaves ``logp[rows]`` as it is, and computes every row first.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All, Dot
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, Subtensor

from pymc_scores.graph.operations import depends_on


class Slicer:
    """Takes `rows` out of `length`. `known` gives the rows of inputs that are passed in already sliced.

    A lookup in a table that depends on the inputs `through` is pushed down too, as far as those inputs.
    """

    def __init__(
        self,
        rows: Variable,
        length: int,
        known: dict[Variable, Variable] | None = None,
        through: Sequence[Variable] = (),
    ) -> None:
        self.rows = rows
        self.length = length
        self.through = through
        self.taken = {(whole, 0): part for whole, part in (known or {}).items()}

    def take(self, var: Variable, axis: int = 0) -> Variable:
        """The same values as ``var.take(rows, axis)``."""
        if (var, axis) not in self.taken:
            pushed = self._push(var, axis) if var.owner is not None and self.length > 1 else None
            self.taken[var, axis] = var[(slice(None),) * axis + (self.rows,)] if pushed is None else pushed
        return self.taken[var, axis]

    def _unless_broadcast(self, var: Variable, axis: int) -> Variable:
        return var if axis < 0 or var.type.broadcastable[axis] else self.take(var, axis)

    def _push(self, var: Variable, axis: int) -> Variable | None:
        op = var.owner.op
        inputs = var.owner.inputs
        match op:
            case Elemwise() | XLogY() | XLog1PY() | LogAddExp():
                parts = [self._unless_broadcast(v, axis - var.ndim + v.ndim) for v in inputs]
                return _rebuilt(var, parts)
            case Blockwise() if axis < op.batch_ndim(var.owner):
                return _rebuilt(var, [self._unless_broadcast(v, axis) for v in inputs])
            case CheckParameterValue():
                return op(self.take(inputs[0], axis), *map(self._condition, inputs[1:]))
            case DimShuffle() if op.new_order[axis] != "x":
                return op(self.take(inputs[0], op.new_order[axis]))
            case SpecifyShape():
                kept = [None if i == axis else length for i, length in enumerate(var.type.shape)]
                return pt.specify_shape(self.take(inputs[0], axis), kept)
            case CAReduce() | LogSumExp() if op.axis is not None:
                remaining = [i for i in range(inputs[0].ndim) if i not in op.axis]
                return _rebuilt(var, [self.take(inputs[0], remaining[axis])])
            case Softmax() | LogSoftmax() if op.axis is not None and axis not in [a % var.ndim for a in op.axis]:
                return _rebuilt(var, [self.take(inputs[0], axis)])
            case CumOp() | Join() if op.axis is not None and op.axis % var.ndim != axis:
                return op(*(self.take(v, axis) for v in inputs))
            case Dot():
                left, right = inputs
                return op(self.take(left), right) if axis == 0 else op(left, self.take(right, 1))
            case Alloc():
                value, *shape = inputs
                shape[axis] = self.rows.shape[0]
                return pt.alloc(self._unless_broadcast(value, axis - var.ndim + value.ndim), *shape)
            case Subtensor():
                entries = (*op.idx_list, *[slice(None)] * (inputs[0].ndim - len(op.idx_list)))
                source = [i for i, entry in enumerate(entries) if isinstance(entry, slice)][axis]
                return op(self.take(inputs[0], source), *inputs[1:]) if entries[source] == slice(None) else None
            case AdvancedSubtensor() if axis == 0:
                return self._lookup(var)
            case AdvancedSubtensor() if _by_one_vector(op, inputs[1:]):
                return op(self.take(inputs[0], axis), inputs[1])
            case AdvancedIncSubtensor() if _by_one_vector(op, inputs[2:]):
                return self._scatter(var, axis)
        return None

    def _lookup(self, var: Variable) -> Variable | None:
        op = var.owner.op
        (table, *indices) = var.owner.inputs
        if op.idx_list == (0,) and indices[0].dtype == "bool" and indices[0].ndim == 1:
            indices = [pt.constant(indices[0].data.nonzero()[0])] if isinstance(indices[0], Constant) else []
        leading = op.idx_list[: len(indices)] == tuple(range(len(indices)))
        if not indices or not leading or any(index.dtype == "bool" for index in indices):
            return None
        ndim = max(index.ndim for index in indices)
        if ndim == 0 or any(entry != slice(None) for entry in op.idx_list[len(indices) :]):
            return None
        first, *rest = (self._unless_broadcast(index, index.ndim - ndim) for index in indices)
        whole = indices[0]
        if isinstance(whole, Constant) and whole.ndim == ndim and whole.data.size == len(whole.data) > 1:
            if _counts_up(whole.data.ravel()) and table.type.shape[0] == self.length:  # as in p[arange(n), y]
                places = pt.shape_padright(pt.arange(self.rows.shape[0]), ndim - 1)
                return self.take(table)[(places, *rest)] if rest or ndim > 1 else self.take(table)
            is_subset = (table.type.shape[0] or 0) > self.length  # as with missing values
            if ndim == 1 and not rest and table.type.shape[0] and (is_subset or depends_on([table], *self.through)):
                return Slicer(first, table.type.shape[0], through=self.through).take(table)
        return table[(first, *rest)]

    def _scatter(self, var: Variable, axis: int) -> Variable | None:
        """Rows of ``x[index].inc(y)``, which is also the form that a sparse product takes."""
        op = var.owner.op
        (x, y, index) = var.owner.inputs
        if axis > 0:
            return op(self.take(x, axis), self._unless_broadcast(y, axis - x.ndim + y.ndim), index)
        if not isinstance(index, Constant) or op.set_instead_of_inc or op.ignore_duplicates:
            return None
        targets = index.data.astype(np.int64) % self.length
        taken, places = members_of(self.rows, targets, self.length)
        entries = Slicer(taken, len(targets))
        return op(self.take(x), entries._unless_broadcast(y, y.ndim - x.ndim), places)

    def _condition(self, var: Variable) -> Variable:
        """A check on the parameters, narrowed to the rows taken."""
        op = var.owner.op if var.owner else None
        if var.ndim and var.type.shape[0] == self.length and not isinstance(op, MakeVector):
            return self.take(var)
        if isinstance(op, All) and var.ndim == 0:
            return pt.all(self._condition(var.owner.inputs[0]))
        if isinstance(op, MakeVector | ScalarFromTensor) or (isinstance(op, Elemwise) and var.ndim == 0):
            return op(*map(self._condition, var.owner.inputs)) if var.dtype == "bool" else var
        return var


def members_of(groups: Variable, labels: np.ndarray, n_groups: int = 0) -> tuple[Variable, Variable]:
    """The positions in `labels` of the members of some `groups`, and for each its group's place among those."""
    sizes = np.bincount(labels, minlength=n_groups)
    # Sorted by label, each group's members lie in one run. Join the runs of the groups taken.
    counts, ends = (pt.constant(a)[groups] for a in (sizes, sizes.cumsum()))
    places = pt.repeat(pt.arange(groups.shape[0]), counts)
    in_sorted = pt.arange(places.shape[0]) + (ends - counts.cumsum())[places]
    return pt.constant(labels.argsort(kind="stable"))[in_sorted], places


def _by_one_vector(op: AdvancedSubtensor | AdvancedIncSubtensor, indices: list[Variable]) -> bool:
    """Whether the Op indexes its first axis alone, with a vector of integers."""
    return op.idx_list == (0,) and indices[0].ndim == 1 and indices[0].dtype != "bool"


def _counts_up(index: np.ndarray) -> bool:
    return bool((index == np.arange(len(index))).all())


def _rebuilt(var: Variable, inputs: list[Variable]) -> Variable:
    """The same Op on inputs of other lengths."""
    op = var.owner.op
    if isinstance(op, Softmax | LogSoftmax | LogSumExp):
        op = type(op)(axis=op.axis)
    elif isinstance(op, XLogY | XLog1PY | LogAddExp):
        op = type(op)()
    return op(*inputs, return_list=True)[var.index]
