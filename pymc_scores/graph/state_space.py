"""Describe a linear Gaussian state-space model by its matrices, and read those out of a model of pymc-extras.

A score needs the predictive distribution of each observation given the earlier ones, as a function that can be run for
many parameter values at once. The package's own Kalman filter gives that from a `StateSpace`. pymc-extras keeps the
matrices inside the graph of its observed variable, so they are looked for there. To catch a wrong reading, the
likelihood from the matrices is later compared with that of pymc-extras. Only models of one series are read.
"""

from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified
from pymc_scores.errors import ScoreError

# pymc-extras writes a model as x ← Tx + c + R·N(0, Q) and y = d + Zx + N(0, H). These are its names for the matrices
# c, d, T, Z, R, H and Q.
_MATRICES = ("state_intercept", "obs_intercept", "transition", "design", "selection", "obs_cov", "state_cov")
_WRAPPERS = (Subtensor, SpecifyShape, CheckAndRaise)


@dataclass(frozen=True, eq=False)
class StateSpace:
    """A hidden state vector that moves by x ← Tx + c + N(0, W), and is seen in each row as y = offset + Zx + N(0, H).

    T, c and W have a leading axis of time, and their last entries hold for all later times. The state is zero before
    the first move, so c[0] and W[0] are the mean and covariance of the first state. `offset`, Z and H have an entry for
    each row of the data, or one for all.
    """

    offset: Variable
    Z: Variable
    H: Variable
    T: Variable
    c: Variable
    W: Variable
    times: np.ndarray  # the time of each row
    size: int  # the length of the state vector

    @property
    def graphs(self) -> list[Variable]:
        return [self.offset, self.Z, self.H, self.T, self.c, self.W]


def _read_filter(dist: Variable, name: str, data: np.ndarray) -> tuple[StateSpace, np.ndarray]:
    """The system that pymc-extras hands to its Kalman filter, and the indices of the rows that are not missing.

    `dist` is the distribution of the observed variable `name`, whose `data` must have the shape (times, 1).
    """
    loops = {v.owner for v in ancestors([dist]) if v.owner and getattr(v.owner.op, "name", "") == "forward_kalman_pass"}
    if len(loops) != 1 or data.shape[1:] != (1,):
        raise _not_covered(name)
    (loop,) = loops
    found = _named_inputs(loop)
    if not found.keys() >= set(_MATRICES):
        raise _not_covered(name)
    c, d, T, Z, R, H, Q = (found[key] for key in _MATRICES)
    if T.ndim != 2 or c.ndim != 1:  # A further axis would be one of time.
        raise _not_covered(name)
    # The Scan carries the state's mean and covariance from step to step, each in a buffer that begins with its initial
    # value. A buffer is an empty array into which input 1 was written, and that input is the initial value with a
    # leading axis of length 1. PyTensor's name for a state that is carried over one step is "sitsot".
    first_mean, first_cov = (buffer.owner.inputs[1][0] for buffer in loop.op.outer_sitsot(loop.inputs))
    missing_codes = _missing_codes(loop)
    size = simplified(first_mean).type.shape[0]
    W = R @ Q @ R.mT
    if W.ndim > 2 or size is None:
        raise ScoreError(f"The state's noise in '{name}' changes with time, which is not covered. Keep it constant.")
    # The index 0 picks the only observed series. The first entries of T, c and W make the first state.
    system = StateSpace(
        offset=d[..., 0],
        Z=Z[..., 0, :],
        H=H[..., 0, 0],
        T=pt.stack([pt.zeros_like(T), T]),
        c=pt.stack([first_mean, c]),
        W=pt.stack([first_cov, W]),
        times=np.arange(len(data)),
        size=size,
    )
    return system, np.flatnonzero(~np.isin(data[:, 0], missing_codes))


def _named_inputs(loop: Apply) -> dict[str | None, Variable]:
    """The arrays that the filter's Scan reads, by name. They are constants inside it, or inputs to it."""
    found = {v.name: v for v in ancestors(loop.op.inner_outputs) if isinstance(v, Constant)}
    sequences = loop.op.outer_seqs(loop.inputs)
    for var in [*sequences, *loop.op.outer_non_seqs(loop.inputs)]:
        # A matrix may reach the Scan through slices and checks of its shape, which do not carry its name.
        while var.name not in _MATRICES and var.owner and isinstance(var.owner.op, _WRAPPERS):
            var = var.owner.inputs[0]
        found[var.name] = var
    # A matrix that was computed, such as the intercept of a regression, has no name. If just one is lacking, it is
    # taken to be the last sequence.
    lacking = [key for key in _MATRICES if key not in found]
    if None in found and len(lacking) == 1:
        found[lacking[0]] = sequences[-1]
    return found


def _missing_codes(loop: Apply) -> list[float]:
    """The numbers that stand for a missing observation, which the filter finds by the test ``y == code``."""
    observation = loop.op.inner_inputs[0]
    codes = []
    for var in ancestors(loop.op.inner_outputs):
        is_equality = var.owner is not None and isinstance(getattr(var.owner.op, "scalar_op", None), ps.EQ)
        if is_equality and var.ndim == 1 and var.owner.inputs[0] is observation:
            (code,) = evaluate([var.owner.inputs[1]])
            codes.append(code.item())
    return codes


def _read_autoregression(dist: Variable, name: str, data: np.ndarray) -> tuple[StateSpace, np.ndarray]:
    """The system of a stationary autoregression of order p, and the indices of all the rows.

    pymc-extras gives a pure autoregression a distribution of its own, without a filter. It is put here in companion
    form: the state holds the last p deviations from the regression on any covariates, and the first of them is seen
    without noise.
    """
    if data.shape[1:] != (1,):
        raise _not_covered(name)
    coefficients, effects, noise_variance, covariates = dist.owner.inputs[:4]
    p = coefficients.type.shape[1]  # With one series, the coefficients have shape (1, p) and the variance (1, 1).

    # The autocovariances γ[0], ..., γ[p] solve the Yule–Walker equations: γ[k] − Σ coefficient[j]·γ[|k − j|], summed
    # over the lags j = 1, ..., p, is the noise variance for k = 0, and is zero for the other k.
    lags = np.arange(p + 1)
    distances = np.abs(lags[:, None] - lags)
    picks_gamma = (distances[1:, :, None] == lags).astype(float)  # [j − 1, k, m] is 1 if |k − j| = m
    equations = np.eye(p + 1) - pt.tensordot(coefficients[0], picks_gamma, axes=1)
    right_side = noise_variance[0, 0] * np.eye(p + 1)[0]
    autocovariances = pt.linalg.solve(equations, right_side, b_ndim=1)
    first_cov = autocovariances[distances[1:, 1:]]

    # The first row of T makes the new value, and the other rows shift the older ones along.
    newest = np.eye(p)[0]
    T = newest[:, None] * coefficients + np.eye(p, k=-1)
    W = noise_variance * np.outer(newest, newest)
    rows = np.arange(len(data))
    system = StateSpace(
        offset=(covariates * effects).sum(axis=1),
        Z=pt.constant(newest),
        H=pt.constant(0.0, dtype="float64"),
        T=pt.stack([pt.zeros_like(T), T]),
        c=pt.zeros((2, p)),
        W=pt.stack([first_cov, W]),
        times=rows,
        size=p,
    )
    return system, rows


def _not_covered(name: str) -> ScoreError:
    return ScoreError(
        f"The state-space model of '{name}' can be scored if it has one series, the standard filter, and a "
        "transition that is the same at all times. Build one model for each series."
    )


# The reader for each of the distributions of pymc-extras, by the name of its class.
STATE_SPACES = {"KalmanFilter": _read_filter, "StationaryVAR": _read_autoregression}
