"""Weighted particles, and the sequence of posteriors that they follow.

The data arrive in *steps*, each of one row or one group of rows, and there is a posterior after each step. A *particle*
is a vector of unconstrained parameters with an importance weight. Multiplying the weights by the likelihood of the next
step turns a sample from one posterior into a sample from the next. The weights then grow uneven, which is measured by
their *efficiency*: the effective sample size, as a share of the number of particles.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

LOWEST_EXPONENT = -256  # The search for a tempering power ends at 2 to this power, times the largest power allowed.
EXPONENT_PRECISION = 0.1  # It finds the base-2 logarithm of the power to within this.


def log_total(log_weights: np.ndarray) -> np.ndarray:
    """The log of the sum of the weights along the last axis.

    SciPy's `logsumexp` does the same, but on arrays this small it spends ten times as long on its checks.
    """
    largest = log_weights.max(axis=-1, keepdims=True)
    return largest[..., 0] + np.log(np.exp(log_weights - largest).sum(axis=-1))


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """The weights that have these logs, scaled to add up to 1 along the last axis."""
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


class Position(NamedTuple):
    """How much of the data a posterior has seen: some whole steps, and a power of the next one's likelihood.

    ``Position(0)`` is the prior. ``Position(2, 0.5)`` is the prior times the likelihood of steps 0 and 1, times the
    square root of the likelihood of step 2.
    """

    steps: int
    fraction: float = 0.0


class Target(Protocol):
    """What the sampler needs of a model: its posterior at every position. `theta` is (particles, parameters)."""

    def log_density(self, theta: np.ndarray, position: Position) -> np.ndarray:
        """The unnormalised log posterior of each particle."""

    def gradient(self, theta: np.ndarray, position: Position) -> tuple[np.ndarray, np.ndarray]:
        """The log density, and its gradient with the shape of `theta`."""

    def gradient_alone(self, theta: np.ndarray, position: Position) -> np.ndarray:
        """The same gradient, without the work for the log density."""

    def increments(self, theta: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The log likelihood of each step in ``range(start, stop)`` given those before it, as (particles, steps)."""

    def reparametrised(self, theta: np.ndarray, gradient: np.ndarray) -> Self:
        """The same model in coordinates that suit these posterior draws better, or this very object if none do."""

    def converted(self, theta: np.ndarray, source: Self) -> np.ndarray:
        """Points that are given in the coordinates of `source`, in the coordinates of this target."""


@dataclass(frozen=True)
class Particles:
    """A weighted sample from one posterior."""

    theta: np.ndarray  # (particles, parameters)
    log_density: np.ndarray  # the unnormalised log posterior of each particle
    log_weights: np.ndarray  # not normalised

    @cached_property
    def weights(self) -> np.ndarray:
        """The weights, which add up to 1."""
        return normalised(self.log_weights)

    @cached_property
    def efficiency(self) -> float:
        """The effective sample size, as a share of the number of particles."""
        return float(efficiency(self.weights))

    def resampled(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`count` rows of `theta`, drawn in proportion to their weights by systematic resampling."""
        cumulative = np.cumsum(self.weights)
        evenly_spaced = (np.arange(count) + rng.uniform()) / count * cumulative[-1]
        return self.theta[np.searchsorted(cumulative, evenly_spaced)]

    def reweighted(self, increment: np.ndarray) -> "Particles":
        """The same points as a sample from the posterior that has seen the further log likelihood `increment`."""
        return Particles(self.theta, self.log_density + increment, self.log_weights + increment)


def efficiency(weights: np.ndarray) -> np.ndarray:
    """The effective sample size 1 / Σw², as a share of the particles. The weights add up to 1 along the first axis."""
    return 1 / (len(weights) * np.einsum("i...,i...->...", weights, weights))


def tempering_step(log_weights: np.ndarray, increment: np.ndarray, most: float, share: float) -> float:
    """The largest power of a likelihood, up to `most`, by which the particles can be reweighted safely.

    `increment` is each particle's log likelihood. A power is safe if it keeps `share` of the effective sample size.
    """
    # A particle with zero likelihood is lost under any power, however small, so it must not limit the power.
    is_alive = np.isfinite(increment + log_weights)
    log_weights = log_weights[is_alive]
    increment = increment[is_alive]
    least_efficiency = share * efficiency(normalised(log_weights))

    def is_safe(power: float) -> bool:
        return bool(efficiency(normalised(log_weights + power * increment)) >= least_efficiency)

    if is_safe(most):
        return most
    # The power may be tiny, so we write it as most × 2^exponent. We bracket the exponent, and then bisect.
    low = -1.0
    high = 0.0
    while low > LOWEST_EXPONENT and not is_safe(most * 2**low):
        high = low
        low = 2 * low
    while high - low > EXPONENT_PRECISION:
        middle = (low + high) / 2
        if is_safe(most * 2**middle):
            low = middle
        else:
            high = middle
    return most * 2**low
