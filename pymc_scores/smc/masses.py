"""The mass of each of a few posteriors in turn, by one importance sample for each.

Where a Student t fits them all, this takes a tenth of the evaluations of the particle sampler, and no gradient.
"""

from collections.abc import Collection

import numpy as np

from pymc_scores.smc.location_scale import LocationScale, student_draws
from pymc_scores.smc.particles import Position, Target, efficiency, log_total, normalised, tempering_step

TAILS = 6.0  # degrees of freedom: heavier than the exponential tails of a straightened funnel
REPLICATES = 16
WANTED_ERROR, MAX_DRAWS = 0.015, 16384  # of a log mass that must be precise
GOOD, USABLE = 0.4, 0.12  # efficiencies: at the first the proposal is left alone, and under the second it has failed
MAX_REFITS = 4
MAX_DIMENSIONS = 24  # beyond that, the draws for one posterior say too little about the next


def log_masses(
    target: Target, shape: LocationScale, steps: int, precise: Collection[int], effort: float, rng: np.random.Generator
) -> np.ndarray | None:
    """With shape (replicates, steps), from a guess at the first posterior. None unless every sample can be trusted.

    The steps that must be `precise` get `effort` times the usual number of draws.
    """
    if not 0 < (d := len(shape.centre)) <= MAX_DIMENSIONS:
        return None

    def drawn(count: int) -> tuple[np.ndarray, np.ndarray]:
        theta = shape.centre + student_draws(rng, count, d, TAILS) @ shape.root
        return theta, target.log_density(theta, Position(step + 1)) - shape.log_density(theta, TAILS)

    def refitted(theta: np.ndarray, log_weights: np.ndarray) -> LocationScale:
        """Weights that a few draws dominate are flattened first."""
        power = tempering_step(np.zeros(len(theta)), log_weights, 1.0, 0.1)
        return shape.matching_moments(theta, normalised(power * log_weights))

    count, found, expected = REPLICATES * max(16, 4 * d), [], None
    for step in range(steps):
        for attempt in range(MAX_REFITS + 1):
            theta, log_weights = drawn(count)
            if not np.isfinite(log_weights).any():
                return None
            # The guess knows nothing of the tails, so the first sample only serves to improve it.
            if (step or attempt) and efficiency(normalised(log_weights)) > GOOD / 1.3**attempt:
                break
            shape = refitted(theta, log_weights) if attempt < MAX_REFITS else shape
        if step in precise:  # fresh draws, since those were kept for looking good
            needed = (1 / efficiency(normalised(log_weights)) - 1) / WANTED_ERROR**2
            theta, log_weights = drawn(REPLICATES * int(effort * np.clip(needed, count, MAX_DRAWS) // REPLICATES))
        mass, error = _mean(log_weights)
        # The last sample foresaw this mass. One that falls short of that has lost a mode or a tail.
        is_short = expected is not None and expected[0] - mass > 0.1 + 3 * np.hypot(error, expected[1])
        if not efficiency(normalised(log_weights)) > USABLE or is_short:
            return None
        shares = normalised(log_weights).reshape(REPLICATES, -1).sum(axis=1)
        found.append(mass + REPLICATES * shares - 1)  # to first order, so that their mean is the whole sample's
        if step + 1 < steps:
            log_weights = log_weights + target.increments(theta, step + 1, step + 2)[:, 0]
            shape, expected = refitted(theta, log_weights), _mean(log_weights)
    return np.transpose(found)


def _mean(log_weights: np.ndarray) -> tuple[float, float]:
    """The log of the mean weight, and its standard error."""
    count = len(log_weights)
    return float(log_total(log_weights) - np.log(count)), np.sqrt((1 / efficiency(normalised(log_weights)) - 1) / count)
