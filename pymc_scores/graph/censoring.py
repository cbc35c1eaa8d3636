"""Censored rows that are written as a Potential: the log probability of a tail for each."""

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.graph.factors import Factors, Observed, ParameterVector
from pymc_scores.spaces.integers import Categories

ROUNDING = 1e-12  # of a probability
WELL_BELOW_ONE = 0.5  # a tail probability must fall at least this far, or it may be a constant


def censored_rows(name: str, logp: Variable, count: int) -> Observed:
    """What is seen of each such row is the event that it lies in the tail."""
    value = pt.tensor(name, shape=(count,), dtype="int64")
    layout = xr.DataArray(np.zeros(count), dims=f"{name}_dim_0")
    logp = value * pt.specify_shape(logp, count)
    return Observed(
        name, value, np.ones(count, int), logp, None, Categories(0.0, 1.0), layout, np.arange(count), is_censored=True
    )


def with_tails_as_censored(factors: Factors) -> Factors:
    """Beside the events, a Potential that is a tail probability of its pm.Data stands for censored rows."""
    candidates = [o for o in factors.observed if o.dist is None and not o.support.declared and o.logp.ndim == 1]
    tails = [
        censored_rows(o.name, clone_replace(o.logp, {o.value: pt.constant(o.data)}), len(o.data))
        for o in candidates
        if len(candidates) < len(factors.observed) and o.data.ndim == 1 and _is_tail(o, factors)
    ]
    return factors.without([], tails)


def _is_tail(o: Observed, factors: Factors) -> bool:
    """Whether it is monotone in the value, and reaches a probability of 1 at one end for any parameters."""
    vector = ParameterVector(factors)
    rng = np.random.default_rng(0)
    others = {other.value: pt.constant(other.data) for other in factors.observed if other is not o}
    function = NumPyFunction([vector.theta, o.value], clone_replace(vector.bind([o.logp]), others))
    sizes = (1 + np.abs(o.data).max()) * np.logspace(-40, 8, 49)

    def passes(theta: np.ndarray, grid: np.ndarray) -> bool:
        levels = np.exp([function(theta, np.full(o.data.shape, x))[0] for x in grid])
        steps = np.nan_to_num(np.diff(levels, axis=0))
        is_monotone = (steps <= ROUNDING).all(axis=0) | (steps >= -ROUNDING).all(axis=0)
        return bool(
            is_monotone.all()
            and np.allclose(np.fmax.reduce(levels), 1)
            and (np.fmin.reduce(levels) < WELL_BELOW_ONE).all()
        )

    thetas = vector.initial + rng.uniform(-0.3, 0.3, (2, vector.size))
    with np.errstate(all="ignore"):
        return any(all(passes(theta, g) for theta in thetas) for g in (sizes, np.concatenate([-sizes[::-1], sizes])))
