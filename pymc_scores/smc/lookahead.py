"""Centre an importance proposal among the posteriors to come, so that its draws serve for longer.

The data arrive in steps, each of one row or one group of rows. The sampler draws from a proposal, and reweights those
draws by each new step until the posterior has moved too far from them. The posterior mean wanders like a random walk,
which stays near its own average about three times as long as near its origin. So we forecast the coming means from the
coming data, and centre the proposal at their average. The importance weights allow for the shift, so the draws still
estimate the same posterior means.
"""

import numpy as np

from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position, Target

# The proposal stays within this squared distance δ² of the first and last posteriors that it serves, in standard
# deviations. At that distance its effective sample size is exp(−δ²) of what it would be without a shift.
REACH = 0.4
# After t steps with d parameters, we read ahead by MIN_STEPS + t × min(1, STEPS_PER_STEP_SEEN / d) steps. The posterior
# moves out of reach sooner if it has seen fewer steps, or has more parameters.
MIN_STEPS = 4
STEPS_PER_STEP_SEEN = 3
MAX_STEPS = 4096  # This bounds the cost of one forecast.


def shift_ahead(target: Target, shape: LocationScale, position: Position, horizon: int) -> np.ndarray:
    """The shift to give the centre of `shape`, a fit to the posterior at `position`, in its standardised coordinates.

    It is the average of the present posterior mean and the next few. We take as many as we can while the first and the
    last of them stay within `REACH` of that average. No step from `horizon` on is read.

    The standardised coordinates z are those of θ = centre + z @ root, so each row of `shape.root` is a move of one
    standard deviation. `position` counts the whole steps seen, and `target` gives the log likelihood of later ones.
    """
    d = len(shape.centre)
    step = position.steps
    worth_reading = MIN_STEPS + min(step, STEPS_PER_STEP_SEEN * step // d)
    count = min(horizon - step, worth_reading, MAX_STEPS)
    if count < 2:
        return np.zeros(d)
    centre_and_neighbours = shape.centre + np.vstack([np.zeros(d), shape.root, -shape.root])
    increments = target.increments(centre_and_neighbours, step, step + count)
    with np.errstate(invalid="ignore"):  # A step of zero likelihood gives NaN, which counts as out of reach.
        increments[:, 0] *= 1 - position.fraction  # The posterior has seen this fraction of the first step already.
        path = _forecast_means(increments)
        averages = np.cumsum(path, axis=0) / np.arange(1, count + 2)[:, None]
        from_first = np.vecdot(averages, averages)
        from_last = np.vecdot(path - averages, path - averages)
        is_within_reach = np.maximum(from_first, from_last) <= REACH
    # The first average is zero, so it is always within reach. The appended False ends the search if all the others are.
    first_out_of_reach = np.argmin(np.append(is_within_reach, False))
    return averages[first_out_of_reach - 1]


def _forecast_means(increments: np.ndarray) -> np.ndarray:
    """The standardised posterior mean now and after each further step, with the shape (steps + 1, parameters).

    `increments` has the log likelihood of each step in a column. Its rows are for the centre, then for one standard
    deviation up each axis, and then for one down each. Finite differences of these give a Newton step on each axis.
    """
    d = len(increments) // 2
    here, above, below = np.split(np.cumsum(increments, axis=1).T, [1, d + 1], axis=1)
    slope = (above - below) / 2
    precision = 1 + np.maximum(2 * here - above - below, 0)  # The present posterior contributes the 1.
    return np.vstack([np.zeros(d), slope / precision])
