"""NumPy kernels for the Ops that dominate a batched log density.

PyTensor's own Python implementations are references: they copy, validate, and loop over a batch. These
use views and whole-array calls. An Op without a kernel here runs on PyTensor's implementation.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce, singledispatch
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply, Constant
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.basic import Alloc, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, SpecifyShape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    Subtensor,
    unflatten_index_variables,
)
from scipy import special
from scipy.special import polygamma

type Kernel = Callable[..., Any]


@singledispatch
def kernel(op: Any, node: Apply) -> Kernel | None:
    """A function from the node's inputs to its one output, if there is a faster one than the Op's own."""
    return None


@kernel.register(Elemwise)
def _elemwise_in_good_order(op: Elemwise, node: Apply) -> Kernel | None:
    """NumPy's inner loop follows the memory, and is slow along a short last axis such as a mixture's."""
    function, shape = _elemwise(op, node), node.outputs[0].type.shape
    short = len(shape) > 2 and shape[0] != 1 != shape[1] and 1 < (shape[-1] or 0) <= 6
    return partial(_column_major, function) if function and short and function is not _second else function


def _column_major(function: Kernel, *arguments: Any) -> Any:
    return function(*map(np.asfortranarray, arguments))


def _elemwise(op: Elemwise, node: Apply) -> Kernel | None:
    scalar_op, dtype = op.scalar_op, node.outputs[0].dtype
    if isinstance(scalar_op, ps.Cast) or (isinstance(scalar_op, ps.Add | ps.Mul) and len(node.inputs) == 1):
        return partial(np.asarray, dtype=dtype)
    exponent = node.inputs[-1].data if isinstance(node.inputs[-1], Constant) else np.nan
    if isinstance(scalar_op, ps.Pow) and np.size(exponent) == 1 and exponent == 2 and node.inputs[0].dtype == dtype:
        return _square
    if isinstance(scalar_op, ps.Add | ps.Mul):
        # Combining the smallest operands first keeps the passes over whole arrays few.
        order = np.argsort([-sum(v.type.broadcastable) for v in node.inputs], kind="stable").tolist()
        function: Kernel = partial(_fold, np.add if isinstance(scalar_op, ps.Add) else np.multiply, order)
    elif type(scalar_op) in _SCALAR_KERNELS:
        function = _SCALAR_KERNELS[type(scalar_op)]
    elif (spec := getattr(scalar_op, "nfunc_spec", None)) and spec[1:] == (len(node.inputs), 1):
        function = resolve_name(spec[0] if "." in spec[0] else f"numpy.{spec[0]}")
    else:
        return None
    first_value = int(isinstance(scalar_op, ps.Switch | ps.Second))
    recast = [i for i, v in enumerate(node.inputs) if i >= first_value and v.dtype != dtype]
    return partial(_with_casts, function, recast, dtype) if recast and dtype != "bool" else function


def _with_casts(function: Kernel, positions: list[int], dtype: str, *arguments: Any) -> Any:
    if dtype.startswith("float"):
        return function(*(np.asarray(a, dtype) if i in positions else a for i, a in enumerate(arguments)))
    wide = (np.asarray(a, np.promote_types(a.dtype, dtype)) for a in arguments)
    return np.asarray(function(*wide), dtype)


def _fold(ufunc: np.ufunc, order: list[int], *operands: Any) -> Any:
    return reduce(ufunc, [operands[i] for i in order])


def _square(base: Any, _: Any) -> Any:
    return np.square(base)


def _second(model: Any, value: Any) -> Any:
    return value if model.shape == value.shape else np.broadcast_to(value, np.broadcast(model, value).shape)


def _switch(condition: Any, if_true: Any, if_false: Any) -> Any:
    # Most conditions guard a support or a parameter's range, and hold everywhere.
    count = np.count_nonzero(condition)
    if count in (0, condition.size):
        chosen, shape = if_true if count else if_false, np.broadcast(condition, if_true, if_false).shape
        return chosen if chosen.shape == shape else np.broadcast_to(chosen, shape)
    return np.where(condition, if_true, if_false)


def _power(base: Any, exponent: Any) -> Any:
    if exponent.size != 1 or base.dtype.kind != "f":
        return np.power(base, exponent)
    return base if exponent.item() == 1 else base ** exponent.item()


def _softplus(x: Any) -> Any:
    if x.size > 1024 and x.max() < 700:
        result = np.exp(x)
        return np.log1p(result, out=result)
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _log1mexp(x: Any) -> Any:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _on_distinct_columns(function: Kernel, x: Any) -> Any:
    """A costly function of, say, a count plus a parameter takes few distinct values for each particle."""
    if x.ndim == 2 and x.size > 4096:
        _, distinct, places = np.unique(x[0], return_index=True, return_inverse=True)
        if 3 * len(distinct) < len(places) and np.array_equal(x[:, distinct].take(places, axis=1), x):
            return function(x[:, distinct]).take(places, axis=1)
    return function(x)


def _first(x: Any, *_: Any) -> Any:
    return x


_SCALAR_KERNELS: dict[type, Kernel] = {
    ps.Second: _second,
    ps.Switch: _switch,
    ps.Pow: _power,
    ps.math.GammaLn: partial(_on_distinct_columns, special.gammaln),
    ps.math.Psi: partial(_on_distinct_columns, special.digamma),
    ps.Identity: _first,
    ps.Reciprocal: np.reciprocal,
    ps.Clip: np.clip,
    ps.math.Log1mexp: _log1mexp,
    Softplus: _softplus,
    Sigmoid: _sigmoid,
    ps.math.TriGamma: partial(polygamma, 1),
}


@kernel.register(DimShuffle)
def _dimshuffle(op: DimShuffle, node: Apply) -> Kernel:
    expand = tuple(None if axis == "x" else slice(None) for axis in op.new_order) + (0,) * len(op.drop)
    axes = [*op.shuffle, *op.drop]
    return partial(_transpose_and_index, axes, (*expand, ...))


def _transpose_and_index(axes: list[int], index: tuple, x: Any) -> Any:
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


def _reduce(ufunc: np.ufunc, axis: tuple[int, ...] | None, x: Any) -> Any:
    if x.ndim > 1 and axis == (x.ndim - 1,) and 1 < x.shape[-1] <= 8:  # NumPy is slow along a short last axis
        return reduce(ufunc, np.moveaxis(x, -1, 0))
    return ufunc.reduce(x, axis=axis)


def _sum(axis: tuple[int, ...] | None, x: Any) -> Any:
    if x.ndim > 1 and axis == (x.ndim - 1,) and x.flags.c_contiguous and x.size:
        return (x.reshape(-1, x.shape[-1]) @ np.ones(x.shape[-1])).reshape(x.shape[:-1])  # BLAS is faster
    return np.add.reduce(x, axis=axis)


@kernel.register(Alloc)
def _alloc(op: Alloc, node: Apply) -> Kernel:
    return _broadcast


def _broadcast(value: Any, *shape: Any) -> Any:
    shape = tuple(map(int, shape))
    return value if value.shape == shape else np.broadcast_to(value, shape)


@kernel.register(SpecifyShape)
@kernel.register(ScalarFromTensor)
@kernel.register(TensorFromScalar)
def _unchanged(op: Any, node: Apply) -> Kernel:
    return _first


@kernel.register(Reshape)
def _reshape(op: Reshape, node: Apply) -> Kernel:
    return np.reshape


@kernel.register(Dot)
def _dot(op: Dot, node: Apply) -> Kernel:
    return operator.matmul


def _lookup_axis(op: Any, indices: list) -> int | None:
    """The axis, if the Op indexes just one axis with integers."""
    indexed = [axis for axis, entry in enumerate(op.idx_list) if entry != slice(None)]
    simple = len(indexed) == 1 == len(indices) and isinstance(op.idx_list[indexed[0]], int)
    return indexed[0] if simple and indices[0].dtype != "bool" else None


@kernel.register(AdvancedSubtensor)
def _lookup(op: AdvancedSubtensor, node: Apply) -> Kernel | None:
    axis = _lookup_axis(op, node.inputs[1:])
    return None if axis is None else partial(np.take, axis=axis)


@kernel.register(AdvancedIncSubtensor)
def _scatter(op: AdvancedIncSubtensor, node: Apply) -> Kernel | None:
    x, _, *indices = node.inputs
    summing = not (op.set_instead_of_inc or op.ignore_duplicates) and x.dtype == "float64"
    axis = _lookup_axis(op, indices)
    return partial(_add_at, axis) if summing and axis is not None and indices[0].ndim == 1 else None


def _add_at(axis: int, x: Any, increments: Any, index: Any) -> Any:
    cells = np.arange(x.size).reshape(x.shape).take(index, axis=axis)
    weights = np.broadcast_to(increments, cells.shape).ravel()
    return x + np.bincount(cells.ravel(), weights, x.size).reshape(x.shape)


@kernel.register(Shape)
def _shape(op: Shape, node: Apply) -> Kernel:
    return _lengths


def _lengths(x: Any) -> Any:
    return np.array(x.shape, np.int64)


@kernel.register(Subtensor)
def _subtensor(op: Subtensor, node: Apply) -> Kernel | None:
    if not all(isinstance(index, Constant) for index in node.inputs[1:]):
        return None
    return partial(_view, (*unflatten_index_variables([int(i.data) for i in node.inputs[1:]], op.idx_list), ...))


def _view(index: tuple, x: Any, *_: Any) -> Any:
    return x[index]


@kernel.register(CheckParameterValue)
def _check(op: CheckParameterValue, node: Apply) -> Kernel | None:
    return _checked if op.can_be_replaced_by_ninf else None


def _checked(logp: Any, *conditions: Any) -> Any:
    return logp if all(conditions) else np.full(logp.shape, -np.inf)
