"""An importance proposal that learns from its own weighted draws: a mixture of Student t densities.

The caller draws from the proposal, weights the draws by the ratio of the posterior to it, and passes them to `refitted`
for a better one. If the weights stay uneven, `doubled` adds components. The fit is by the EM algorithm, as in Cappé,
Douc, Guillin, Marin and Robert (2008), Adaptive importance sampling in general mixture classes, Statistics and
Computing 18, 447–459. A *shape* is the location and scale matrix of a component. Points are the rows of `theta`.

A shape standardises a point to z, in which it has the location 0 and the scale matrix I. Its method `reshaped` gives a
new shape from a location and a scale matrix that are expressed in those standardised coordinates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import softmax

from pymc_scores.smc.location_scale import LocationScale, StudentMixture
from pymc_scores.smc.particles import efficiency, normalised, tempering_step

TAILS = 6.0  # These degrees of freedom give heavier tails than the exponential ones that the log of a scale often has.
# This share of the draws comes from a wider Cauchy. That bounds the weights where the posterior has the tails of a
# Cauchy itself, as it has when a logistic regression is nearly separated. Unbounded weights would make a sample
# understate its own error.
DEFENSIVE_SHARE = 0.1
DEFENSIVE_WIDTH = 2.0  # The Cauchy is this many times as wide as the main component.
EM_STEPS = 3  # Each refit takes this many steps.
LEAST_EFFICIENCY = 0.1  # Before a fit, weights are flattened until their effective sample size is this share of them.
EVEN_SHARE = 0.1  # This share of the draws is spread evenly over the components, so that each gets some to learn from.
FEWEST_DRAWS = 1.0  # A component with fewer effective draws than this is dropped, unless it is the largest.


@dataclass(frozen=True)
class Proposal:
    """The Student t components of a proposal, and their shares, which add up to 1."""

    shapes: Sequence[LocationScale]
    shares: np.ndarray

    @classmethod
    def around(cls, shapes: Sequence[LocationScale]) -> Self:
        """The proposal that gives these components equal shares."""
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
        degrees_of_freedom = [TAILS] * len(self.shapes) + [1.0]
        return StudentMixture([*self.shapes, wide], shares, degrees_of_freedom)

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Independent draws, and the proposal's log density at each."""
        counts = rng.multinomial(count, self.mixture.weights)
        theta = rng.permutation(self.mixture.draws(counts, rng))
        return theta, self.mixture.log_density(theta)

    def doubled(self, theta: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator) -> Self:
        """The proposal with twice as many components, all of equal share.

        The new ones are centred at draws that are picked in proportion to their squared weights, since that is where
        the proposal is too thin. Each copies the scale of the old component that adds most to the density there.
        """
        chances = normalised(2 * _flattened(log_weights))
        centres = theta[rng.choice(len(theta), len(self.shapes), p=chances)]
        nearest = self._log_parts(centres).argmax(axis=0)
        added = [replace(self.shapes[k], centre=centre) for k, centre in zip(nearest, centres)]
        return self.around([*self.shapes, *added])

    def without_smallest(self) -> Self:
        """The proposal without the component of the smallest share, unless that is the only one."""
        kept = np.argsort(-self.shares)[: max(len(self.shapes) - 1, 1)].tolist()
        return type(self)([self.shapes[k] for k in kept], self.shares[kept] / self.shares[kept].sum())

    def refitted(self, theta: np.ndarray, log_weights: np.ndarray) -> Self:
        """The proposal after a few EM steps towards these weighted draws."""
        is_possible = np.isfinite(log_weights)
        theta = theta[is_possible]
        weights = normalised(_flattened(log_weights[is_possible]))
        counts = weights * len(weights) * efficiency(weights)  # These add up to the effective sample size.
        fitted = self
        for _ in range(EM_STEPS):
            memberships = softmax(fitted._log_parts(theta), axis=0) * counts  # (components, draws)
            sizes = memberships.sum(axis=1)
            kept = np.flatnonzero(sizes >= min(FEWEST_DRAWS, sizes.max())).tolist()
            shapes = [_em_step(fitted.shapes[k], theta, memberships[k]) for k in kept]
            shares = (1 - EVEN_SHARE) * sizes[kept] / sizes[kept].sum() + EVEN_SHARE / len(kept)
            fitted = type(self)(shapes, shares)
        return fitted

    def _log_parts(self, theta: np.ndarray) -> np.ndarray:
        """The log of each component's share times its density, with the shape (components, points)."""
        return np.log(self.shares)[:, None] + [shape.log_density(theta, TAILS) for shape in self.shapes]


def _flattened(log_weights: np.ndarray) -> np.ndarray:
    """The log weights, scaled down if need be so that a few draws cannot dominate a fit."""
    # This is about the largest power, up to 1, at which the weights keep that share as their effective sample size.
    power = tempering_step(np.zeros(len(log_weights)), log_weights, most=1.0, share=LEAST_EFFICIENCY)
    return power * log_weights


def _em_step(shape: LocationScale, theta: np.ndarray, counts: np.ndarray) -> LocationScale:
    """One component's next location and scale, where `counts` says how much of each draw belongs to it.

    Its present scale counts as one further draw for each parameter, which keeps the new one of full rank.
    """
    z = shape.standardise(theta)
    dimension = z.shape[1]
    # The EM step for a Student t gives less weight to the draws in its tails.
    weights = counts * (TAILS + dimension) / (TAILS + np.vecdot(z, z))
    mean = weights @ z / weights.sum()
    scatter = ((z - mean).T * weights) @ (z - mean)
    return shape.reshaped(mean, (scatter + dimension * np.eye(dimension)) / (weights.sum() + dimension))
