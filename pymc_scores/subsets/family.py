"""What a search needs of a model: the fit of any batch of its sub-models."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.subsets.design import SearchDesign

LARGEST_BATCH = 4096  # sub-models
LARGEST_ARRAY = 2**22  # numbers, in the axes of one batch


class Ending(IntEnum):
    MAXIMUM = 0
    NO_MAXIMUM = 1  # the likelihood has no bound, or its top could not be found
    SEPARATED = 2  # it only approaches its bound, as some coefficients grow


@dataclass(frozen=True)
class Fits:
    """Of a batch of sub-models."""

    log_bf: np.ndarray
    outcomes: np.ndarray
    heights: np.ndarray  # each one's greatest log likelihood, up to a common constant


@dataclass(frozen=True)
class Estimates:
    """Of a batch of sub-models, each in the coordinates of its own `axes`: see `Design.axes`."""

    axes: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    shrinkage: np.ndarray  # the posterior mean of g/(1 + g)
    shrinkage_variance: np.ndarray


@dataclass(frozen=True, eq=False)
class Family(ABC):
    """The sub-models of one model. Each row of a matrix of `masks` says which terms a sub-model has."""

    design: SearchDesign
    origin: np.ndarray  # the parameters where all the coordinates of a sub-model are zero
    n: int  # in the prior of g
    method: str  # a clause for the report
    most_listed: ClassVar[int]  # sub-models, beyond which chains are quicker
    averaged: ClassVar[int]  # draws of sub-models, over which the coefficients are averaged

    @abstractmethod
    def fit(self, masks: np.ndarray) -> Fits: ...

    @abstractmethod
    def estimates(self, masks: np.ndarray) -> Estimates: ...

    @property
    def has_no_estimate(self) -> np.ndarray:
        """For each coordinate, whether it lacks a finite and unique estimate in every sub-model alike."""
        return self.design.is_unidentified

    def batches(self, masks: np.ndarray) -> list[np.ndarray]:
        width = self.design.n_kept + self.design.sizes(masks).max() + 1
        size = np.clip(LARGEST_ARRAY // (width * len(self.origin)), 1, LARGEST_BATCH)
        return np.array_split(masks, -(-len(masks) // size))

    def coefficients(self, masks: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and standard deviation of each element, over an even sample of the sub-models."""
        quantiles = (np.arange(self.averaged) + 0.5) / self.averaged
        picks = np.searchsorted(probability.cumsum(), quantiles * probability.sum())
        chosen, counts = np.unique(picks, return_counts=True)
        means, variances = map(np.concatenate, zip(*map(self._moments, self.batches(masks[chosen]))))
        weights = counts / counts.sum()
        mean = weights @ means
        sd = np.sqrt(weights @ (variances + (means - mean) ** 2))
        is_missing = self.design.coordinates.to_elements[self.has_no_estimate].any(axis=0)
        return np.where(is_missing, np.nan, mean), np.where(is_missing, np.nan, sd)

    def _moments(self, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Given g, the terms' estimate and its variance both shrink by g/(1 + g), and the kept parameters' do not."""
        found = self.estimates(masks)
        to_elements = self.design.coordinates.to_elements
        axes = found.axes @ to_elements
        is_term = np.arange(axes.shape[1]) >= self.design.n_kept
        factors = np.where(is_term, found.shrinkage[:, None], 1)
        means = self.origin @ to_elements + ((factors * found.mean)[:, None] @ axes)[:, 0]
        root = np.sqrt(factors)[:, :, None] * axes
        given_g = (found.covariance @ root * root).sum(axis=1)
        of_terms = (np.where(is_term, found.mean, 0)[:, None] @ axes)[:, 0]
        return means, given_g + found.shrinkage_variance[:, None] * of_terms**2


def not_a_term(name: str) -> ScoreError:
    return ScoreError(
        f"'{name}' cannot be dropped by fixing it at zero, which must lie inside its support. For a coefficient, "
        "give it an unbounded prior. For a variance, write the model with and without it, and use pms.select."
    )
