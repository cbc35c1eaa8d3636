"""The interface through which a variable selection fits sub-models, and the averaging of their coefficients.

A term is a set of coefficients that a sub-model may fix at zero. The kept parameters, such as the intercept, are in all
sub-models, and the smallest model has only those. A `Family` stands for all the sub-models of one model, and fits any
batch of them. The batch is given by `masks`, a boolean matrix with shape (sub-models, terms).

The terms' coefficients have the prior of Zellner and Siow: a Normal around zero whose covariance is g times that of
their estimate, with g ~ InverseGamma(½, n/2). Given g, the posterior shrinks their estimate by g/(1 + g). See Liang,
Paulo, Molina, Clyde and Berger (2008).

The family's `design` counts the coordinates: `n_kept` for the kept parameters, and `sizes` for each sub-model's terms.
Its matrix `to_elements` maps the parameter vector to the coefficients that are reported. Those are usually the
parameters themselves, but a variable that sums to zero has more elements than parameters.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from math import ceil
from typing import ClassVar

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.subsets.design import SearchDesign

# These bound the memory of one batch: by its number of sub-models, and by the entries in its array of axes.
LARGEST_BATCH = 4096
LARGEST_ARRAY = 2**22


class Ending(IntEnum):
    """How the fit of a sub-model ended."""

    MAXIMUM = 0
    NO_MAXIMUM = 1  # The likelihood has no upper bound, or its maximum could not be found.
    SEPARATED = 2  # The likelihood only approaches its bound, as some coefficients go to infinity.


@dataclass(frozen=True)
class Fits:
    """The results of fitting a batch of sub-models, with one entry for each."""

    log_bf: np.ndarray  # The log Bayes factor against the smallest model.
    outcomes: np.ndarray  # The `Ending` of the fit.
    heights: np.ndarray  # The greatest log likelihood, up to a constant that is common to all.


@dataclass(frozen=True)
class Estimates:
    """The estimates of a batch of sub-models, before shrinkage. The leading axis of each array runs over the batch.

    Each sub-model has coordinates z of its own, with the kept ones first. Its parameters are origin + z @ axes.
    """

    axes: np.ndarray  # (sub-models, coordinates, parameters)
    mean: np.ndarray  # The estimate of z.
    covariance: np.ndarray  # The covariance of that estimate.
    shrinkage: np.ndarray  # The posterior mean of g/(1 + g).
    shrinkage_variance: np.ndarray  # Its posterior variance.


@dataclass(frozen=True, eq=False)
class Family(ABC):
    """All the sub-models of one model. A subclass says how they are fitted."""

    design: SearchDesign  # It gives each sub-model its coordinates.
    origin: np.ndarray  # The parameter vector at which all the coordinates of a sub-model are zero.
    n: int  # The number of observations, in the prior of g.
    method: str  # A clause that tells the user how the Bayes factors were found.
    most_listed: ClassVar[int]  # With more sub-models than this, sampling them is quicker than fitting them all.
    averaged: ClassVar[int]  # The number of draws of a sub-model over which the coefficients are averaged.

    @abstractmethod
    def fit(self, masks: np.ndarray) -> Fits:
        """The Bayes factor of each sub-model, and how its fit ended."""

    @abstractmethod
    def estimates(self, masks: np.ndarray) -> Estimates:
        """The estimate of each sub-model's parameters, with its covariance and its shrinkage."""

    @property
    def has_no_estimate(self) -> np.ndarray:
        """For each parameter, whether it lacks a finite and unique estimate, whichever terms are included."""
        return self.design.is_unidentified

    def batches(self, masks: np.ndarray) -> list[np.ndarray]:
        """The masks, split into batches that are small enough to be fitted at once."""
        # This is one more than the coordinates of the largest sub-model, so it is never zero.
        n_axes = self.design.n_kept + self.design.sizes(masks).max() + 1
        batch_size = np.clip(LARGEST_ARRAY // (n_axes * len(self.origin)), 1, LARGEST_BATCH)
        return np.array_split(masks, ceil(len(masks) / batch_size))

    def coefficients(self, masks: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and standard deviation of each reported coefficient, averaged over the sub-models.

        To save fits, we average over a systematic sample: the sub-models at evenly spaced quantiles of `probability`.
        A coefficient that has no estimate gets NaN.
        """
        quantiles = (np.arange(self.averaged) + 0.5) / self.averaged
        picks = np.searchsorted(probability.cumsum(), quantiles * probability.sum())
        chosen, counts = np.unique(picks, return_counts=True)
        moments = [self._moments(batch) for batch in self.batches(masks[chosen])]
        means = np.concatenate([of_batch for of_batch, _ in moments])
        variances = np.concatenate([of_batch for _, of_batch in moments])
        weights = counts / counts.sum()
        mean = weights @ means
        sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
        is_missing = self.design.coordinates.to_elements[self.has_no_estimate].any(axis=0)
        return np.where(is_missing, np.nan, mean), np.where(is_missing, np.nan, sd)

    def _moments(self, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and variance of the reported coefficients, each with shape (sub-models, coefficients).

        Given g, the terms' estimate and its variance both shrink by g/(1 + g), and those of the kept parameters do not.
        The uncertainty about g then adds to the variance.
        """
        estimates = self.estimates(masks)
        to_elements = self.design.coordinates.to_elements
        axes = estimates.axes @ to_elements  # The shape is (sub-models, coordinates, coefficients).
        is_term = np.arange(axes.shape[1]) >= self.design.n_kept
        shrinkage = np.where(is_term, estimates.shrinkage[:, None], 1)
        means = self.origin @ to_elements + ((shrinkage * estimates.mean)[:, None] @ axes)[:, 0]
        shrunk_axes = np.sqrt(shrinkage)[:, :, None] * axes
        # For each sub-model this is the diagonal of AᵀCA, with A the shrunk axes and C the covariance.
        variance_given_g = (estimates.covariance @ shrunk_axes * shrunk_axes).sum(axis=1)
        effect_of_terms = (np.where(is_term, estimates.mean, 0)[:, None] @ axes)[:, 0]
        return means, variance_given_g + estimates.shrinkage_variance[:, None] * effect_of_terms**2


def not_a_term(name: str) -> ScoreError:
    """The error for a variable that was named as a term, but that cannot be fixed at zero."""
    return ScoreError(
        f"'{name}' cannot be dropped by fixing it at zero, which must lie inside its support. For a coefficient, "
        "give it an unbounded prior. For a variance, write the model with and without it, and use pms.select."
    )
