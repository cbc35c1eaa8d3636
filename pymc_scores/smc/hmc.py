"""Hamiltonian Monte Carlo (HMC) for many Markov chains at once.

A *walker* is the present state of one chain. All the walkers take the same number of leapfrog steps, so that each step
is one call of the gradient on an array. The *metric* is an estimate of the posterior's covariance, rootᵀ·root, which
serves as the inverse mass matrix. If it is right, a Normal posterior looks standard Normal to the walkers, and one
length of trajectory suits every model. Step sizes and times are in those standard units.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_scores.smc.location_scale import LocationScale

# From points with the shape (points, parameters) to their log densities, and the gradients of those.
type Gradient = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

TRAVEL_TIME = 1.7  # This is a little over π/2, the time after which a standard Normal draw is independent of its past.
MIN_LEAPFROGS = 2
MAX_LEAPFROGS = 24  # This bounds the cost of a move when the step size is small.
STEP_JITTER = (0.7, 1.3)  # Each walker multiplies the step size by a uniform draw from this range.
# This share of the walkers shrink their steps by this factor too, which lets them into and out of a narrow region.
SHORT_SHARE = 0.1
SHORT_FACTOR = 0.25

TARGET_ACCEPTANCE = 0.75
TUNING_GAIN = 1.2  # The log step size changes by this multiple of the acceptance rate's excess over its target.
STUCK = 0.1  # Below this acceptance rate, the step size is instead multiplied by `STUCK_FACTOR`.
STUCK_FACTOR = 0.3
MIN_STEP_SIZE = 1e-8
MAX_STEP_SIZE = 1.0

MAX_RESCALED_NOISE = 0.5  # This keeps `persistence` from dividing by nearly zero when the walkers are few.


class Walkers(NamedTuple):
    """The present states of parallel Markov chains."""

    theta: np.ndarray  # (walkers, parameters)
    log_density: np.ndarray  # (walkers,)
    gradient: np.ndarray  # (walkers, parameters)

    def take(self, index: np.ndarray) -> "Walkers":
        """The walkers that an array of indices, or a mask, picks out."""
        return Walkers(*(part[index] for part in self))


def transition(
    state: Walkers,
    gradient: Gradient,
    metric: LocationScale,
    step_size: float,
    rng: np.random.Generator,
    gradient_alone: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[Walkers, np.ndarray]:
    """The walkers after one HMC move each, and a mask of those whose move was accepted.

    The log density is needed only at the end of a trajectory. If `gradient_alone` is given, it serves until then.
    """
    count = len(state.theta)
    jitter = rng.uniform(*STEP_JITTER, size=(count, 1))
    is_short = rng.uniform(size=(count, 1)) < SHORT_SHARE
    steps = step_size * jitter * np.where(is_short, SHORT_FACTOR, 1)
    n_leapfrogs = min(max(round(TRAVEL_TIME / step_size), MIN_LEAPFROGS), MAX_LEAPFROGS)

    momentum = rng.standard_normal(state.theta.shape)
    first_energy = 0.5 * (momentum**2).sum(axis=1) - state.log_density
    theta, log_density, slope = state
    with np.errstate(all="ignore"):
        # This is the leapfrog integrator, with the momentum held as `stride`, its product with the step size.
        stride = steps * momentum
        squared_steps = steps**2 * np.ones(theta.shape)  # A full array multiplies faster than a column does.
        for i in range(n_leapfrogs):
            kick = squared_steps / 2 if i == 0 else squared_steps
            stride += kick * (slope @ metric.root.T)
            theta = theta + stride @ metric.root
            if gradient_alone is not None and i < n_leapfrogs - 1:
                slope = gradient_alone(theta)
            else:
                log_density, slope = gradient(theta)
        momentum = stride / steps + steps / 2 * (slope @ metric.root.T)
        last_energy = 0.5 * (momentum**2).sum(axis=1) - log_density
        log_acceptance = first_energy - last_energy

    # A trajectory that ends in NaN is rejected, because any comparison with NaN is false.
    moved = np.log(rng.uniform(size=count)) < log_acceptance
    walkers = Walkers(
        theta=np.where(moved, theta.T, state.theta.T).T,
        log_density=np.where(moved, log_density, state.log_density),
        gradient=np.where(moved, slope.T, state.gradient.T).T,
    )
    return walkers, moved


def tuned(step_size: float, acceptance: float) -> float:
    """The step size for the next move, given the share of the walkers that accepted the last one."""
    factor = STUCK_FACTOR if acceptance < STUCK else np.exp(TUNING_GAIN * (acceptance - TARGET_ACCEPTANCE))
    return float(np.clip(step_size * factor, MIN_STEP_SIZE, MAX_STEP_SIZE))


def persistence(before: Walkers, after: Walkers) -> np.ndarray:
    """How much the walkers remember of where they were, for each parameter and, last, for the log density.

    It is Spearman's rank correlation between the two states, less what chance alone would give. So it is about 1 if
    nothing has moved, and 0 or less if the walkers have mixed.
    """
    old_ranks = _ranks(before)
    new_ranks = _ranks(after)
    count, n_columns = old_ranks.shape
    correlation = 1 - 6 * ((old_ranks - new_ranks) ** 2.0).sum(axis=0) / (count * (count**2 - 1.0))
    # The largest of this many correlations between independent samples is about this large.
    noise = np.sqrt(2 * np.log(n_columns) / count)
    return (correlation - noise) / (1 - min(noise, MAX_RESCALED_NOISE))


def _ranks(walkers: Walkers) -> np.ndarray:
    """Each walker's rank in each parameter and in the log density, with the shape (walkers, parameters + 1)."""
    return np.column_stack([walkers.theta, walkers.log_density]).argsort(axis=0).argsort(axis=0)
