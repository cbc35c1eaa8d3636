"""The prior over the sub-models, and the posterior where all of them can be listed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
from scipy.special import betaln, logit, logsumexp, softmax

from pymc_scores.errors import ScoreError
from pymc_scores.exact.subsets import subsets_by_size
from pymc_scores.subsets.design import SearchDesign
from pymc_scores.subsets.terms import SearchedTerms

# If more terms than this are aliased in the full model, it is because its columns outnumber the rows. The sub-models of
# any weight are then far too small for that, and are not checked.
MOST_ALIASED = 20

type PriorLike = str | float | Mapping[str, float]


@dataclass(frozen=True)
class Explored:
    """Of the sub-models that were listed or visited, and of each term."""

    masks: np.ndarray
    probability: np.ndarray
    frequency: np.ndarray  # weights by which they stand for all the sub-models
    log_odds: np.ndarray
    mcse: np.ndarray


def read_prior(prior: PriorLike, terms: SearchedTerms) -> np.ndarray | None:
    """Each term's prior log odds if they are independent, and None for the beta-binomial prior."""
    if isinstance(prior, str) and prior in ("beta-binomial", "uniform"):
        return np.zeros(len(terms.labels)) if prior == "uniform" else None
    given = [prior.get(label) if isinstance(prior, Mapping) else prior for label in terms.labels]
    if not all(isinstance(x, Real) and 0 < float(x) < 1 for x in given):
        raise ScoreError(
            f'prior= must be "beta-binomial", "uniform", a probability between 0 and 1, or a dict of one for each of '
            f"the terms {terms.labels}. To hold a term in every model, use keep=."
        )
    return logit(np.array(given, float))


@dataclass(frozen=True, eq=False)
class Prior:
    """It gives no weight to a sub-model that lacks a main effect, or that is the same without one of its terms."""

    log_odds: np.ndarray | None  # as from `read_prior`
    needs: np.ndarray
    design: SearchDesign

    def __call__(self, masks: np.ndarray) -> np.ndarray:
        """The log prior of each sub-model, up to a constant."""
        if self.log_odds is None:
            size = (masks & ~self.adds_nothing).sum(axis=1)
            weights = betaln(size + 1, (~self.adds_nothing).sum() - size + 1)
        else:
            weights = masks @ self.log_odds
        if self.needs.any():
            weights[(masks & (~masks @ self.needs.T)).any(axis=1)] = -np.inf
        weights[self._redundant(masks).any(axis=1)] = -np.inf
        return weights

    @property
    def known_log_odds(self) -> np.ndarray | None:
        """Each term's, unless heredity or aliasing ties the terms together."""
        if self.needs.any() or (self._aliased & ~self.adds_nothing).any():
            return None
        return np.where(self.adds_nothing, -np.inf, 0 if self.log_odds is None else self.log_odds)

    @cached_property
    def adds_nothing(self) -> np.ndarray:
        """The terms that the kept ones span, and that no interaction needs."""
        return (self.design.ranks(np.eye(len(self.needs), dtype=bool)) == 0) & ~self.needs.any(axis=0)

    @cached_property
    def largest(self) -> np.ndarray:
        """The full model, without as many terms as add nothing to the rest."""
        mask = np.ones(len(self.needs), bool)
        while len(redundant := np.flatnonzero(self._redundant(mask[None]))):
            mask[redundant[-1]] = False
        return mask

    @cached_property
    def _aliased(self) -> np.ndarray:
        """The terms that add nothing to all the others. Only these can add nothing to a sub-model."""
        p = len(self.needs)
        (rank,) = self.design.ranks(np.ones((1, p), bool))
        if not 0 < len(self.design.moves) - rank <= MOST_ALIASED and p > MOST_ALIASED:
            return self.adds_nothing
        aliased = np.array([self.design.ranks(~row[None])[0] == rank for row in np.eye(p, dtype=bool)])
        return aliased if aliased.sum() <= MOST_ALIASED else self.adds_nothing

    def _redundant(self, masks: np.ndarray) -> np.ndarray:
        """For each sub-model and term, whether the term could go with no loss of rank."""
        redundant = masks & self.adds_nothing
        for j in np.flatnonzero(self._aliased & ~self.adds_nothing):
            places = np.flatnonzero(masks[:, j] & ~(masks @ self.needs[:, j]))
            without = masks[places] & (np.arange(masks.shape[1]) != j)
            redundant[places, j] = self.design.ranks(without) == self.design.ranks(masks[places])
        return redundant


def all_masks(p: int) -> np.ndarray:
    """All the sub-models of p terms, the small ones first."""
    batches = []
    for subsets in subsets_by_size(range(p), 2**p):
        batches.append(np.zeros((len(subsets), p), bool))
        np.put_along_axis(batches[-1], np.array(subsets, int), values=True, axis=1)
    return np.concatenate(batches)


def by_listing(masks: np.ndarray, log_weights: np.ndarray) -> Explored:
    inside = np.array([logsumexp(np.where(column, log_weights, -np.inf)) for column in masks.T])
    outside = np.array([logsumexp(np.where(column, -np.inf, log_weights)) for column in masks.T])
    probability = softmax(log_weights)
    return Explored(masks, probability, probability, inside - outside, mcse=np.zeros(masks.shape[1]))
