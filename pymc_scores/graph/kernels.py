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
from pytensor.graph.basic import Apply
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.basic import Alloc, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor
from scipy.linalg import lapack
from scipy.special import polygamma

type Kernel = Callable[..., Any]


@singledispatch
def kernel(op: Any, node: Apply) -> Kernel | None:
    """A function from the node's inputs to its one output, if there is a faster one than the Op's own."""
    return None


@kernel.register(Elemwise)
def _elemwise(op: Elemwise, node: Apply) -> Kernel | None:
    scalar_op, dtype = op.scalar_op, node.outputs[0].dtype
    if isinstance(scalar_op, ps.Cast):
        return partial(np.asarray, dtype=dtype)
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
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _log1mexp(x: Any) -> Any:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _first(x: Any, *_: Any) -> Any:
    return x


_SCALAR_KERNELS: dict[type, Kernel] = {
    ps.Second: _second,
    ps.Switch: _switch,
    ps.Pow: _power,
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
    ufuncs = {ps.AND: np.logical_and, ps.OR: np.logical_or}
    if type(op.scalar_op) in ufuncs and dtype == "bool":
        return partial(ufuncs[type(op.scalar_op)].reduce, axis=op.axis)
    return None


def _sum(axis: tuple[int, ...] | None, x: Any) -> Any:
    if x.ndim > 1 and axis == (x.ndim - 1,) and x.flags.c_contiguous and x.size:
        return (x.reshape(-1, x.shape[-1]) @ np.ones(x.shape[-1])).reshape(x.shape[:-1])  # BLAS is faster
    return np.add.reduce(x, axis=axis)


@kernel.register(Alloc)
def _alloc(op: Alloc, node: Apply) -> Kernel:
    return _broadcast


def _broadcast(value: Any, *shape: Any) -> Any:
    return np.broadcast_to(value, [int(length) for length in shape])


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


@kernel.register(Blockwise)
def _blockwise(op: Blockwise, node: Apply) -> Kernel | None:
    build = _BATCHED.get(type(op.core_op))
    return build(op.core_op) if build else None


def _matmul(a: Any, b: Any) -> Any:
    """One BLAS call where only one factor varies over the batch."""
    if b.size == b.shape[-2] * b.shape[-1] and a.size:
        return (a.reshape(-1, a.shape[-1]) @ b.reshape(b.shape[-2:])).reshape(*a.shape[:-1], b.shape[-1])
    if a.size == a.shape[-2] * a.shape[-1] and b.shape[-1] == 1 and b.size:
        return (b.reshape(-1, b.shape[-2]) @ a.reshape(a.shape[-2:]).T).reshape(*b.shape[:-2], a.shape[-2], 1)
    return a @ b


def _cholesky(lower: bool, a: Any) -> Any:
    """As in PyTensor, a matrix that is not positive definite gives NaN."""
    try:
        return np.linalg.cholesky(a, upper=not lower)
    except np.linalg.LinAlgError:
        factors = np.empty(a.shape)
        for i in np.ndindex(a.shape[:-2]):
            factor, failed = lapack.dpotrf(a[i], lower=lower)
            factors[i] = np.nan if failed else factor
        return factors


def _solve_triangular(lower: bool, unit_diagonal: bool, b_ndim: int, a: Any, b: Any) -> Any:
    b = b[..., None] if b_ndim == 1 else b
    size, batch = a.shape[-1], np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x = np.array(np.broadcast_to(b, batch + b.shape[-2:]), float)
    if size <= 12 or np.prod(batch) > 4 * size * b.shape[-1]:  # few long passes beat many LAPACK calls
        for i in range(size) if lower else reversed(range(size)):
            done = slice(i) if lower else slice(i + 1, None)
            x[..., i, :] -= np.einsum("...j,...jk->...k", a[..., i, done], x[..., done, :])
            if not unit_diagonal:
                x[..., i, :] /= a[..., i, i, None]
    else:
        a = np.broadcast_to(a, batch + a.shape[-2:])
        for i in np.ndindex(batch):  # type: ignore[assignment]
            solution, failed = lapack.dtrtrs(a[i].T, x[i], lower=not lower, trans=1, unitdiag=unit_diagonal)
            x[i] = np.nan if failed else solution
    return x[..., 0] if b_ndim == 1 else x


_BATCHED: dict[type, Callable[[Any], Kernel | None]] = {
    Dot: lambda op: _matmul,
    Cholesky: lambda op: partial(_cholesky, op.lower),
    SolveTriangular: lambda op: partial(_solve_triangular, op.lower, op.unit_diagonal, op.b_ndim),
}
