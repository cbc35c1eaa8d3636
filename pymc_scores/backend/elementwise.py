"""NumPy kernels for elementwise Ops."""

from collections.abc import Callable
from functools import cache, partial, reduce
from math import prod
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.elemwise import Elemwise
from scipy import special

_named = cache(resolve_name)  # which tries an import each time
SHORT_AXIS = 6  # NumPy's inner loop is slow along an axis that is no longer
SMALL_ARRAY = 4096  # elements, up to which filling an array is faster than making a view
LARGE_ARRAY = 1024  # elements, from which it pays to look for a faster formula
LARGEST_EXPONENT = 700  # exp overflows a little above this
WORTH_MERGING = 2048  # elements, from which it pays to compute repeated ones only once

type Kernel = Callable[..., Any]  # from a node's inputs to its output, or to a list of its outputs


def elementwise_kernel(op: Elemwise, node: Apply) -> Kernel | None:
    function = _elemwise(op, node)
    if function is None or function is _second or memory_order(node.outputs[0]) == "C":
        return function
    return partial(_column_major, function)


def memory_order(var: Variable) -> Literal["C", "F"]:
    """NumPy's inner loop runs along the axis that is contiguous in memory, and is slow if that axis is short.

    So an array with a short last axis, as for the components of a mixture, is best kept in column-major order.
    """
    shape = var.type.shape
    return "F" if len(shape) > 2 and shape[0] != 1 != shape[1] and 1 < (shape[-1] or 0) <= SHORT_AXIS else "C"


def _column_major(function: Kernel, *arguments: np.ndarray) -> np.ndarray:
    return function(*map(np.asfortranarray, arguments))


def _elemwise(op: Elemwise, node: Apply) -> Kernel | None:
    scalar_op = op.scalar_op
    dtype = node.outputs[0].dtype
    if isinstance(scalar_op, ps.Cast) or (isinstance(scalar_op, ps.Add | ps.Mul) and len(node.inputs) == 1):
        return partial(np.asarray, dtype=dtype)
    exponent = node.inputs[-1].data if isinstance(node.inputs[-1], Constant) else np.nan
    if isinstance(scalar_op, ps.Pow) and np.size(exponent) == 1 and exponent == 2 and node.inputs[0].dtype == dtype:
        return _square
    if isinstance(scalar_op, ps.Add | ps.Mul):
        # Combining the smallest operands first keeps the passes over whole arrays few.
        order = np.argsort([-sum(v.type.broadcastable) for v in node.inputs], kind="stable").tolist()
        ufunc = np.add if isinstance(scalar_op, ps.Add) else np.multiply
        function: Kernel = ufunc if len(order) == 2 else partial(_fold, ufunc, order)
    elif type(scalar_op) in _SCALAR_KERNELS:
        function = _SCALAR_KERNELS[type(scalar_op)]
    elif (spec := getattr(scalar_op, "nfunc_spec", None)) and spec[1:] == (len(node.inputs), 1):
        function = _named(spec[0] if "." in spec[0] else f"numpy.{spec[0]}")
        function = partial(on_distinct_columns, function) if spec[0].startswith("scipy.special") else function
    else:
        return None
    first_value = int(isinstance(scalar_op, ps.Switch | ps.Second))  # their first input keeps its type
    recast = [i for i, v in enumerate(node.inputs) if i >= first_value and v.dtype != dtype]
    return partial(_with_casts, function, recast, dtype) if recast and dtype != "bool" else function


def _with_casts(function: Kernel, positions: list[int], dtype: str, *arguments: np.ndarray) -> np.ndarray:
    """Compute in PyTensor's result type, which is not always NumPy's."""
    if dtype.startswith("float"):
        return function(*(np.asarray(a, dtype) if i in positions else a for i, a in enumerate(arguments)))
    wide = (np.asarray(a, np.promote_types(a.dtype, dtype)) for a in arguments)
    return np.asarray(function(*wide), dtype)


def _fold(ufunc: np.ufunc, order: list[int], *operands: np.ndarray) -> np.ndarray:
    return reduce(ufunc, map(operands.__getitem__, order))


def _square(base: np.ndarray, _: np.ndarray) -> np.ndarray:
    return np.square(base)


def _second(model: np.ndarray, value: np.ndarray) -> np.ndarray:
    return broadcast(value, np.broadcast(model, value).shape)


def broadcast(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Filling a small array takes a third of the time that np.broadcast_to spends on its checks."""
    if value.shape == shape:
        return value
    return np.full(shape, value) if prod(shape) <= SMALL_ARRAY else np.broadcast_to(value, shape)


def _switch(condition: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    # Most conditions guard a support or a parameter's range, and hold everywhere.
    count = np.count_nonzero(condition)
    if count in (0, condition.size):
        return broadcast(if_true if count else if_false, np.broadcast(condition, if_true, if_false).shape)
    return np.where(condition, if_true, if_false)


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if exponent.size != 1 or base.dtype.kind != "f":
        return np.power(base, exponent)
    return base if exponent.item() == 1 else np.power(base, exponent.item())


def _softplus(x: np.ndarray) -> np.ndarray:
    if x.size > LARGE_ARRAY and x.max() < LARGEST_EXPONENT:  # exp cannot overflow
        result = np.exp(x)
        return np.log1p(result, out=result)
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _log1mexp(x: np.ndarray) -> np.ndarray:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def on_distinct_columns(function: Kernel, *arguments: np.ndarray) -> np.ndarray | list[np.ndarray]:
    """A costly elementwise function of (particles, rows) arrays, computed once for rows of the data that repeat.

    The first particle suggests which columns are equal, and the others must bear that out.
    """
    varying = [a for a in arguments if a.ndim > 1 and a.shape[1] > 1 and a.size]
    if not varying or np.broadcast(*arguments).size < WORTH_MERGING:
        return function(*arguments)
    key = sum(a[0].reshape(a.shape[1], -1)[:, 0] for a in varying)
    _, distinct, places = np.unique(key, return_index=True, return_inverse=True)
    if 2 * len(distinct) > len(places) or not all((a.take(distinct[places], axis=1) == a).all() for a in varying):
        return function(*arguments)
    result = function(*(a.take(distinct, axis=1) if a.shape[1] > 1 else a for a in arguments))
    return [r.take(places, axis=1) for r in result] if isinstance(result, list) else result.take(places, axis=1)


def _clip(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Unlike np.clip, the lower bound wins where the two are reversed, and a bound of NaN is ignored."""
    return np.where(x < low, low, np.where(x > high, high, x))


_SCALAR_KERNELS: dict[type, Kernel] = {
    ps.Second: _second,
    ps.Switch: _switch,
    ps.Pow: _power,
    ps.Identity: np.asarray,
    ps.Reciprocal: np.reciprocal,
    ps.Clip: _clip,
    ps.math.Log1mexp: _log1mexp,
    ps.math.Softplus: _softplus,
    ps.math.Sigmoid: _sigmoid,
    ps.math.TriGamma: partial(special.zeta, 2),
}
