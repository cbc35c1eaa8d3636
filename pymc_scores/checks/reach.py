"""Keep the points at which a density is inspected within reach of the data, whatever the units of the predictors.

A step of 0.3 in the slope of a date would put the mean millions away from the data, where no check can find it.
"""

from collections.abc import Callable

import numpy as np

MOST_CHANGE = 10  # of the log likelihood, as a multiple of its own size plus the number of values
SHRINKAGES = 10.0 ** -np.arange(20)


def within_reach(
    points: np.ndarray, origin: np.ndarray, log_likelihood: Callable[[np.ndarray], np.ndarray], n_values: int
) -> np.ndarray:
    """The points, with each coordinate drawn towards `origin` until it alone changes the likelihood moderately."""
    with np.errstate(all="ignore"):
        level = log_likelihood(origin)
        allowed = MOST_CHANGE * (abs(level) + n_values)

        def is_moderate(step: np.ndarray) -> bool:
            return all(abs(log_likelihood(origin + sign * step) - level) <= allowed for sign in (-1, 1))

        if not np.isfinite(level) or all(is_moderate(point - origin) for point in points):
            return points
        steps = np.diag(np.abs(points - origin).max(axis=0))
        shrinkages = [next((own for own in SHRINKAGES if is_moderate(own * step)), 0.0) for step in steps]
    return origin + (points - origin) * shrinkages
