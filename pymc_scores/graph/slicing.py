"""Rewrite a graph so that it computes only some of its rows, at a cost that follows the number of those rows.

PyTensor leaves ``logp[rows]`` as it is, and so computes every row before it picks some. A sampler that takes the data a
few rows at a time would then pay for all of them at each step. Here the indexing is pushed down through the graph
towards its inputs: ``(y - X @ beta)[rows]`` becomes ``y[rows] - X[rows] @ beta``. Where an operation mixes the rows, or
is not known here, its whole result is computed and then indexed, which is slower but still right.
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
    """Takes the same rows out of any number of graphs, and shares the parts that those have in common.

    Parameters
    ----------
    rows
        A symbolic vector of indices.
    length
        The length of the axis that they index.
    known
        For some variables, a graph that is to stand for ``variable[rows]``.
    through
        In ``table[index]`` the rows are normally taken from `index` alone, and the whole table is computed. If the
        table depends on one of these inputs, the indexing is pushed on into the table's own graph. So if `u` is
        among them, ``(sigma * u)[index][rows]`` becomes ``sigma * u[index[rows]]``, which shows the element of `u`
        that each row reads.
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
        self.taken = {(whole, 0): part for whole, part in (known or {}).items()}  # the results, by (variable, axis)

    def take(self, var: Variable, axis: int = 0) -> Variable:
        """A graph with the same values as ``var.take(rows, axis)``."""
        if (var, axis) not in self.taken:
            # With a length of 1, the axis of the rows could not be told from one that is broadcast.
            result = self._push(var, axis) if var.owner is not None and self.length > 1 else None
            if result is None:
                earlier_axes = (slice(None),) * axis
                result = var[(*earlier_axes, self.rows)]
            self.taken[var, axis] = result
        return self.taken[var, axis]

    def _take_unless_broadcast(self, var: Variable, axis: int) -> Variable:
        """The rows of `var`, or `var` itself if it is the same for all rows. A negative `axis` is one that it lacks."""
        return var if axis < 0 or var.type.broadcastable[axis] else self.take(var, axis)

    def _push(self, var: Variable, axis: int) -> Variable | None:
        """The rows of `var`, computed by its own Op from the rows of its inputs. It is None if that cannot be done."""
        op = var.owner.op
        inputs = var.owner.inputs
        match op:
            case Elemwise() | XLogY() | XLog1PY() | LogAddExp():
                # Broadcasting lines the axes up from the right.
                return _rebuilt(var, [self._take_unless_broadcast(v, axis - var.ndim + v.ndim) for v in inputs])
            case Blockwise() if axis < op.batch_ndim(var.owner):
                return _rebuilt(var, [self._take_unless_broadcast(v, axis) for v in inputs])
            case CheckParameterValue():
                return op(self.take(inputs[0], axis), *map(self._condition, inputs[1:]))
            case DimShuffle() if op.new_order[axis] != "x":
                return op(self.take(inputs[0], op.new_order[axis]))
            case SpecifyShape():
                other_lengths = [None if i == axis else length for i, length in enumerate(var.type.shape)]
                return pt.specify_shape(self.take(inputs[0], axis), other_lengths)
            case CAReduce() | LogSumExp() if op.axis is not None:
                unreduced_axes = [i for i in range(inputs[0].ndim) if i not in op.axis]
                return _rebuilt(var, [self.take(inputs[0], unreduced_axes[axis])])
            case Softmax() | LogSoftmax() if op.axis is not None and axis not in [a % var.ndim for a in op.axis]:
                return _rebuilt(var, [self.take(inputs[0], axis)])
            case CumOp() | Join() if op.axis is not None and op.axis % var.ndim != axis:
                return op(*(self.take(v, axis) for v in inputs))
            case Dot():
                left, right = inputs
                return op(self.take(left), right) if axis == 0 else op(left, self.take(right, axis=1))
            case Alloc():
                value, *shape = inputs
                shape[axis] = self.rows.shape[0]
                return pt.alloc(self._take_unless_broadcast(value, axis - var.ndim + value.ndim), *shape)
            case Subtensor():
                return self._push_basic_indexing(var, axis)
            case AdvancedSubtensor() if axis == 0:
                return self._push_lookup(var)
            case AdvancedSubtensor() if _indexes_by_one_vector(op, inputs[1:]):
                return op(self.take(inputs[0], axis), inputs[1])
            case AdvancedIncSubtensor() if _indexes_by_one_vector(op, inputs[2:]):
                return self._push_scatter(var, axis)
        return None

    def _push_basic_indexing(self, var: Variable, axis: int) -> Variable | None:
        """The rows of an expression such as ``x[:, 0]``, or None unless it keeps the whole axis of the rows."""
        op = var.owner.op
        x, *index_inputs = var.owner.inputs
        entries = (*op.idx_list, *[slice(None)] * (x.ndim - len(op.idx_list)))
        # A slice keeps its axis, and an integer drops it.
        surviving_axes = [i for i, entry in enumerate(entries) if isinstance(entry, slice)]
        axis_of_x = surviving_axes[axis]
        if entries[axis_of_x] != slice(None):
            return None
        return op(self.take(x, axis_of_x), *index_inputs)

    def _push_lookup(self, var: Variable) -> Variable | None:
        """The rows of ``table[index, ...]``, such as a group's effect for each row.

        They are ``table[index[rows], ...]``. If the first index is a constant, the table is cut down as well in two
        cases: where each row reads its own row of the table, and where the table is long or depends on `through`.
        """
        table = var.owner.inputs[0]
        indices = _leading_integer_indices(var)
        if indices is None:
            return None
        ndim = max(index.ndim for index in indices)
        if ndim == 0:
            return None
        # The indices broadcast together, and the rows run along the first of their `ndim` axes.
        first, *rest = (self._take_unless_broadcast(index, index.ndim - ndim) for index in indices)
        whole_first = indices[0]
        # A column has the shape (n,), (n, 1), ..., so that it varies from row to row and along no other axis.
        is_constant_column = (
            isinstance(whole_first, Constant)
            and whole_first.ndim == ndim
            and whole_first.data.size == len(whole_first.data) > 1
        )
        table_length = table.type.shape[0]
        if is_constant_column and table_length:
            # In p[arange(n), y], each row reads its own row of the table.
            if table_length == self.length and _counts_up(whole_first.data.ravel()):
                if not rest and ndim == 1:
                    return self.take(table)
                # The table now has only the chosen rows, so the first index counts 0, 1, 2, ... through those.
                places = pt.shape_padright(pt.arange(self.rows.shape[0]), ndim - 1)
                return self.take(table)[(places, *rest)]
            # The table's own graph is cut down if it depends on `through`, or if it is longer than the data, as a mean
            # is when some responses are missing.
            if not rest and ndim == 1 and (table_length > self.length or depends_on([table], *self.through)):
                return Slicer(first, table_length, through=self.through).take(table)
        return table[(first, *rest)]

    def _push_scatter(self, var: Variable, axis: int) -> Variable | None:
        """The rows of ``x[index].inc(y)``, which adds each y[j] to x[index[j]]. A sparse product has this form too."""
        op = var.owner.op
        x, y, index = var.owner.inputs
        if axis > 0:
            return op(self.take(x, axis), self._take_unless_broadcast(y, axis - x.ndim + y.ndim), index)
        if not isinstance(index, Constant) or op.set_instead_of_inc or op.ignore_duplicates:
            return None
        # Only those entries of y are needed that are added to one of the chosen rows.
        targets = index.data.astype(np.int64) % self.length
        needed, new_index = members_of(self.rows, targets, self.length)
        entries = Slicer(needed, len(targets))
        return op(self.take(x), entries._take_unless_broadcast(y, y.ndim - x.ndim), new_index)

    def _condition(self, var: Variable) -> Variable:
        """One of PyMC's checks on a distribution's parameters, such as ``all(sigma > 0)``, for the chosen rows only."""
        op = var.owner.op if var.owner else None
        # A MakeVector lists separate conditions, and is as long as the data only by chance.
        if var.ndim > 0 and var.type.shape[0] == self.length and not isinstance(op, MakeVector):
            return self.take(var)
        if isinstance(op, All) and var.ndim == 0:
            return pt.all(self._condition(var.owner.inputs[0]))
        joins_scalars = isinstance(op, MakeVector | ScalarFromTensor) or (isinstance(op, Elemwise) and var.ndim == 0)
        if joins_scalars and var.dtype == "bool":
            return var.owner.op(*map(self._condition, var.owner.inputs))
        return var


def members_of(groups: Variable, labels: np.ndarray, n_groups: int = 0) -> tuple[Variable, Variable]:
    """The positions in `labels` of the members of the symbolic `groups`, and for each its group's place in `groups`.

    For the labels [0, 1, 0, 2] and the groups [2, 0], the positions are [3, 0, 2] and the places are [0, 1, 1]. Pass
    `n_groups` if the last groups may have no members.
    """
    sizes = np.bincount(labels, minlength=n_groups)
    counts = pt.constant(sizes)[groups]
    places = pt.repeat(pt.arange(groups.shape[0]), counts)
    # Once the positions are sorted by label, each group's members lie in one run. The result joins the runs of the
    # chosen groups, so each run is shifted by the difference between where it ends in the two arrays.
    ends_when_sorted = pt.constant(sizes.cumsum())[groups]
    shifts = ends_when_sorted - counts.cumsum()
    in_sorted = pt.arange(places.shape[0]) + shifts[places]
    return pt.constant(labels.argsort(kind="stable"))[in_sorted], places


def _leading_integer_indices(var: Variable) -> list[Variable] | None:
    """The indices i, j, ... of ``table[i, j, ...]``, or None unless they are integers and leave all later axes whole.

    A constant boolean vector, as the only index, is turned into integers.
    """
    # In `idx_list`, each number stands for the index input at that position.
    idx_list = var.owner.op.idx_list
    indices = var.owner.inputs[1:]
    if idx_list == (0,) and indices[0].dtype == "bool" and indices[0].ndim == 1:
        mask = indices[0]
        return [pt.constant(mask.data.nonzero()[0])] if isinstance(mask, Constant) else None
    are_leading = idx_list[: len(indices)] == tuple(range(len(indices)))
    if not indices or not are_leading or any(index.dtype == "bool" for index in indices):
        return None
    if any(entry != slice(None) for entry in idx_list[len(indices) :]):
        return None
    return indices


def _indexes_by_one_vector(op: AdvancedSubtensor | AdvancedIncSubtensor, indices: list[Variable]) -> bool:
    """Whether the Op indexes its first axis alone, with a vector of integers."""
    return op.idx_list == (0,) and indices[0].ndim == 1 and indices[0].dtype != "bool"


def _counts_up(index: np.ndarray) -> bool:
    """Whether the index is 0, 1, 2, ..."""
    return bool((index == np.arange(len(index))).all())


def _rebuilt(var: Variable, inputs: list[Variable]) -> Variable:
    """The output of the Op that made `var`, for new inputs of other lengths."""
    op = var.owner.op
    # These Ops hold an inner graph that was built for the shapes of their first inputs, so new ones are made.
    if isinstance(op, Softmax | LogSoftmax | LogSumExp):
        op = type(op)(axis=op.axis)
    elif isinstance(op, XLogY | XLog1PY | LogAddExp):
        op = type(op)()
    return op(*inputs, return_list=True)[var.index]
