"""Detect when the posterior means behind a score are too heavy-tailed to be estimated from draws.

The Hyvärinen score needs posterior means of derivatives of the log likelihood in the data. Under Normal noise these
grow like 1/σ², so a few draws with a small σ can decide the mean. `tail_shape` looks for that in the draws themselves.
`vanishing_noise` looks for it in the model, since a sampler may never visit the small σ that matter.
"""

import numpy as np
from arviz_stats.base import array_stats

from pymc_scores.graph.factors import Parameter
from pymc_scores.graph.likelihood import Likelihood
from pymc_scores.predictive.read.outcomes import Outcome

HEAVY = 0.7  # the usual limit on a Pareto k, above which a mean and its standard error are unreliable
FEWEST_DRAWS = 100  # with fewer draws a tail is not judged
TAIL_LENGTH = 3  # the tail is the largest 3√n of n values, as in Pareto-smoothed importance sampling
ROUNDING = 1e-9  # a difference that is a smaller share of the values' size is taken for rounding

LATENT_SIZE = 8  # a variable with more elements than this, or than a quarter of the data, is taken for a latent one
LATENTS_PER_VALUE = 0.9  # with fewer latent elements for each observed value, they cannot fit the data exactly
TESTED_ROWS = 16  # about this many rows are examined
BISECTIONS = 48  # these locate the peak of a row's density to 4·10⁻¹⁵ of the range of the data
NUDGE = 0.1  # the standard deviation of a random move of the latents, to see whether they shift those peaks
FAR_OUT = (10, 12)  # two distances along a log scale, between which the rates of change in its tail are measured
LEAST_GROWTH = 1  # the log curvature must grow by more than this between them for the coordinate to be a noise scale
RATE_TOLERANCE = 0.1  # a prior that falls only this much faster than is needed is still taken to fall too slowly


def tail_shape(statistic: np.ndarray, weights: np.ndarray) -> float:
    """The Pareto k of the draws' contributions to the weighted mean of a positive statistic.

    It is NaN if the draws are too few, or if the largest contributions hardly exceed the median.
    """
    contributions = np.where(weights > 0, weights * statistic, 0)
    ranked = np.sort(contributions)
    tail_length = int(TAIL_LENGTH * np.sqrt(len(ranked)))
    # The tail is measured from the median.
    excesses = ranked[-tail_length:] - ranked[len(ranked) // 2]
    if len(ranked) < FEWEST_DRAWS or not excesses[0] > ROUNDING * ranked[-1]:
        return np.nan
    # Two estimates must agree that the tail is heavy. ArviZ's can be misled by a pile-up of bounded values, and Hill's
    # by a short sample.
    hill = float(np.log(excesses[1:] / excesses[0]).mean())
    if hill <= HEAVY or excesses[0] == excesses[-1]:
        return hill
    return float(np.fmin(hill, array_stats.pareto_khat(contributions[None], r_eff=1.0, tail="right")))


def vanishing_noise(
    parameters: list[Parameter], outcome: Outcome, likelihood: Likelihood, theta: np.ndarray
) -> list[str]:
    """A warning if a noise scale can go to zero so easily that the score's estimate has infinite variance.

    If each observation has a latent variable of its own, the latents can fit the data exactly, and only the prior keeps
    the noise σ from zero. The curvature of the log likelihood in the data grows like 1/σ². Its variance is finite only
    if the prior falls faster than the square of that. So each parameter is moved far out from the typical point
    `theta`, and the two rates are compared. `outcome` is the scored variable.
    """
    y = outcome.observed.data
    index = outcome.index
    sizes = np.array([p.size for p in parameters], int)
    is_latent = np.repeat(sizes > min(LATENT_SIZE, y.size // 4), sizes)
    # With a `marginal`, latents have been integrated out. A rule without derivatives does not read the curvature.
    if outcome.observed.marginal or not outcome.rule.differentiates or is_latent.sum() < LATENTS_PER_VALUE * y.size:
        return []
    # A `whole` likelihood has rows that depend on each other, and cannot be computed for only some of them.
    every = 1 if likelihood.whole else 1 + len(y) // TESTED_ROWS
    arguments = likelihood.arguments(slice(None, None, every))
    tested = y[::every]

    def derivatives(point: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slope and the curvature of the log likelihood in the tested rows, if they held these values."""
        changed = list(arguments)
        changed[2 * index + 1] = values  # The arguments are the rows and the values of each variable in turn.
        # `slopes` multiplies the Hessian by its last argument, so ones give the diagonal if the rows are independent.
        slope, curvature = likelihood.slopes(index, point[None], changed, np.ones(tested.shape))
        return slope[0], curvature[0]

    def peaks(point: np.ndarray) -> np.ndarray:
        """The most likely value of each tested row, within the range of the data."""
        low = np.full(tested.shape, y.min())
        high = np.full(tested.shape, y.max())
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            slope, _ = derivatives(point, middle)
            is_rising = slope > 0
            low = np.where(is_rising, middle, low)
            high = np.where(is_rising, high, middle)
        return low

    def log_curvature(point: np.ndarray) -> float:
        """The log of the largest curvature at the data or at the peaks. A heavy-tailed density bends only at a peak."""
        _, at_data = derivatives(point, tested)
        _, at_peaks = derivatives(point, peaks(point))
        return np.log(np.max([np.abs(at_data).max(), np.abs(at_peaks).max()]))

    nudge = np.where(is_latent, np.random.default_rng(0).normal(0, NUDGE, len(theta)), 0)
    if np.allclose(peaks(theta), peaks(theta + nudge), rtol=0, atol=ROUNDING * np.ptp(y)):
        return []  # The latents do not move the peaks, so the data keep the noise away from zero.
    names = np.repeat([p.name for p in parameters], sizes)
    for coordinate in np.flatnonzero(~is_latent):
        for sign in (-1, 1):  # The noise shrinks with a standard deviation, and with the growth of a precision.
            points = np.tile(theta, (len(FAR_OUT), 1))
            points[:, coordinate] += sign * np.array(FAR_OUT)
            with np.errstate(all="ignore"):
                growth = log_curvature(points[1]) - log_curvature(points[0])
                log_prior = likelihood.pointwise(points, arguments)[0]  # The first result is the prior's.
                prior_fall = log_prior[0] - log_prior[1]
            # On the log scale, the square of the curvature grows by twice `growth`.
            if growth > LEAST_GROWTH and prior_fall <= 2 * growth + RATE_TOLERANCE:
                return [
                    f"'{names[coordinate]}' lets the noise of '{outcome.observed.name}' vanish, since there is a "
                    "latent for each observation and its prior allows it. The score may then be far off, whatever "
                    "its mcse. Marginalise the latents, or give it a prior that avoids zero noise, such as a LogNormal."
                ]
    return []
