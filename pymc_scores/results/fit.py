"""A test of whether a model fits, from its one-step predictions.

Let uₜ = P(Yₜ ≤ yₜ | the earlier rows), the probability integral transform of row t. Under a right model the uₜ are
independent and uniform on (0, 1), so a test of their uniformity is a test of the model. The uₜ depend on the order in
which the rows are taken, and there may be a set of them for each of several random orders.

Dawid (1984). Statistical theory: the prequential approach. Journal of the Royal Statistical Society A 147, 278–292.
"""

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.special import chdtrc

MISFIT = 0.001  # Under this p-value, the printed report says that the model does not fit.
MIN_VALUES = 5  # With fewer values the χ² approximation is no guide, and the p-value is NaN.
COMPONENTS = 4  # The first four polynomials detect errors in location, spread, skew and tails.
SHARE_OF_EXTREME = 0.25  # The test of the most extreme value gets this share of the significance level.
# From n values, the statistic's quantile lies above the χ² quantile q by about EXCESS × (q − ONSET)²/n, once q is past
# ONSET. These two were fitted to 300,000 uniform samples of each of five sizes from 5 to 150.
ONSET = 9.5
EXCESS = 0.75


def uniformity_p(values: np.ndarray) -> float:
    """The p-value for the uniformity of `values`, of shape (orders, observations), with NaN where none was predicted.

    It is Neyman's smooth test, joined by Bonferroni's rule to a test of the most extreme value, which a polynomial
    misses. Each order alone would give a valid test, but a different one. So the smooth test takes the mean of its
    components over the orders, and the other takes the median order.
    """
    by_order = [own[np.isfinite(own)] for own in np.atleast_2d(values)]
    count = min(map(len, by_order))
    if count < MIN_VALUES:
        return np.nan
    components = np.mean([_components(own) for own in by_order], axis=0)
    statistic = _on_chi_square_scale(components @ components, count)
    p_smooth = chdtrc(COMPONENTS, statistic)
    # The chance that any of n uniform values lies within d of 0 or 1 is at most 2 × n × d.
    p_extreme = np.median([2 * len(own) * min(own.min(), 1 - own.max()) for own in by_order])
    return float(min(p_smooth / (1 - SHARE_OF_EXTREME), p_extreme / SHARE_OF_EXTREME, 1))


def _components(u: np.ndarray) -> np.ndarray:
    """The means of the first Legendre polynomials, scaled so that each is a standard Normal if `u` is uniform."""
    degrees = np.arange(1, COMPONENTS + 1)
    means = legvander(2 * u - 1, COMPONENTS).mean(axis=0)[degrees]
    return means * np.sqrt(len(u) * (2 * degrees + 1))


def _on_chi_square_scale(statistic: float, count: int) -> float:
    """The smooth test's statistic, shrunk so that it follows a χ² distribution even for a small `count` of values.

    That is the q which solves q + EXCESS × (q − ONSET)²/count = statistic.
    """
    if statistic <= ONSET:
        return statistic
    bend = EXCESS / count
    return ONSET + (np.sqrt(1 + 4 * bend * (statistic - ONSET)) - 1) / (2 * bend)
