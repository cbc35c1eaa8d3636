"""Keep the parameter values at which a density is checked close enough to the data for the checks to work.

A hand-written density is checked at a few points, which are made by perturbing the initial values of its parameters.
The right size of a perturbation depends on the units of the predictors. Adding 0.3 to the coefficient of a date in
seconds would put the mean millions away from the data, where a numerical integral cannot find it. So each parameter's
perturbation is shrunk until it changes the log likelihood only moderately.
"""

from collections.abc import Callable

import numpy as np

# A moderate change of the log likelihood is at most this multiple of (its absolute value + the number of data values).
MOST_CHANGE = 10
SHRINKAGES = 10.0 ** -np.arange(20)  # The factors 1, 0.1, 0.01, … are tried in turn.


def within_reach(
    points: np.ndarray, origin: np.ndarray, log_likelihood: Callable[[np.ndarray], np.ndarray], n_values: int
) -> np.ndarray:
    """The points, with each parameter drawn towards `origin` until moving it alone has a moderate effect.

    `points` has the shape (points, parameters), and `origin` holds the initial values. `log_likelihood` takes one
    vector of parameters, and `n_values` is the number of values in the data.
    """
    with np.errstate(all="ignore"):
        level = log_likelihood(origin)
        allowed = MOST_CHANGE * (abs(level) + n_values)

        def is_moderate(step: np.ndarray) -> bool:
            return all(abs(log_likelihood(origin + sign * step) - level) <= allowed for sign in (-1, 1))

        def shrinkage(step: np.ndarray) -> float:
            return next((factor for factor in SHRINKAGES if is_moderate(factor * step)), 0.0)

        if not np.isfinite(level) or all(is_moderate(point - origin) for point in points):
            return points
        # Row i moves parameter i alone, by as much as any of the points does.
        steps = np.diag(np.abs(points - origin).max(axis=0))
        shrinkages = [shrinkage(step) for step in steps]
    return origin + (points - origin) * shrinkages
