"""Hamiltonian Monte Carlo, batched over particles."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_scores.smc.location_scale import LocationScale

type Gradient = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

TRAVEL_TIME = 1.7  # a little over the quarter period that makes a standard Normal draw independent
MAX_LEAPFROGS = 24
TARGET_ACCEPTANCE = 0.75
SHORT_SHARE = 0.1  # of the trajectories take much smaller steps
STUCK = 0.1  # the acceptance rate below which the step size is cut sharply


class Walkers(NamedTuple):
    """The present states of parallel Markov chains."""

    theta: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray

    def take(self, index: np.ndarray) -> "Walkers":
        return Walkers(*(part[index] for part in self))


def transition(
    state: Walkers, gradient: Gradient, metric: LocationScale, step_size: float, rng: np.random.Generator
) -> tuple[Walkers, np.ndarray]:
    """Move each particle once. Also returns which of them moved."""
    count = len(state.theta)
    # The occasional much smaller step lets a particle into and out of a narrow region.
    steps = (
        step_size * rng.uniform(0.7, 1.3, (count, 1)) * np.where(rng.uniform(size=(count, 1)) < SHORT_SHARE, 0.25, 1)
    )
    momentum = rng.standard_normal(state.theta.shape)
    energy = 0.5 * (momentum**2).sum(axis=1) - state.log_density
    theta, log_density, slope = state
    with np.errstate(all="ignore"):
        # This is the leapfrog integrator, with the momentum held as `stride`, its product with the step size.
        stride, kick = steps * momentum, steps**2 * np.ones(theta.shape)  # a full array multiplies faster
        for i in range(min(max(round(TRAVEL_TIME / step_size), 2), MAX_LEAPFROGS)):
            stride += (kick if i else kick / 2) * (slope @ metric.root.T)
            theta = theta + stride @ metric.root
            log_density, slope = gradient(theta)
        momentum = stride / steps + steps / 2 * (slope @ metric.root.T)
        gain = energy - (0.5 * (momentum**2).sum(axis=1) - log_density)
    moved = np.log(rng.uniform(size=count)) < gain  # never true of NaN
    proposal = (theta, log_density, slope)
    return Walkers(*(np.where(moved, new.T, old.T).T for new, old in zip(proposal, state))), moved


def tuned(step_size: float, acceptance: float) -> float:
    """The step size for the next move."""
    factor = 0.3 if acceptance < STUCK else np.exp(1.2 * (acceptance - TARGET_ACCEPTANCE))
    return float(np.clip(step_size * factor, 1e-8, 1.0))


def persistence(before: Walkers, after: Walkers) -> np.ndarray:
    """The rank correlation before and after, less its noise, for each coordinate and then the log density."""
    first, second = (
        np.column_stack([state.theta, state.log_density]).argsort(axis=0).argsort(axis=0) for state in (before, after)
    )
    count = len(first)
    correlation = 1 - 6 * ((first - second) ** 2.0).sum(axis=0) / (count * (count**2 - 1.0))
    noise = np.sqrt(2 * np.log(first.shape[1]) / count)
    return (correlation - noise) / (1 - min(noise, 0.5))
