"""Fast NumPy versions of the PyTensor operations that dominate a log density: sums, reshaping and indexing.

We run a graph as a list of NumPy calls, to avoid waiting for a compiler. PyTensor's own Python implementations are
written for reference, not for speed: they copy, and loop over a batch. The kernels here use views and whole-array
calls. A kernel is a function from a node's input arrays to its outputs.

The functions come in pairs. One is registered with `kernel` for a type of Op, looks at the node once, and returns a
kernel. The other is that kernel, which runs at each evaluation. Kernels are defined at module level, with their
settings bound by `partial`, so that they can be pickled and sent to other processes.
"""

import operator
from dataclasses import dataclass
from functools import lru_cache, partial, reduce, singledispatch
from math import prod

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor.basic import Alloc, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from scipy.sparse import csc_array

from pymc_scores.backend.elementwise import Kernel, broadcast, elementwise_kernel

SHORT_AXIS = 8  # Up to this length, a Python loop over the last axis beats NumPy's reduction along it.
SMALL_MATRIX = 2**14  # Up to this many entries, a dense matrix of zeros and ones is quicker to build than a sparse one.


@dataclass(frozen=True)
class WithExtraOutputs:
    """A kernel with several outputs, such as a value and its derivatives, and a faster one for the first alone."""

    all_outputs: Kernel
    first_only: Kernel

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        return self.all_outputs(*arguments)


@singledispatch
def kernel(op: Op, node: Apply) -> Kernel | None:
    """A function from the node's inputs to its outputs, or None if we have none that is faster than the Op's own."""
    return None


kernel.register(Elemwise, elementwise_kernel)


@kernel.register(DimShuffle)
def _dimshuffle(op: DimShuffle, node: Apply) -> Kernel:
    """A DimShuffle reorders axes, inserts new ones (marked "x") and drops some of length 1. All that is one view."""
    # The axes to be dropped are moved to the end, where the index takes their only entry.
    index = tuple(None if axis == "x" else slice(None) for axis in op.new_order) + (0,) * len(op.drop)
    axes = [*op.shuffle, *op.drop]
    if axes == list(range(len(axes))):
        return operator.itemgetter((*index, ...))
    return partial(_transpose_and_index, axes, (*index, ...))


def _transpose_and_index(axes: list[int], index: tuple, x: np.ndarray) -> np.ndarray:
    return x.transpose(axes)[index]


@kernel.register(CAReduce)
def _reduction(op: CAReduce, node: Apply) -> Kernel | None:
    """The kernel for a sum, an all, an any, a maximum or a minimum along some axes."""
    dtype = node.outputs[0].dtype
    if isinstance(op.scalar_op, ps.Add) and node.inputs[0].dtype == dtype == "float64":
        return partial(_sum, op.axis)
    ufuncs: dict[type, np.ufunc]
    if dtype == "bool":
        ufuncs = {ps.AND: np.logical_and, ps.OR: np.logical_or}
    else:
        ufuncs = {ps.Maximum: np.maximum, ps.Minimum: np.minimum}
    if type(op.scalar_op) in ufuncs and node.inputs[0].dtype == dtype:
        return partial(_reduce, ufuncs[type(op.scalar_op)], op.axis)
    return None


def _reduce(ufunc: np.ufunc, axis: tuple[int, ...] | None, x: np.ndarray) -> np.ndarray:
    if x.ndim > 1 and axis == (x.ndim - 1,) and 1 < x.shape[-1] <= SHORT_AXIS:
        return reduce(ufunc, [x[..., k] for k in range(x.shape[-1])])
    return ufunc.reduce(x, axis=axis)


_ones = lru_cache(maxsize=32)(np.ones)


def _sum(axis: tuple[int, ...] | None, x: np.ndarray) -> np.ndarray:
    """The sum along these axes. Where the layout allows, it is a product with ones, which BLAS computes faster."""
    if x.ndim == 2 and axis == (1,) and x.flags.c_contiguous and len(x) > 1:
        return x @ _ones(x.shape[1])
    if x.ndim > 2 and axis == (x.ndim - 1,) and x.flags.c_contiguous and x.size > x.shape[-1]:
        return (x.reshape(-1, x.shape[-1]) @ _ones(x.shape[-1])).reshape(x.shape[:-1])
    if x.ndim > 2 and axis == (x.ndim - 2,) and x.flags.c_contiguous:
        return _ones(x.shape[-2]) @ x
    return np.add.reduce(x, axis=axis)


@kernel.register(Alloc)
def _alloc(op: Alloc, node: Apply) -> Kernel:
    return _broadcast


def _broadcast(value: np.ndarray, *shape: np.ndarray) -> np.ndarray:
    return broadcast(value, tuple(map(int, shape)))


@kernel.register(ScalarFromTensor)
@kernel.register(TensorFromScalar)
def _unchanged(op: Op, node: Apply) -> Kernel:
    return _same


def _same(x: np.ndarray) -> np.ndarray:
    return x


@kernel.register(Reshape)
def _reshape(op: Reshape, node: Apply) -> Kernel:
    return _reshaped


def _reshaped(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return x.reshape(shape.tolist())


@kernel.register(Dot)
def _dot(op: Dot, node: Apply) -> Kernel:
    return operator.matmul


def _first_indexed_axis(op: Op, indices: list[Variable]) -> int | None:
    """The first indexed axis in a form such as `x[:, i, j]`, or None for any other form.

    In that form, integer arrays index neighbouring axes, and the other axes are left whole.
    """
    axes = [axis for axis, entry in enumerate(op.idx_list) if entry != slice(None)]
    # `idx_list` has a slice for a sliced axis, and otherwise the position of the axis's index among the `indices`.
    are_neighbours = tuple(op.idx_list[axes[0] : axes[-1] + 1]) == tuple(range(len(indices)))
    return axes[0] if are_neighbours and all(index.dtype != "bool" for index in indices) else None


@kernel.register(AdvancedSubtensor)
def _lookup(op: AdvancedSubtensor, node: Apply) -> Kernel | None:
    """The kernel for indexing one axis by an integer array, as in `effect[:, group]`."""
    axis = _first_indexed_axis(op, node.inputs[1:])
    return partial(_take, axis) if axis is not None and len(node.inputs) == 2 else None


def _take(axis: int, x: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.take(x, np.asarray(index, np.intp), axis)  # NumPy 2.0 refuses unsigned indices.


@kernel.register(AdvancedIncSubtensor)
def _scatter(op: AdvancedIncSubtensor, node: Apply) -> Kernel | None:
    """The kernel for adding values at integer indices that may repeat, which is the gradient of a lookup."""
    x, _, *indices = node.inputs
    summing = not (op.set_instead_of_inc or op.ignore_duplicates) and x.dtype == "float64"
    axis = _first_indexed_axis(op, indices)
    # The first axis is left to PyTensor's own code, which there checks the increments for broadcasting at run time.
    return partial(_add_at, axis) if summing and axis not in (None, 0) else None


def _add_at(axis: int, x: np.ndarray, increments: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    """A copy of x with the increments added at the `indices`, which index the axes from `axis` on.

    This is what np.add.at does. Here it is one product with a matrix of zeros and ones, which serves the whole batch.
    """
    before = x.shape[:axis]
    indexed = x.shape[axis : axis + len(indices)]
    after = x.shape[axis + len(indices) :]
    n_cells = prod(indexed)
    cells = np.arange(n_cells).reshape(indexed)[indices]  # The cell to which each increment goes.
    count = cells.size
    increments = broadcast(increments, before + cells.shape + after).reshape(prod(before), count, prod(after))
    if prod(after) == 1 and count * n_cells <= SMALL_MATRIX:
        sums = increments[..., 0] @ (cells.reshape(-1, 1) == np.arange(n_cells)).astype(float)
        # An infinite increment gives 0 × inf in all the other cells. The sparse product below has no such trouble.
        if np.isfinite(sums).all():
            return x + sums.reshape(x.shape)
    # Column k of this matrix has a single 1, in the row of the cell to which increment k goes.
    ones = csc_array((np.ones(count), cells.ravel(), np.arange(count + 1)), shape=(n_cells, count))
    sums = ones @ increments.swapaxes(0, 1).reshape(count, prod(before + after))
    return x + sums.reshape(n_cells, prod(before), prod(after)).swapaxes(0, 1).reshape(x.shape)


@kernel.register(Shape)
def _shape(op: Shape, node: Apply) -> Kernel:
    return _lengths


def _lengths(x: np.ndarray) -> np.ndarray:
    return np.array(x.shape, np.int64)


def _fixed_index(op: Subtensor | IncSubtensor, indices: list[Variable]) -> tuple | None:
    """The Op's index as a tuple for NumPy, or None unless all its entries are constants.

    The tuple ends in an Ellipsis, so that indexing gives a view even of a single element, and never a NumPy scalar.
    """
    if not all(isinstance(index, Constant) for index in indices):
        return None
    return (*unflatten_index_variables([int(i.data) for i in indices], op.idx_list), ...)


@kernel.register(Subtensor)
def _subtensor(op: Subtensor, node: Apply) -> Kernel | None:
    index = _fixed_index(op, node.inputs[1:])
    return partial(_view, index) if index else None


@kernel.register(IncSubtensor)
def _inc_subtensor(op: IncSubtensor, node: Apply) -> Kernel | None:
    index = _fixed_index(op, node.inputs[2:])
    if not index or node.outputs[0].dtype != "float64":
        return None
    return partial(_overwrite if op.set_instead_of_inc else increment, index)


def _overwrite(index: tuple, x: np.ndarray, y: np.ndarray, *_: np.ndarray) -> np.ndarray:
    """`x[index] = y`, on a copy of x. The node's other inputs are already in `index`."""
    x = np.array(x, order="C")
    x[index] = y
    return x


def increment(index: tuple, x: np.ndarray, y: np.ndarray, *_: np.ndarray, in_place: bool = False) -> np.ndarray:
    """`x[index] += y`, on a copy of x unless `in_place`. The node's other inputs are already in `index`.

    The interpreter sets `in_place` if x is the result of an earlier increment, and nothing else reads it.
    """
    x = x if in_place else np.array(x, order="C")
    place = x[index]
    place += y
    return x


def _view(index: tuple, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
    return x[index]


@kernel.register(IfElse)
def _ifelse(op: IfElse, node: Apply) -> Kernel:
    return _branch


def _branch(condition: np.ndarray, *branches: np.ndarray) -> np.ndarray | tuple[np.ndarray, ...]:
    """The first half of the `branches` if the condition holds, and otherwise the second half."""
    chosen = branches[: len(branches) // 2] if condition else branches[len(branches) // 2 :]
    return chosen if len(chosen) > 1 else chosen[0]


@kernel.register(CheckParameterValue)
def _check(op: CheckParameterValue, node: Apply) -> Kernel | None:
    return _checked if op.can_be_replaced_by_ninf else None


def _checked(logp: np.ndarray, *conditions: np.ndarray) -> np.ndarray:
    """The log density, or −inf if a condition on the parameters fails, as in the functions that PyMC compiles."""
    return logp if all(conditions) else np.full(logp.shape, -np.inf)
