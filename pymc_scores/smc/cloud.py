"""Weighted particles, and the sequence of posteriors that they follow."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy.special import softmax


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
class Cloud:
    theta: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return softmax(self.log_weights)

    @property
    def efficiency(self) -> float:
        return float(efficiency(self.weights))

    def reweighted(self, increment: np.ndarray) -> "Cloud":
        return Cloud(self.theta, self.log_density + increment, self.log_weights + increment)

    def resample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The indices of a systematic resample."""
        cumulative = np.cumsum(self.weights)
        return np.searchsorted(cumulative, (np.arange(count) + rng.uniform()) / count * cumulative[-1])


def efficiency(weights: np.ndarray) -> np.ndarray:
    """The effective sample size of normalised weights, as a share of the particles on the first axis."""
    return 1 / (len(weights) * np.einsum("i...,i...->...", weights, weights))


def tempering_step(log_weights: np.ndarray, increment: np.ndarray, most: float, share: float) -> float:
    """The largest power of `increment`, up to `most`, that keeps `share` of the effective sample size."""
    alive = np.isfinite(increment + log_weights)  # no power, however small, saves the others
    log_weights, increment = log_weights[alive], increment[alive]
    floor = share * efficiency(softmax(log_weights))
    powers = most * np.exp2(-8.0 * np.arange(32))
    for refinement in (np.exp2(np.linspace(8, 0, 17)), np.exp2(np.linspace(0.5, 0, 9)), None):
        enough = efficiency(softmax(log_weights[:, None] + increment[:, None] * powers, axis=0)) >= floor
        power = powers[np.argmax(enough)] if enough.any() else powers[-1]
        if power >= most or refinement is None:
            break
        powers = np.minimum(power * refinement, most)
    return float(power)
