"""Whether the integrands have a posterior mean that draws can find."""

import numpy as np
from arviz_stats.base import array_stats

from pymc_scores.graph.factors import Parameter
from pymc_scores.graph.likelihood import Likelihood
from pymc_scores.predictive.read.outcomes import Outcome

HEAVY = 0.7
FEWEST_DRAWS = 100  # from which a tail can be judged
ROUNDING = 1e-9  # a tail that rises by a smaller share of the largest value is level


def tail_shape(statistic: np.ndarray, weights: np.ndarray) -> float:
    """The Pareto k of the draws' contributions to the weighted mean of a positive statistic."""
    contributions = np.where(weights > 0, weights * statistic, 0)
    ranked = np.sort(contributions)
    largest = ranked[-int(3 * np.sqrt(len(ranked))) :] - ranked[len(ranked) // 2]
    if len(ranked) < FEWEST_DRAWS or not largest[0] > ROUNDING * ranked[-1]:
        return np.nan
    # ArviZ's fit mistakes a pile-up of bounded values for a heavy tail, and Hill's estimate a short sample.
    hill = float(np.log(largest[1:] / largest[0]).mean())
    if hill <= HEAVY or largest[0] == largest[-1]:
        return hill
    return float(np.fmin(hill, array_stats.pareto_khat(contributions[None], r_eff=1.0, tail="right")))


def vanishing_noise(
    parameters: list[Parameter], outcome: Outcome, likelihood: Likelihood, theta: np.ndarray
) -> list[str]:
    """Warn of a noise scale that the latents can drive to zero faster than its prior holds it back.

    The integrands then grow like 1/σ², and a sampler that avoids the funnel never shows their infinite variance.
    """
    y = outcome.observed.data
    index = outcome.index
    sizes = np.array([p.size for p in parameters], int)
    is_latent = np.repeat(sizes > min(8, y.size // 4), sizes)
    if outcome.observed.marginal or not outcome.rule.differentiates or is_latent.sum() < 0.9 * y.size:
        return []
    every = 1 if likelihood.whole else 1 + len(y) // 16
    arguments = likelihood.arguments(slice(None, None, every))
    some = y[::every]

    def slopes(point: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        changed = [values if i == 2 * index + 1 else a for i, a in enumerate(arguments)]
        return [part[0] for part in likelihood.slopes(index, point[None], changed, np.ones(some.shape))]

    def modes(point: np.ndarray) -> np.ndarray:
        low = np.full(some.shape, y.min())
        high = np.full(some.shape, y.max())
        for _ in range(48):
            rising = slopes(point, middle := (low + high) / 2)[0] > 0
            low = np.where(rising, middle, low)
            high = np.where(rising, high, middle)
        return low

    def sharpness(point: np.ndarray) -> float:
        return np.log(np.max([np.abs(slopes(point, values)[1]).max() for values in (some, modes(point))]))

    nudge = is_latent * np.random.default_rng(0).normal(0, 0.1, len(theta))
    if np.allclose(modes(theta), modes(theta + nudge), rtol=0, atol=1e-9 * np.ptp(y)):
        return []  # the latents do not move the mean, so the data keep the noise away from zero
    names = np.repeat([p.name for p in parameters], sizes)
    for coordinate in np.flatnonzero(~is_latent):
        for sign in (-1, 1):
            points = theta + sign * np.outer([10, 12], np.arange(len(theta)) == coordinate)
            with np.errstate(all="ignore"):
                growth = sharpness(points[1]) - sharpness(points[0])
                decay = -np.diff(likelihood.pointwise(points, arguments)[0])[0]
            if growth > 1 and decay <= 2 * growth + 0.1:
                return [
                    f"'{names[coordinate]}' lets the noise of '{outcome.observed.name}' vanish, since there is a "
                    "latent for each observation and its prior allows it. The score may then be far off, whatever "
                    "its mcse. Marginalise the latents, or give it a prior that avoids zero noise, such as a LogNormal."
                ]
    return []
