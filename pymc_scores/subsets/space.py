"""The posterior over the sub-models: by listing them all, or by Gibbs sampling where they are too many."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy.special import betaln, expit, log_expit, logit, logsumexp, softmax

from pymc_scores.errors import ScoreError
from pymc_scores.exact.subsets import subsets_by_size
from pymc_scores.subsets.family import Family
from pymc_scores.subsets.terms import Terms

CHAINS, WARM_UP, MIN_SWEEPS, MAX_SWEEPS = 48, 4, 12, 200
WANTED_ERROR = 0.01  # of each inclusion probability

type PriorLike = str | float | Mapping[str, float]
type LogWeight = Callable[[np.ndarray], np.ndarray]  # of each row of a matrix of masks
type Show = Callable[[float], None]  # takes the share that is done


@dataclass(frozen=True)
class Explored:
    """Of the sub-models that were listed or visited, and of each term."""

    masks: np.ndarray
    probability: np.ndarray
    frequency: np.ndarray  # weights by which they stand for all the sub-models
    log_odds: np.ndarray
    mcse: np.ndarray


def read_prior(prior: PriorLike, terms: Terms) -> tuple[LogWeight, np.ndarray | None]:
    """The log prior of sub-models, and each term's prior log odds unless heredity changes them."""
    p, is_named = len(terms.labels), isinstance(prior, str) and prior in ("beta-binomial", "uniform")
    given = (
        [prior.get(label) for label in terms.labels] if isinstance(prior, Mapping) else [0.5 if is_named else prior] * p
    )
    if not all(isinstance(x, Real) and 0 < float(x) < 1 for x in given):
        raise ScoreError(
            f'prior= must be "beta-binomial", "uniform", a probability between 0 and 1, or a dict of one for each of '
            f"the terms {terms.labels}. To hold a term in every model, use keep=."
        )
    log_odds = logit(np.array(given, float))

    def log_prior(masks: np.ndarray) -> np.ndarray:
        size, is_orphan = (
            masks.sum(axis=1),
            (masks & (~masks @ terms.needs.T)).any(axis=1) if terms.needs.any() else False,
        )
        weight = betaln(size + 1, p - size + 1) if is_named and prior == "beta-binomial" else masks @ log_odds
        return np.where(is_orphan, -np.inf, weight)

    return log_prior, None if terms.needs.any() else log_odds


class Factors:
    """The log Bayes factors of sub-models, each fitted once."""

    def __init__(self, family: Family) -> None:
        self.family, self.known = family, dict[bytes, tuple[float, int]]()

    def __call__(self, masks: np.ndarray, show: Show | None = None) -> np.ndarray:
        keys = [row.tobytes() for row in np.packbits(masks, axis=1)]
        new = {key: i for i, key in enumerate(keys) if key not in self.known}
        pending = iter(new)
        for k, batch in enumerate(batches := self.family.batches(masks[list(new.values())]) if new else []):
            fits = self.family.fit(batch)
            self.known.update(
                (key, pair) for pair, key in zip(zip(fits.log_bf.tolist(), fits.faults.tolist()), pending)
            )
            if show:
                show((k + 1) / len(batches))
        return np.array([self.known[key][0] for key in keys])


def listed_masks(p: int, log_prior: LogWeight) -> np.ndarray:
    masks, row = np.zeros((2**p, p), bool), 0
    for batch in subsets_by_size(range(p), 2**p):
        np.put_along_axis(masks[row : (row := row + len(batch))], np.array(batch, int), True, axis=1)
    return masks[np.isfinite(log_prior(masks))]


def by_listing(masks: np.ndarray, weights: np.ndarray) -> Explored:
    inside, outside = (np.array([logsumexp(weights[column]) for column in side.T]) for side in (masks, ~masks))
    return Explored(masks, softmax(weights), softmax(weights), inside - outside, np.zeros(masks.shape[1]))


def by_chains(p: int, log_weight: LogWeight, rng: np.random.Generator, show: Show) -> Explored:
    """Each term is drawn in turn given the others. The mean of those chances has less noise than that of the draws."""
    state = rng.random((CHAINS, p)) < min(0.5, 5 / p)
    state[~np.isfinite(log_weight(state))] = False
    level, odds, visits = log_weight(state), [], []
    for sweep in range(-WARM_UP, MAX_SWEEPS):
        now = np.empty((CHAINS, p))
        for j in rng.permutation(p):
            other = state ^ (np.arange(p) == j)
            gain = (rival := log_weight(other)) - level
            now[:, j], moves = np.where(state[:, j], -gain, gain), rng.random(CHAINS) < expit(gain)
            state, level = np.where(moves[:, None], other, state), np.where(moves, rival, level)
        odds.append(now)
        visits.append(state)
        kept = slice(max(WARM_UP, len(odds) // 5), None)
        mcse = expit(odds[kept] or odds).mean(axis=0).std(axis=0, ddof=1) / np.sqrt(CHAINS)
        show(max(sweep / MAX_SWEEPS, min(sweep / MIN_SWEEPS, (WANTED_ERROR / max(mcse.max(), 1e-9)) ** 2, 1), 0))
        if sweep >= MIN_SWEEPS and mcse.max() < WANTED_ERROR:
            break
    inside, outside = (logsumexp(log_expit(sign * np.array(odds[kept])), axis=(0, 1)) for sign in (1, -1))
    masks, places, counts = np.unique(np.concatenate(visits[kept]), axis=0, return_inverse=True, return_counts=True)
    # The models that half of the chains found have as much probability as the other half give them visits.
    weights, halves = log_weight(masks), places.reshape(-1, 2)
    share = np.isin(halves[:, 1], found := np.unique(halves[:, 0])).mean()
    probability = np.exp(weights - logsumexp(weights[found])) * share
    return Explored(masks, probability / max(probability.sum(), 1), counts / counts.sum(), inside - outside, mcse)
