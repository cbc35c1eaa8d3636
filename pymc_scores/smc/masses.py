"""The mass of each of a few posteriors in turn, by one importance sample for each.

Where a Student t fits them all, this takes a tenth of the evaluations of the particle sampler, and no gradient.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from pymc_scores.smc.location_scale import LocationScale, student_draws
from pymc_scores.smc.particles import Position, Target, efficiency, log_total, normalised, tempering_step

TAILS = 6.0  # degrees of freedom: heavier than the exponential tails of a straightened funnel
# One draw in this many comes from a Cauchy of twice the width. That bounds the weights where the posterior has the
# tails of a Cauchy itself, as it has near separation. Unbounded weights would make a sample understate its own error.
DEFENSIVE_EVERY = 8
DEFENSIVE_WIDTH = 2.0
REPLICATES = 16
PRECISE_ERROR, ROUGH_ERROR = 0.015, 0.04  # of a log mass
MAX_DRAWS = 16384
GOOD, USABLE = 0.35, 0.1  # efficiencies: at the first the proposal is left alone, and under the second it has failed
MAX_REFITS = 4
MAX_DIMENSIONS = 24  # beyond that, the draws for one posterior say too little about the next

type Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of points and their weights


@dataclass(frozen=True)
class Masses:
    logs: np.ndarray  # (replicates, steps)
    statistics: np.ndarray  # (steps, …)


def log_masses(
    target: Target,
    shape: LocationScale,
    steps: int,
    precise: Collection[int],
    effort: float,
    statistic: Statistic,
    rng: np.random.Generator,
) -> Masses | None:
    """From a guess at the first posterior. None unless every sample can be trusted.

    The steps that must be `precise` get `effort` times the usual number of draws.
    """
    dimension = len(shape.centre)
    if not 0 < dimension <= MAX_DIMENSIONS:
        return None

    def drawn(count: int) -> tuple[np.ndarray, np.ndarray]:
        theta, log_proposal = _defensive_sample(shape, count, rng)
        return theta, target.log_density(theta, Position(step + 1)) - log_proposal

    def refitted(theta: np.ndarray, log_weights: np.ndarray) -> LocationScale:
        """The wide draws would decide a covariance, so they are left out. Weights that a few dominate are flattened."""
        is_usual = np.arange(len(theta)) % DEFENSIVE_EVERY > 0
        power = tempering_step(np.zeros(is_usual.sum()), log_weights[is_usual], 1.0, 0.1)
        return shape.matching_moments(theta[is_usual], normalised(power * log_weights[is_usual]))

    count = REPLICATES * max(16, 4 * dimension)
    found, statistics, expected = [], [], None
    for step in range(steps):
        for attempt in range(MAX_REFITS + 1):
            theta, log_weights = drawn(count)
            if np.isfinite(log_weights).sum() <= count // DEFENSIVE_EVERY:
                return None
            # The guess knows nothing of the tails, so the first sample only serves to improve it.
            if (step or attempt) and efficiency(normalised(log_weights)) > GOOD / 1.3**attempt:
                break
            shape = refitted(theta, log_weights) if attempt < MAX_REFITS else shape
        variance = 1 / efficiency(normalised(log_weights)) - 1
        if step in precise or variance / count > ROUGH_ERROR**2:
            # These are fresh draws, since the others were kept for looking good.
            needed = variance / (PRECISE_ERROR if step in precise else ROUGH_ERROR) ** 2
            needed = np.clip(needed, count, MAX_DRAWS) * (effort if step in precise else 1)
            theta, log_weights = drawn(REPLICATES * DEFENSIVE_EVERY * int(needed // (REPLICATES * DEFENSIVE_EVERY)))
        mass, error = _mean(log_weights)
        # The last sample foresaw this mass. One that falls short of that has lost a mode or a tail.
        is_short = expected is not None and expected[0] - mass > 0.1 + 3 * np.hypot(error, expected[1])
        if not efficiency(normalised(log_weights)) > USABLE or is_short:
            return None
        shares = normalised(log_weights).reshape(REPLICATES, -1).sum(axis=1)
        found.append(mass + REPLICATES * shares - 1)  # to first order, so that their mean is the whole sample's
        statistics.append(statistic(theta, normalised(log_weights)))
        if step + 1 < steps:
            log_weights = log_weights + target.increments(theta, step + 1, step + 2)[:, 0]
            shape, expected = refitted(theta, log_weights), _mean(log_weights)
    return Masses(np.transpose(found), np.array(statistics))


def _defensive_sample(shape: LocationScale, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draws from the mixture of Hesterberg (1995), Technometrics 37, 185–194, and its log density at each."""
    dimension = len(shape.centre)
    wide = shape.reshaped(np.zeros(dimension), DEFENSIVE_WIDTH**2 * np.eye(dimension))
    z = student_draws(rng, count, dimension, TAILS)
    z[::DEFENSIVE_EVERY] = DEFENSIVE_WIDTH * student_draws(rng, len(z[::DEFENSIVE_EVERY]), dimension, 1.0)
    theta = shape.centre + z @ shape.root
    share = 1 / DEFENSIVE_EVERY
    usual = np.log(1 - share) + shape.log_density(theta, TAILS)
    return theta, np.logaddexp(usual, np.log(share) + wide.log_density(theta, 1.0))


def _mean(log_weights: np.ndarray) -> tuple[float, float]:
    """The log of the mean weight, and its standard error."""
    count = len(log_weights)
    return float(log_total(log_weights) - np.log(count)), np.sqrt((1 / efficiency(normalised(log_weights)) - 1) / count)
