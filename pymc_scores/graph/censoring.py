"""Treat censored observations that are written as a ``pm.Potential`` as rows of data.

A survival model often has an observed variable for the times of the events, and a Potential that holds log P(T > t) for
each censored row. All that is seen of such a row is that it lies in the tail. So it is described here as a binary
observation that equals 1, and whose log probability is the Potential's term for that row.
"""

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.graph.factors import JITTER, Factors, Observed, ParameterVector
from pymc_scores.spaces.integers import Categories

ROUNDING = 1e-12  # A probability that moves the wrong way by less than this still counts as monotone.
WELL_BELOW_ONE = 0.5  # A tail probability must fall below this somewhere, or it may be a constant.
# The positive values at which a supposed tail probability is tried, as multiples of the size of the data.
RELATIVE_GRID = np.logspace(-40, 8, 49)
N_TRIALS = 2  # It is tried at this many random parameter vectors, near the initial one.


def censored_rows(name: str, logp: Variable, count: int) -> Observed:
    """A binary observed variable for `count` censored rows, given the log probability of the tail of each.

    Its log density is `logp` at the data, which are all 1. It is 0 at a value of 0, and so is not normalised.
    """
    value = pt.tensor(name, shape=(count,), dtype="int64")
    return Observed(
        name=name,
        value=value,
        data=np.ones(count, int),
        logp=value * pt.specify_shape(logp, count),
        dist=None,
        support=Categories(lower=0.0, upper=1.0),
        layout=xr.DataArray(np.zeros(count), dims=f"{name}_dim_0"),
        positions=np.arange(count),
        is_censored=True,
    )


def with_tails_as_censored(factors: Factors) -> Factors:
    """The model, with each hand-written likelihood that is in fact a tail probability turned into censored rows.

    The user may declare a Potential to be the likelihood of a ``pm.Data`` that holds censoring times. That is
    recognised only if the model has another observed variable, for the events.
    """
    # A likelihood that is written as a Potential has no PyMC distribution, and no declared support.
    hand_written = [o for o in factors.observed if o.dist is None and not o.support.declared and o.logp.ndim == 1]
    if len(hand_written) == len(factors.observed):
        return factors
    censored = []
    for observed in hand_written:
        if observed.data.ndim == 1 and _is_tail(observed, factors):
            logp_at_data = clone_replace(observed.logp, {observed.value: pt.constant(observed.data)})
            censored.append(censored_rows(observed.name, logp_at_data, len(observed.data)))
    return factors.without(latents=[], replaced=censored)


def _is_tail(observed: Observed, factors: Factors) -> bool:
    """Whether exp(logp) behaves like a cdf or a survival function of the variable's value, and not like a density.

    In each row it must be monotone, reach 1, and fall well below 1. That is tried on a grid of positive values, and
    failing that on the whole line.
    """
    vector = ParameterVector(factors)
    other_data = {other.value: pt.constant(other.data) for other in factors.observed if other is not observed}
    log_density = NumPyFunction([vector.theta, observed.value], clone_replace(vector.bind([observed.logp]), other_data))

    def is_tail_on(grid: np.ndarray, theta: np.ndarray) -> bool:
        probabilities = np.exp([log_density(theta, np.full(observed.data.shape, x))[0] for x in grid])  # (grid, rows)
        changes = np.nan_to_num(np.diff(probabilities, axis=0))
        is_monotone = (changes <= ROUNDING).all(axis=0) | (changes >= -ROUNDING).all(axis=0)
        highest = np.fmax.reduce(probabilities)  # Unlike max and min, these two skip any NaN.
        lowest = np.fmin.reduce(probabilities)
        return bool(is_monotone.all() and np.allclose(highest, 1) and (lowest < WELL_BELOW_ONE).all())

    positive = (1 + np.abs(observed.data).max()) * RELATIVE_GRID
    whole_line = np.concatenate([-positive[::-1], positive])
    thetas = vector.initial + np.random.default_rng(0).uniform(-JITTER, JITTER, (N_TRIALS, vector.size))
    with np.errstate(all="ignore"):
        for grid in (positive, whole_line):
            if all(is_tail_on(grid, theta) for theta in thetas):
                return True
    return False
