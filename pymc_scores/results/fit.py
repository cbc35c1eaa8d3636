"""Whether a model fits: under a right one, each row's place in its predictive is uniform and independent of the rest.

Dawid (1984). Statistical theory: the prequential approach. Journal of the Royal Statistical Society A 147, 278–292.
"""

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.special import chdtrc

MISFIT = 0.001  # a p-value under which the report says so
MIN_VALUES = 5  # below which χ² is no guide
COMPONENTS = 4  # location, spread, skew and tails
SHARE_OF_EXTREME = 0.25  # of the test's level


def uniformity_p(values: np.ndarray) -> float:
    """Neyman's smooth test, joined by Bonferroni's rule to one of the most extreme value, which a polynomial misses."""
    u = values[np.isfinite(values)]
    if len(u) < MIN_VALUES:
        return np.nan
    means = legvander(2 * u - 1, COMPONENTS).mean(axis=0)[1:]
    smooth = chdtrc(COMPONENTS, len(u) * (2 * np.arange(1, COMPONENTS + 1) + 1) @ means**2)
    extreme = 2 * len(u) * min(u.min(), 1 - u.max())
    return float(min(smooth / (1 - SHARE_OF_EXTREME), extreme / SHARE_OF_EXTREME, 1))
