"""An importance proposal that learns from its own weighted draws: a mixture of Student t densities.

It is fitted by the EM algorithm, as in Cappé, Douc, Guillin, Marin and Robert (2008), Adaptive importance sampling in
general mixture classes, Statistics and Computing 18, 447–459.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import softmax

from pymc_scores.smc.location_scale import LocationScale, StudentMixture
from pymc_scores.smc.particles import efficiency, normalised, tempering_step

TAILS = 6.0  # degrees of freedom: heavier than the exponential tails of a straightened funnel
# This share of the draws comes from a wider Cauchy. That bounds the weights where the posterior has the tails of a
# Cauchy itself, as it has near separation. Unbounded weights would make a sample understate its own error.
DEFENSIVE_SHARE = 0.1
DEFENSIVE_WIDTH = 2.0
EM_STEPS = 3
LEAST_EFFICIENCY = 0.1  # weights that are more uneven are flattened to this before a fit
EVEN_SHARE = 0.1  # of the draws is spread evenly over the components, so that none starves
FEWEST_DRAWS = 1.0  # effective ones, below which a component is dropped


@dataclass(frozen=True)
class Proposal:
    shapes: Sequence[LocationScale]
    shares: np.ndarray

    @classmethod
    def around(cls, shapes: Sequence[LocationScale]) -> Self:
        return cls(shapes, np.full(len(shapes), 1 / len(shapes)))

    @property
    def main(self) -> LocationScale:
        """The component with the largest share."""
        return self.shapes[int(self.shares.argmax())]

    @cached_property
    def mixture(self) -> StudentMixture:
        """The density that is drawn from: the components, and the defensive Cauchy."""
        dimension = len(self.main.centre)
        wide = self.main.reshaped(np.zeros(dimension), DEFENSIVE_WIDTH**2 * np.eye(dimension))
        shares = np.append((1 - DEFENSIVE_SHARE) * self.shares, DEFENSIVE_SHARE)
        return StudentMixture([*self.shapes, wide], shares, [*[TAILS] * len(self.shapes), 1.0])

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Independent draws, and the proposal's log density at each."""
        theta = rng.permutation(self.mixture.draws(rng.multinomial(count, self.mixture.weights), rng))
        return theta, self.mixture.log_density(theta)

    def doubled(self, theta: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator) -> Self:
        """With twice the components. The new ones lie at draws of large weight, where the proposal is too thin."""
        chances = normalised(2 * _flattened(log_weights))
        centres = theta[rng.choice(len(theta), len(self.shapes), p=chances)]
        nearest = self._log_parts(centres).argmax(axis=0)
        added = [replace(self.shapes[k], centre=centre) for k, centre in zip(nearest, centres)]
        return self.around([*self.shapes, *added])

    def without_smallest(self) -> Self:
        kept = np.argsort(-self.shares)[: max(len(self.shapes) - 1, 1)].tolist()
        return type(self)([self.shapes[k] for k in kept], self.shares[kept] / self.shares[kept].sum())

    def refitted(self, theta: np.ndarray, log_weights: np.ndarray) -> Self:
        is_possible = np.isfinite(log_weights)
        theta = theta[is_possible]
        weights = normalised(_flattened(log_weights[is_possible]))
        counts = weights * len(weights) * efficiency(weights)  # they add up to the effective sample size
        fitted = self
        for _ in range(EM_STEPS):
            memberships = softmax(fitted._log_parts(theta), axis=0) * counts
            sizes = memberships.sum(axis=1)
            kept = np.flatnonzero(sizes >= min(FEWEST_DRAWS, sizes.max())).tolist()
            shapes = [_em_step(fitted.shapes[k], theta, memberships[k]) for k in kept]
            shares = (1 - EVEN_SHARE) * sizes[kept] / sizes[kept].sum() + EVEN_SHARE / len(kept)
            fitted = type(self)(shapes, shares)
        return fitted

    def _log_parts(self, theta: np.ndarray) -> np.ndarray:
        """With shape (components, points)."""
        return np.log(self.shares)[:, None] + [shape.log_density(theta, TAILS) for shape in self.shapes]


def _flattened(log_weights: np.ndarray) -> np.ndarray:
    return tempering_step(np.zeros(len(log_weights)), log_weights, 1.0, LEAST_EFFICIENCY) * log_weights


def _em_step(shape: LocationScale, theta: np.ndarray, counts: np.ndarray) -> LocationScale:
    """One component's next location and scale.

    Its present scale counts as d further draws, which keeps it full rank.
    """
    z = shape.standardise(theta)
    dimension = z.shape[1]
    weights = counts * (TAILS + dimension) / (TAILS + np.vecdot(z, z))
    mean = weights @ z / weights.sum()
    scatter = ((z - mean).T * weights) @ (z - mean)
    return shape.reshaped(mean, (scatter + dimension * np.eye(dimension)) / (weights.sum() + dimension))
