"""Fast NumPy versions of PyTensor's elementwise operations, such as add, exp and switch.

We run a graph as a list of NumPy calls, to avoid waiting for a compiler. `elementwise_kernel` chooses the call for one
node of the graph, and we call that a kernel. Most kernels are just the NumPy or SciPy function of the same name. The
others keep to PyTensor's results where NumPy's differ, or save time on the arrays that are typical here. Those have the
shape (particles, rows), with a particle for each parameter vector and a row for each observation.
"""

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

SHORT_AXIS = 6  # NumPy's inner loop is slow along an axis of at most this length.
SMALL_ARRAY = 4096  # Up to this many elements, filling a new array is faster than making a broadcast view.
LARGE_ARRAY = 1024  # Above this many elements, it pays to check whether a faster formula for softplus is safe.
LARGEST_EXPONENT = 700  # exp overflows a little above this.
WORTH_MERGING = 2048  # From this many elements on, it pays to look for repeated columns and compute them only once.

# This finds a function such as "numpy.exp" by name. It is cached because each search tries an import.
_function_named = cache(resolve_name)

type Kernel = Callable[..., Any]  # From a node's input arrays to its output, or to a list of its outputs.


def elementwise_kernel(op: Elemwise, node: Apply) -> Kernel | None:
    """The kernel for an elementwise node, or None if NumPy and SciPy have no function for it."""
    function = _in_any_order(op, node)
    if function is None or function is _second or memory_order(node.outputs[0]) == "C":
        return function
    return partial(_column_major, function)


def memory_order(var: Variable) -> Literal["C", "F"]:
    """The better layout in memory for the values of this variable: row-major ("C") or column-major ("F").

    NumPy's inner loop runs along the axis that is contiguous in memory, and is slow if that axis is short. So an array
    such as (particles, rows, components of a mixture), whose last axis is short, is best kept in column-major order.
    """
    shape = var.type.shape
    if len(shape) <= 2 or 1 in shape[:2] or shape[-1] is None:
        return "C"
    return "F" if 1 < shape[-1] <= SHORT_AXIS else "C"


def _column_major(function: Kernel, *arguments: np.ndarray) -> np.ndarray:
    return function(*map(np.asfortranarray, arguments))


def _in_any_order(op: Elemwise, node: Apply) -> Kernel | None:
    """The kernel for an elementwise node, with the right result type but with no regard to the layout in memory."""
    scalar_op = op.scalar_op
    dtype = node.outputs[0].dtype
    if isinstance(scalar_op, ps.Cast) or (isinstance(scalar_op, ps.Add | ps.Mul) and len(node.inputs) == 1):
        return partial(np.asarray, dtype=dtype)
    if isinstance(scalar_op, ps.Pow) and _is_two(node.inputs[1]) and node.inputs[0].dtype == dtype:
        return _square
    function = _numpy_function(scalar_op, node)
    if function is None:
        return None
    # The first input of these two is a condition or gives only a shape, so its type does not matter.
    first_value = 1 if isinstance(scalar_op, ps.Switch | ps.Second) else 0
    to_cast = [i for i, v in enumerate(node.inputs) if i >= first_value and v.dtype != dtype]
    return partial(_with_casts, function, to_cast, dtype) if to_cast and dtype != "bool" else function


def _is_two(var: Variable) -> bool:
    return isinstance(var, Constant) and np.size(var.data) == 1 and bool(var.data == 2)


def _numpy_function(scalar_op: ps.ScalarOp, node: Apply) -> Kernel | None:
    """The function that applies a scalar operation to whole arrays, or None if we know of none."""
    if isinstance(scalar_op, ps.Add | ps.Mul):
        ufunc = np.add if isinstance(scalar_op, ps.Add) else np.multiply
        if len(node.inputs) == 2:
            return ufunc
        # Combining the smallest operands first keeps the passes over whole arrays few.
        order = np.argsort([-v.type.broadcastable.count(True) for v in node.inputs], kind="stable").tolist()
        return partial(_fold, ufunc, order)
    if type(scalar_op) in _SCALAR_KERNELS:
        return _SCALAR_KERNELS[type(scalar_op)]
    # PyTensor describes an equivalent function as (name, number of inputs, number of outputs).
    equivalent = getattr(scalar_op, "nfunc_spec", None)
    if not equivalent or equivalent[1:] != (len(node.inputs), 1):
        return None
    name = equivalent[0]
    function = _function_named(name if "." in name else f"numpy.{name}")
    return partial(on_distinct_columns, function) if name.startswith("scipy.special") else function


def _with_casts(function: Kernel, positions: list[int], dtype: str, *arguments: np.ndarray) -> np.ndarray:
    """Call the function so that its result has PyTensor's `dtype`, which is not always the one that NumPy would pick.

    `positions` are those of the arguments that have another type.
    """
    if dtype.startswith("float"):
        return function(*(np.asarray(a, dtype) if i in positions else a for i, a in enumerate(arguments)))
    wide = (np.asarray(a, np.promote_types(a.dtype, dtype)) for a in arguments)
    return np.asarray(function(*wide), dtype)


def _fold(ufunc: np.ufunc, order: list[int], *operands: np.ndarray) -> np.ndarray:
    """The sum or product of several operands, combined in this order."""
    return reduce(ufunc, map(operands.__getitem__, order))


def _square(base: np.ndarray, _: np.ndarray) -> np.ndarray:
    return np.square(base)


def _second(template: np.ndarray, value: np.ndarray) -> np.ndarray:
    """PyTensor's `second`: the value, broadcast against the template."""
    return broadcast(value, np.broadcast(template, value).shape)


def broadcast(value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`np.broadcast_to`, but faster for a small array, which takes less time to fill than NumPy spends on checks."""
    if value.shape == shape:
        return value
    return np.full(shape, value) if prod(shape) <= SMALL_ARRAY else np.broadcast_to(value, shape)


def _switch(condition: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    """`np.where`, with a short cut for a condition that is the same everywhere, as most checks of a range are."""
    n_true = np.count_nonzero(condition)
    if n_true in (0, condition.size):
        return broadcast(if_true if n_true > 0 else if_false, np.broadcast(condition, if_true, if_false).shape)
    return np.where(condition, if_true, if_false)


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """`np.power`, with a single exponent passed as a plain number, for which NumPy has fast paths."""
    if exponent.size != 1 or base.dtype.kind != "f":
        return np.power(base, exponent)
    return base if exponent.item() == 1 else np.power(base, exponent.item())


def _softplus(x: np.ndarray) -> np.ndarray:
    """log(1 + exp(x)), without overflow."""
    if x.size > LARGE_ARRAY and x.max() < LARGEST_EXPONENT:
        result = np.exp(x)
        return np.log1p(result, out=result)
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _log1mexp(x: np.ndarray) -> np.ndarray:
    """log(1 − exp(x)) for x ≤ 0, by whichever of two formulas is accurate at x."""
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def on_distinct_columns(function: Kernel, *arguments: np.ndarray) -> np.ndarray | list[np.ndarray]:
    """Apply a costly elementwise function to (particles, rows) arrays, computing equal columns only once.

    Count data repeat a few values many times, and so does a term such as gammaln(y + alpha). We guess from the first
    particle which columns are equal, and then check that on all the particles.
    """
    by_row = [a for a in arguments if a.ndim > 1 and a.shape[1] > 1 and a.size]
    if not by_row or np.broadcast(*arguments).size < WORTH_MERGING:
        return function(*arguments)
    # Equal columns get equal fingerprints: the sum over the arguments of each column's first entry.
    fingerprints = sum(a[0].reshape(a.shape[1], -1)[:, 0] for a in by_row)
    _, distinct, places = np.unique(fingerprints, return_index=True, return_inverse=True)
    saves_half = 2 * len(distinct) <= len(places)
    if not saves_half or not all((a.take(distinct[places], axis=1) == a).all() for a in by_row):
        return function(*arguments)
    result = function(*(a.take(distinct, axis=1) if a.shape[1] > 1 else a for a in arguments))
    return [r.take(places, axis=1) for r in result] if isinstance(result, list) else result.take(places, axis=1)


def _clip(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """PyTensor's `clip`. Unlike in NumPy's, a bound of NaN is ignored, and the lower bound is tested first."""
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
    ps.math.TriGamma: partial(special.zeta, 2),  # The trigamma function is Hurwitz's ζ(2, x).
}
