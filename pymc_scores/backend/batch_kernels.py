"""Fast NumPy versions of PyTensor operations, such as a Cholesky factorisation, for a whole batch of inputs at once.

PyTensor's `Blockwise` applies a core operation to each member of a batch, for example to each of 1000 covariance
matrices. Without a compiler it does so in a Python loop. Each kernel here does the same work in a few NumPy calls. A
kernel is a function from an operation's input arrays to its outputs. The first `batch_ndim` axes of each array run over
the batch, and they broadcast against each other.
"""

from functools import partial
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply
from pytensor.tensor.basic import Join, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import IncSubtensor, unflatten_index_variables
from scipy.linalg import lapack

from pymc_scores.backend.elementwise import Kernel, broadcast, memory_order

# A triangular system is solved by substitution, for the whole batch at once, if it has at most SMALL_SYSTEM equations,
# or if the batch has over LARGE_BATCH members for each entry of the right-hand side. Otherwise LAPACK is faster, though
# it must be called once for each member.
SMALL_SYSTEM = 12
LARGE_BATCH = 4


def batch_kernel(op: Blockwise | IncSubtensor | Split, node: Apply) -> Kernel | None:
    """The kernel for this node of a graph, or None if there is none here."""
    core = op.core_op if isinstance(op, Blockwise) else op
    batch_ndim = op.batch_ndim(node) if isinstance(op, Blockwise) else 0
    order = memory_order(node.outputs[0])  # This is the faster layout for the result: row-major or column-major.
    match core:
        case ViewOp():
            return np.asarray
        case Dot():
            return _matmul
        case Cholesky() if node.outputs[0].dtype == "float64":
            return partial(_cholesky, core.lower)
        case SolveTriangular() if node.outputs[0].dtype == "float64":
            return partial(_solve_triangular, core.lower, core.unit_diagonal, core.b_ndim)
        case Solve() if core.assume_a in ("gen", "sym") and node.outputs[0].dtype == "float64":
            return partial(_solve, core.assume_a == "sym", core.lower, core.b_ndim)
        case Join():
            return partial(_join, order, batch_ndim, core.axis)
        case Split():
            return partial(_split, (batch_ndim + core.axis) % node.inputs[0].ndim)
        # The inputs are x, y and then the indices, which `_write` needs to be the same for the whole batch.
        case IncSubtensor() if not batch_ndim or all(all(index.type.broadcastable) for index in node.inputs[2:]):
            return partial(_write, order, batch_ndim, core.idx_list, core.set_instead_of_inc)
    return None


def _join(order: Literal["C", "F"], batch_ndim: int, axis: int, *parts: np.ndarray) -> np.ndarray:
    """Concatenate the parts along a core `axis`, after broadcasting their batch axes."""
    batch = np.broadcast_shapes(*(part.shape[:batch_ndim] for part in parts))
    whole = [np.asarray(broadcast(p, batch + p.shape[batch_ndim:]), order=order) for p in parts]
    return np.concatenate(whole, batch_ndim + axis)


def _split(axis: int, x: np.ndarray, lengths: np.ndarray) -> np.ndarray | list[np.ndarray]:
    """Cut x along an axis into parts of these lengths."""
    # Shapes cannot vary over a batch, so the first member's lengths hold for all.
    first_lengths = lengths.reshape(-1, lengths.shape[-1])[0]
    ends = [0, *accumulate(first_lengths.tolist())]
    if ends[-1] != x.shape[axis]:
        raise ValueError(f"Split sizes sum to {ends[-1]}; expected {x.shape[axis]}")
    earlier_axes = [slice(None)] * axis
    parts = [x[*earlier_axes, start:stop] for start, stop in pairwise(ends)]
    return parts if len(parts) > 1 else parts[0]


def _write(
    order: Literal["C", "F"],
    batch_ndim: int,
    idx_list: tuple,
    overwrite: bool,
    x: np.ndarray,
    y: np.ndarray,
    *indices: np.ndarray,
) -> np.ndarray:
    """A copy of x after `x[index] = y`, or after `x[index] += y` unless `overwrite` is set.

    PyTensor holds the index as a template `idx_list` and the numbers `indices` that fill it. It is the same for the
    whole batch.
    """
    batch = np.broadcast_shapes(x.shape[:batch_ndim], y.shape[:batch_ndim])
    result = np.array(np.broadcast_to(x, batch + x.shape[batch_ndim:]), order=order)
    index = unflatten_index_variables([i.item() for i in indices], idx_list)
    # The final `...` makes this a view of `result` even if the index picks a single number.
    place = result[(*[slice(None)] * batch_ndim, *index, ...)]
    # If y has fewer core axes than its place, the missing ones go after the batch axes, so that it broadcasts.
    y = np.expand_dims(y, tuple(range(batch_ndim, batch_ndim + place.ndim - y.ndim)))
    if overwrite:
        place[...] = y
    else:
        place += y
    return result


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The product a @ b. If one factor is the same for the whole batch, a single BLAS call can often do it."""
    b_is_shared = b.size == b.shape[-2] * b.shape[-1]
    if b_is_shared and a.size:
        return (a.reshape(-1, a.shape[-1]) @ b.reshape(b.shape[-2:])).reshape(*a.shape[:-1], b.shape[-1])
    a_is_shared = a.size == a.shape[-2] * a.shape[-1]
    if a_is_shared and b.shape[-1] == 1 and b.size:
        return (b.reshape(-1, b.shape[-2]) @ a.reshape(a.shape[-2:]).T).reshape(*b.shape[:-2], a.shape[-2], 1)
    return a @ b


def _cholesky(lower: bool, a: np.ndarray) -> np.ndarray:
    """The Cholesky factor of each matrix. As in PyTensor, one that is not positive definite gives NaN."""
    try:
        return np.linalg.cholesky(a, upper=not lower)
    except np.linalg.LinAlgError:
        # NumPy refuses the whole batch if one matrix fails, so we take them one at a time.
        factors = np.empty(a.shape)
        for i in np.ndindex(a.shape[:-2]):
            factor, failed = lapack.dpotrf(a[i], lower=lower)
            factors[i] = np.nan if failed else factor
        return factors


def _solve(symmetric: bool, lower: bool, b_ndim: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The solution of ax = b, where b is a vector or a matrix as `b_ndim` is 1 or 2.

    As in PyTensor, only one triangle of a symmetric matrix is read, and a singular matrix gives NaN.
    """
    if symmetric:
        triangle = np.tri(a.shape[-1], dtype=bool)
        a = np.where(triangle if lower else triangle.T, a, a.mT)
    is_singular = np.linalg.slogdet(a).sign == 0
    a = np.where(is_singular[..., None, None], np.nan, a)
    return np.linalg.solve(a, b) if b_ndim == 2 else np.linalg.solve(a, b[..., None])[..., 0]


def _solve_triangular(lower: bool, unit_diagonal: bool, b_ndim: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The solution of ax = b for a triangular matrix a. As in PyTensor, a singular matrix gives NaN."""
    b = b[..., None] if b_ndim == 1 else b
    size = a.shape[-1]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x = np.array(np.broadcast_to(b, batch + b.shape[-2:]), float)
    if size <= SMALL_SYSTEM or np.prod(batch) > LARGE_BATCH * size * b.shape[-1]:
        diagonal = np.diagonal(a, axis1=-2, axis2=-1)
        # A zero anywhere on a diagonal makes that matrix singular, so the whole diagonal is replaced by NaN.
        diagonal = np.where(diagonal.all(axis=-1, keepdims=True), diagonal, np.nan)
        for i in range(size) if lower else reversed(range(size)):
            solved = slice(i) if lower else slice(i + 1, None)
            x[..., i, :] -= np.einsum("...j,...jk->...k", a[..., i, solved], x[..., solved, :])
            if not unit_diagonal:
                x[..., i, :] /= diagonal[..., i, None]
    else:
        a = np.broadcast_to(a, batch + a.shape[-2:])
        for i in np.ndindex(batch):  # type: ignore[assignment]
            # LAPACK wants column-major order, which the transpose has without a copy.
            solution, failed = lapack.dtrtrs(a[i].T, x[i], lower=not lower, trans=1, unitdiag=unit_diagonal)
            x[i] = np.nan if failed else solution
    return x[..., 0] if b_ndim == 1 else x
