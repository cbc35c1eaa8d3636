"""A linear Gaussian state-space model with one series."""

from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified
from pymc_scores.errors import ScoreError

_MATRICES = ("state_intercept", "obs_intercept", "transition", "design", "selection", "obs_cov", "state_cov")


@dataclass(frozen=True, eq=False)
class StateSpace:
    """The state starts at zero, moves by x ← Tx + c + N(0, W), and is seen as y = offset + Zx + N(0, H).

    `offset`, Z and H broadcast against the rows. T, c and W have a leading axis of time, whose last entry goes on.
    """

    offset: Variable
    Z: Variable
    H: Variable
    T: Variable
    c: Variable
    W: Variable
    times: np.ndarray  # of the rows
    size: int  # of the state

    @property
    def graphs(self) -> list[Variable]:
        return [self.offset, self.Z, self.H, self.T, self.c, self.W]


def _read_filter(dist: Variable, name: str, data: np.ndarray) -> tuple[StateSpace, np.ndarray]:
    """The matrices that a model of pymc-extras hands to its filter, and which rows are not missing."""
    loops = {v.owner for v in ancestors([dist]) if v.owner and getattr(v.owner.op, "name", "") == "forward_kalman_pass"}
    found: dict[str | None, Variable] = {}
    if len(loops) == 1 and data.shape[1:] == (1,):
        (loop,) = loops
        inner = list(ancestors(loop.op.inner_outputs))
        found = {v.name: v for v in inner if isinstance(v, Constant)}
        for v in [*loop.op.outer_seqs(loop.inputs), *loop.op.outer_non_seqs(loop.inputs)]:
            while (
                v.name not in _MATRICES and v.owner and isinstance(v.owner.op, Subtensor | SpecifyShape | CheckAndRaise)
            ):
                v = v.owner.inputs[0]
            found[v.name] = v
        # A matrix that was computed, such as the intercept of a regression, has no name. A wrong guess is refused.
        if None in found and len(lacking := [key for key in _MATRICES if key not in found]) == 1:
            found[lacking[0]] = loop.op.outer_seqs(loop.inputs)[-1]
    if not found.keys() >= set(_MATRICES) or (found["transition"].ndim, found["state_intercept"].ndim) != (2, 1):
        raise _not_covered(name)
    c, d, T, Z, R, H, Q = (found[key] for key in _MATRICES)
    # The filter starts from the first entries of its two recurrent outputs, and knows a gap by a special value.
    x0, P0 = (v.owner.inputs[1][0] for v in loop.op.outer_sitsot(loop.inputs))
    tests = (v for v in inner if v.owner and isinstance(getattr(v.owner.op, "scalar_op", None), ps.EQ) and v.ndim == 1)
    fills = [evaluate([v.owner.inputs[1]])[0].item() for v in tests if v.owner.inputs[0] is loop.op.inner_inputs[0]]
    size = simplified(x0).type.shape[0]
    W = R @ Q @ R.mT
    if W.ndim > 2 or size is None:
        raise ScoreError(f"The state's noise in '{name}' changes with time, which is not covered. Keep it constant.")
    T, c, W = [pt.stack(pair) for pair in ((pt.zeros_like(T), T), (x0, c), (P0, W))]
    system = StateSpace(d[..., 0], Z[..., 0, :], H[..., 0, 0], T, c, W, np.arange(len(data)), size)
    return system, np.flatnonzero(~np.isin(data[:, 0], fills))


def _read_autoregression(dist: Variable, name: str, data: np.ndarray) -> tuple[StateSpace, np.ndarray]:
    """The companion form of the stationary series that pymc-extras writes for a pure autoregression."""
    if data.shape[1:] != (1,):
        raise _not_covered(name)
    slopes, effects, noise, regressors = dist.owner.inputs[:4]
    size = slopes.type.shape[1]
    rows = np.arange(len(data))
    lags = np.arange(size + 1)
    first = np.eye(size)[0]
    apart = np.abs(lags[:, None] - lags)
    # The Yule–Walker equations give the covariances of the first state.
    equations = np.eye(size + 1) - pt.tensordot(slopes[0], 1.0 * (apart[1:, :, None] == lags), 1)
    P0 = pt.linalg.solve(equations, noise[0, 0] * (lags == 0), b_ndim=1)[apart[1:, 1:]]
    T = first[:, None] * slopes + np.eye(size, k=-1)
    W = noise * np.outer(first, first)
    offset = (regressors * effects).sum(axis=1)
    zero = pt.zeros((2, size))
    matrices = pt.stack([pt.zeros_like(T), T]), zero, pt.stack([P0, W])
    return StateSpace(offset, pt.constant(first), pt.constant(0.0, dtype="float64"), *matrices, rows, size), rows


def _not_covered(name: str) -> ScoreError:
    return ScoreError(
        f"The state-space model of '{name}' can be scored if it has one series, the standard filter, and a "
        "transition that is the same at all times. Build one model for each series."
    )


STATE_SPACES = {"KalmanFilter": _read_filter, "StationaryVAR": _read_autoregression}
