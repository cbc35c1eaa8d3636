"""Weighted particles, and the sequence of posteriors that they follow."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

MOST_HALVINGS = 256  # of a power
PRECISION = 0.1  # in halvings


def log_total(log_weights: np.ndarray) -> np.ndarray:
    """logsumexp along the last axis. SciPy's spends ten times as long on checks as on an array this small."""
    largest = log_weights.max(axis=-1, keepdims=True)
    return largest[..., 0] + np.log(np.exp(log_weights - largest).sum(axis=-1))


def normalised(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


class Position(NamedTuple):
    """How much of the data a posterior has seen: whole steps, and a power of the next one's likelihood."""

    steps: int
    fraction: float = 0.0


class Target(Protocol):
    """The posterior at each position."""

    def log_density(self, theta: np.ndarray, position: Position) -> np.ndarray: ...

    def gradient(self, theta: np.ndarray, position: Position) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient."""

    def increments(self, theta: np.ndarray, start: int, stop: int) -> np.ndarray:
        """The log likelihood of each step given those before, with shape (particles, steps)."""

    def reparametrised(self, theta: np.ndarray, gradient: np.ndarray) -> Self:
        """The target in coordinates that suit these draws better, or itself."""

    def converted(self, theta: np.ndarray, source: Self) -> np.ndarray:
        """Points of `source` in the coordinates of this target."""


@dataclass(frozen=True)
class Particles:
    """One row of `theta` for each particle, with the target's unnormalised log density there."""

    theta: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray

    @cached_property
    def weights(self) -> np.ndarray:
        return normalised(self.log_weights)

    @cached_property
    def efficiency(self) -> float:
        return float(efficiency(self.weights))

    def resampled(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A systematic resample of `theta`."""
        cumulative = np.cumsum(self.weights)
        return self.theta[np.searchsorted(cumulative, (np.arange(count) + rng.uniform()) / count * cumulative[-1])]

    def reweighted(self, increment: np.ndarray) -> "Particles":
        return Particles(self.theta, self.log_density + increment, self.log_weights + increment)


def efficiency(weights: np.ndarray) -> np.ndarray:
    """The effective sample size of normalised weights, as a share of the particles on the first axis."""
    return 1 / (len(weights) * np.einsum("i...,i...->...", weights, weights))


def tempering_step(log_weights: np.ndarray, increment: np.ndarray, most: float, share: float) -> float:
    """The largest power of `increment`, up to `most`, that keeps `share` of the effective sample size."""
    alive = np.isfinite(increment + log_weights)  # no power, however small, saves the others
    log_weights = log_weights[alive]
    increment = increment[alive]
    floor = share * efficiency(normalised(log_weights))

    def bearable(power: float) -> bool:
        return bool(efficiency(normalised(log_weights + power * increment)) >= floor)

    if bearable(most):
        return most
    low, high = -1.0, 0.0  # in halvings of `most`
    while low > -MOST_HALVINGS and not bearable(most * 2**low):
        low, high = 2 * low, low
    while high - low > PRECISION:
        middle = (low + high) / 2
        low, high = (middle, high) if bearable(most * 2**middle) else (low, middle)
    return most * 2**low
