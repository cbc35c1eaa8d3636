"""NumPy kernels for the Ops that dominate a batched log density.

PyTensor's own Python implementations are written to be checked against: they copy, and loop over a batch.
These use views and whole-array calls. An Op without a kernel here runs on PyTensor's implementation.
"""

import operator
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

SHORT_AXIS = 8  # up to this length, a Python loop over an axis beats a reduction along it


@singledispatch
def kernel(op: Op, node: Apply) -> Kernel | None:
    """A function from the node's inputs to its outputs, if there is a faster one than the Op's own."""
    return None


kernel.register(Elemwise, elementwise_kernel)


@kernel.register(DimShuffle)
def _dimshuffle(op: DimShuffle, node: Apply) -> Kernel:
    expand = tuple(None if axis == "x" else slice(None) for axis in op.new_order) + (0,) * len(op.drop)
    axes = [*op.shuffle, *op.drop]
    if axes == list(range(len(axes))):
        return operator.itemgetter((*expand, ...))
    return partial(_transpose_and_index, axes, (*expand, ...))


def _transpose_and_index(axes: list[int], index: tuple, x: np.ndarray) -> np.ndarray:
    return x.transpose(axes)[index]


@kernel.register(CAReduce)
def _reduction(op: CAReduce, node: Apply) -> Kernel | None:
    dtype = node.outputs[0].dtype
    if isinstance(op.scalar_op, ps.Add) and node.inputs[0].dtype == dtype == "float64":
        return partial(_sum, op.axis)
    ufuncs: dict[type, np.ufunc] = {ps.AND: np.logical_and, ps.OR: np.logical_or}
    ufuncs = ufuncs if dtype == "bool" else {ps.Maximum: np.maximum, ps.Minimum: np.minimum}
    if type(op.scalar_op) in ufuncs and node.inputs[0].dtype == dtype:
        return partial(_reduce, ufuncs[type(op.scalar_op)], op.axis)
    return None


def _reduce(ufunc: np.ufunc, axis: tuple[int, ...] | None, x: np.ndarray) -> np.ndarray:
    if x.ndim > 1 and axis == (x.ndim - 1,) and 1 < x.shape[-1] <= SHORT_AXIS:  # NumPy is slow along a short last axis
        return reduce(ufunc, [x[..., k] for k in range(x.shape[-1])])
    return ufunc.reduce(x, axis=axis)


_ones = lru_cache(maxsize=32)(np.ones)


def _sum(axis: tuple[int, ...] | None, x: np.ndarray) -> np.ndarray:
    if x.ndim == 2 and axis == (1,) and x.flags.c_contiguous and len(x) > 1:
        return x @ _ones(x.shape[1])
    if x.ndim > 2 and axis == (x.ndim - 1,) and x.flags.c_contiguous and x.size > x.shape[-1]:
        return (x.reshape(-1, x.shape[-1]) @ _ones(x.shape[-1])).reshape(x.shape[:-1])  # BLAS is faster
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
    """The first axis, if the Op indexes neighbouring axes with integers and leaves the others whole."""
    axes = [axis for axis, entry in enumerate(op.idx_list) if entry != slice(None)]
    simple = tuple(op.idx_list[axes[0] : axes[-1] + 1]) == tuple(range(len(indices)))
    return axes[0] if simple and all(index.dtype != "bool" for index in indices) else None


@kernel.register(AdvancedSubtensor)
def _lookup(op: AdvancedSubtensor, node: Apply) -> Kernel | None:
    axis = _first_indexed_axis(op, node.inputs[1:])
    return partial(_take, axis) if axis is not None and len(node.inputs) == 2 else None


def _take(axis: int, x: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.take(x, np.asarray(index, np.intp), axis)  # NumPy 2.0 refuses unsigned indices


@kernel.register(AdvancedIncSubtensor)
def _scatter(op: AdvancedIncSubtensor, node: Apply) -> Kernel | None:
    x, _, *indices = node.inputs
    summing = not (op.set_instead_of_inc or op.ignore_duplicates) and x.dtype == "float64"
    axis = _first_indexed_axis(op, indices)
    # Along the first axis, PyTensor's own code checks the increments for broadcasting at run time.
    return partial(_add_at, axis) if summing and axis not in (None, 0) else None


def _add_at(axis: int, x: np.ndarray, increments: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    """np.add.at, as one product with a sparse matrix of ones, which serves the whole batch."""
    before = x.shape[:axis]
    indexed = x.shape[axis : axis + len(indices)]
    after = x.shape[axis + len(indices) :]
    cells = np.arange(prod(indexed)).reshape(indexed)[indices]
    count = cells.size
    increments = broadcast(increments, before + cells.shape + after).reshape(prod(before), count, prod(after))
    if prod(after) == 1 and count * prod(indexed) <= 2**14:  # building a sparse matrix would take longer
        sums = increments[..., 0] @ (cells.reshape(-1, 1) == np.arange(prod(indexed))).astype(float)
        if np.isfinite(sums).all():  # or else 0 × inf has spread
            return x + sums.reshape(x.shape)
    ones = csc_array((np.ones(count), cells.ravel(), np.arange(count + 1)), shape=(prod(indexed), count))
    sums = ones @ increments.swapaxes(0, 1).reshape(count, prod(before + after))
    return x + sums.reshape(prod(indexed), prod(before), prod(after)).swapaxes(0, 1).reshape(x.shape)


@kernel.register(Shape)
def _shape(op: Shape, node: Apply) -> Kernel:
    return _lengths


def _lengths(x: np.ndarray) -> np.ndarray:
    return np.array(x.shape, np.int64)


def _fixed_index(op: Subtensor | IncSubtensor, indices: list[Variable]) -> tuple | None:
    if not all(isinstance(index, Constant) for index in indices):
        return None
    return (*unflatten_index_variables([int(i.data) for i in indices], op.idx_list), ...)


@kernel.register(Subtensor)
def _subtensor(op: Subtensor, node: Apply) -> Kernel | None:
    index = _fixed_index(op, node.inputs[1:])
    return partial(_view, index) if index else None


@kernel.register(IncSubtensor)
def _inc_subtensor(op: IncSubtensor, node: Apply) -> Kernel | None:
    index = None if op.set_instead_of_inc or node.outputs[0].dtype != "float64" else _fixed_index(op, node.inputs[2:])
    return partial(increment, index) if index else None


def increment(index: tuple, x: np.ndarray, y: np.ndarray, *_: np.ndarray, in_place: bool = False) -> np.ndarray:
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
    chosen = branches[: len(branches) // 2] if condition else branches[len(branches) // 2 :]
    return chosen if len(chosen) > 1 else chosen[0]


@kernel.register(CheckParameterValue)
def _check(op: CheckParameterValue, node: Apply) -> Kernel | None:
    return _checked if op.can_be_replaced_by_ninf else None


def _checked(logp: np.ndarray, *conditions: np.ndarray) -> np.ndarray:
    """As in the functions that PyMC compiles, invalid parameters give −inf."""
    return logp if all(conditions) else np.full(logp.shape, -np.inf)
