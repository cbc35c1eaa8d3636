"""What a search needs of a model: the fit of any batch of its sub-models."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.subsets.terms import Element, Terms

ALIASED = 1e-9  # the length of what is new in a column of length 1
NO_FIT, SEPARATED = 1, 2  # a likelihood without a bound; one that only approaches its bound


@dataclass(frozen=True)
class Fits:
    """Of a batch of sub-models. `mean` and `covariance` are those of the estimate, if they were asked for."""

    log_bf: np.ndarray
    faults: np.ndarray
    shrinkage: np.ndarray  # the posterior mean of g/(1 + g)
    shrinkage_variance: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


@dataclass(frozen=True, eq=False)
class Family(ABC):
    """The coefficients of the `elements` are `centre` + z·`basis`. The first coordinates of z belong to the terms."""

    owners: np.ndarray  # the term of each of those
    n: int
    elements: list[Element]
    centre: np.ndarray
    basis: np.ndarray
    method: str  # a clause for the report
    n_obs: int | None = field(default=None, kw_only=True)  # the user's n for the prior of g, in place of ours
    most_listed: ClassVar[int]  # sub-models, beyond which chains are quicker
    averaged: ClassVar[int]  # draws of sub-models, over which the coefficients are averaged

    @staticmethod
    def owners_of(terms: Terms) -> np.ndarray:
        return np.repeat(np.arange(len(terms.labels)), [len(own) for own in terms.elements])

    @abstractmethod
    def fit(self, masks: np.ndarray, with_moments: bool = False) -> Fits:
        """Each row of `masks` says which terms a sub-model has."""

    def doubts(self) -> list[str]:
        return []

    def batches(self, masks: np.ndarray) -> list[np.ndarray]:
        return np.array_split(masks, 1 + len(masks) // max(1, min(4096, 2**22 // len(self.basis) ** 2)))

    def coefficients(self, masks: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean and standard deviation over the sub-models. Those with no finite estimate are left out."""
        picks = np.searchsorted(
            probability.cumsum(), (np.arange(self.averaged) + 0.5) / self.averaged * probability.sum()
        )
        chosen, counts = np.unique(picks, return_counts=True)
        is_term, means, variances, faults = np.arange(len(self.basis)) < len(self.owners), [], [], []
        for batch in self.batches(masks[chosen]):
            fits = self.fit(batch, with_moments=True)
            factors = np.where(is_term, fits.shrinkage[:, None], 1)
            root = np.sqrt(factors)[:, :, None] * self.basis
            means.append(self.centre + factors * fits.mean @ self.basis)
            spread = fits.shrinkage_variance[:, None] * (is_term * fits.mean @ self.basis) ** 2
            variances.append((fits.covariance @ root * root).sum(axis=1) + spread)
            faults.append(fits.faults)
        is_finite = np.concatenate(faults) == 0
        if counts[is_finite].sum() < 0.9 * self.averaged:
            return np.full((2, len(self.centre)), np.nan)  # type: ignore[return-value]
        weights, means, variances = (
            counts[is_finite] / counts[is_finite].sum(),
            *(np.concatenate(a)[is_finite] for a in (means, variances)),
        )
        return weights @ means, np.sqrt(weights @ (variances + (means - weights @ means) ** 2))


def not_a_term(name: str) -> ScoreError:
    return ScoreError(
        f"'{name}' cannot be dropped by fixing it at zero, which must lie inside its support. For a coefficient, "
        "give it an unbounded prior. For a variance, write the model with and without it, and use pms.select."
    )
