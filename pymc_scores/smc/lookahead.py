"""Centre a proposal among the posteriors to come, so that its draws serve for more steps.

The posterior mean wanders like a random walk, which stays near its own average about three times as long as near its
origin. The importance weights allow for the proposal, so no posterior mean changes.
"""

import numpy as np

from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position, Target

REACH = 0.4  # a squared distance δ² in standard deviations, at which a proposal keeps exp(−δ²) of its efficiency
MAX_STEPS = 4096


def shift_ahead(target: Target, shape: LocationScale, position: Position, horizon: int) -> np.ndarray:
    """The mean of the longest run of posterior means, from the present one, that stays within reach of it.

    It is in the standardised coordinates of `shape`, and reads no step from `horizon` on.
    """
    d = len(shape.centre)
    (step, fraction) = position
    count = min(horizon - step, 4 + min(step, 3 * step // d), MAX_STEPS)
    if count < 2:
        return np.zeros(d)
    gains = target.increments(shape.centre + np.vstack([np.zeros(d), shape.root, -shape.root]), step, step + count)
    with np.errstate(invalid="ignore"):  # an impossible step ends the run
        gains[:, 0] *= 1 - fraction
        here, above, below = np.split(np.cumsum(gains, axis=1).T, [1, d + 1], axis=1)
        # One Newton step on each axis, after each further step of the data.
        path = np.vstack([np.zeros(d), (above - below) / 2 / (1 + np.maximum(2 * here - above - below, 0))])
        means = np.cumsum(path, axis=0) / np.arange(1, count + 2)[:, None]
        farthest = np.maximum(np.vecdot(means, means), np.vecdot(path - means, path - means))
    return means[np.argmin(np.append(farthest <= REACH, False)) - 1]
