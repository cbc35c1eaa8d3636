"""The prior over the sub-models in a variable selection, and the exact posterior when all of them can be listed.

A term is a set of coefficients that a sub-model may fix at zero. A sub-model is a mask: a boolean vector that says
which terms it includes. The kept parameters, such as the intercept, are in all of them.

The terms are included either independently, or by the beta-binomial prior, which makes each number of terms equally
likely: see Scott and Berger (2010). Two kinds of sub-model then get no weight. One has an interaction without its main
effects, which breaks the rule of heredity. The other has a redundant term, whose columns the rest already span, so that
it is just a smaller sub-model under another name.
"""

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

# A term is aliased if the other terms span its columns. If more terms than this are aliased, we take it that the full
# model has more columns than rows. The sub-models of any weight are then far too small to have a redundant term, and
# are not checked for one.
MOST_ALIASED = 20

type PriorLike = str | float | Mapping[str, float]


@dataclass(frozen=True)
class Explored:
    """A distribution over sub-models, as found by listing them or by sampling them."""

    masks: np.ndarray  # The sub-models that were listed or visited, with shape (sub-models, terms).
    probability: np.ndarray  # For each of those. After sampling, the sum may be less than 1.
    frequency: np.ndarray  # Weights that sum to 1, for averages: the probabilities, or the shares of the visits.
    log_odds: np.ndarray  # For each term, the log odds that it is included.
    mcse: np.ndarray  # For each term, the Monte Carlo standard error of its probability.


def read_prior(prior: PriorLike, terms: SearchedTerms) -> np.ndarray | None:
    """Each term's prior log odds from the user's `prior` argument, or None for the beta-binomial prior."""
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
    """The prior over sub-models, as a function from a matrix of masks to their log probabilities."""

    log_odds: np.ndarray | None  # For each term if they are independent, or None for the beta-binomial prior.
    needs: np.ndarray  # needs[i, j] says whether term i may enter only beside term j.
    design: SearchDesign  # It gives the rank that a sub-model's terms add to the kept parameters.

    def __call__(self, masks: np.ndarray) -> np.ndarray:
        """The log prior of each sub-model, up to a constant. It is −inf for one that is ruled out."""
        if self.log_odds is None:
            n_useful = np.count_nonzero(~self.adds_nothing)
            size = np.count_nonzero(masks & ~self.adds_nothing, axis=1)
            # A sub-model with k of the K terms that can add something has the prior B(k + 1, K − k + 1).
            weights = betaln(size + 1, n_useful - size + 1)
        else:
            weights = masks @ self.log_odds
        if self.needs.any():
            lacks_what_it_needs = ~masks @ self.needs.T  # By sub-model and term.
            weights[(masks & lacks_what_it_needs).any(axis=1)] = -np.inf
        weights[self._redundant(masks).any(axis=1)] = -np.inf
        return weights

    @property
    def known_log_odds(self) -> np.ndarray | None:
        """Each term's marginal prior log odds, or None if heredity or aliasing leaves them without a simple form."""
        if self.needs.any() or (self._aliased & ~self.adds_nothing).any():
            return None
        return np.where(self.adds_nothing, -np.inf, 0 if self.log_odds is None else self.log_odds)

    @cached_property
    def adds_nothing(self) -> np.ndarray:
        """For each term, whether the kept parameters alone span its columns, and no interaction needs it."""
        return (self.design.ranks(np.eye(len(self.needs), dtype=bool)) == 0) & ~self.needs.any(axis=0)

    @cached_property
    def largest(self) -> np.ndarray:
        """The mask of the full model, from which redundant terms are dropped, the last first, until none is left."""
        mask = np.ones(len(self.needs), bool)
        while True:
            redundant = np.flatnonzero(self._redundant(mask[None]))
            if not len(redundant):
                return mask
            mask[redundant[-1]] = False

    @cached_property
    def _aliased(self) -> np.ndarray:
        """For each term, whether it adds no rank to all the others. Only such a term can be redundant anywhere."""
        n_terms = len(self.needs)
        (full_rank,) = self.design.ranks(np.ones((1, n_terms), bool))
        n_columns = len(self.design.moves)  # The design has one move for each column of the terms.
        n_surplus_columns = n_columns - full_rank
        # With many terms, we skip the rank of each where none is aliased, or where too many are.
        if n_terms > MOST_ALIASED and not 0 < n_surplus_columns <= MOST_ALIASED:
            return self.adds_nothing
        all_but_one = ~np.eye(n_terms, dtype=bool)
        aliased = np.array([self.design.ranks(mask[None])[0] == full_rank for mask in all_but_one])
        return aliased if np.count_nonzero(aliased) <= MOST_ALIASED else self.adds_nothing

    def _redundant(self, masks: np.ndarray) -> np.ndarray:
        """For each sub-model and term, whether the term is in it and could go with no loss of rank or of heredity."""
        redundant = masks & self.adds_nothing
        for j in np.flatnonzero(self._aliased & ~self.adds_nothing):
            # A product of boolean arrays takes `any` in place of the sum, so this asks if any included term needs j.
            is_needed = masks @ self.needs[:, j]
            places = np.flatnonzero(masks[:, j] & ~is_needed)
            without = masks[places] & (np.arange(masks.shape[1]) != j)
            redundant[places, j] = self.design.ranks(without) == self.design.ranks(masks[places])
        return redundant


def all_masks(n_terms: int) -> np.ndarray:
    """The masks of all the sub-models, with shape (2**n_terms, n_terms), and with the small ones first."""
    batches = []
    # Each batch holds subsets of one size. The limit on its length is so large that no size is split.
    for subsets in subsets_by_size(range(n_terms), 2**n_terms):
        masks = np.zeros((len(subsets), n_terms), bool)
        np.put_along_axis(masks, np.array(subsets, int), values=True, axis=1)
        batches.append(masks)
    return np.concatenate(batches)


def by_listing(masks: np.ndarray, log_weights: np.ndarray) -> Explored:
    """The exact distribution over a complete list of sub-models, from their log weights up to a constant."""
    log_included = np.array([logsumexp(np.where(has_term, log_weights, -np.inf)) for has_term in masks.T])
    log_excluded = np.array([logsumexp(np.where(has_term, -np.inf, log_weights)) for has_term in masks.T])
    probability = softmax(log_weights)
    return Explored(
        masks=masks,
        probability=probability,
        frequency=probability,
        log_odds=log_included - log_excluded,
        mcse=np.zeros(masks.shape[1]),
    )
