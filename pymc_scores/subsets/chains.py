"""The posterior over sub-models that are too many to list, by Gibbs sampling with jumps.

A sweep draws each term in turn given the others. That cannot bring in terms that matter only together. So some chains
start from the full model, where such terms are present, and the others from small models. A jump then flips at once all
the terms in which two chains have differed, and is accepted by the rule of Metropolis.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, log_expit, logsumexp

from pymc_scores.subsets.fitted import Show
from pymc_scores.subsets.space import Explored, Prior

CHAINS = 48
FROM_FULL = 12  # of the chains, which come first
# The default prior favours the very largest models, and could hold a chain there for long. So all but this many of
# those chains ignore it in their first sweep.
STAYING = 2
FIRST_SIZE = 5  # the mean number of terms with which the other chains start
WARM_UP = 4
FEWEST_SWEEPS = 12
MOST_SWEEPS = 200
JUMPS = 8  # after each sweep
LEARNING_SWEEPS = (2, 3, 8, 16, 32, 64)  # after these the jumps are learnt, so that they stay fixed in the long run
WANTED_ERROR = 0.01  # of each inclusion probability
KEPT_SHARE = 0.5  # of the terms of a start that has no likelihood

type LogFactor = Callable[[np.ndarray], np.ndarray]  # of each row of a matrix of masks


class _Chains:
    def __init__(self, prior: Prior, log_factor: LogFactor, rng: np.random.Generator) -> None:
        self._prior = prior
        self._log_factor = log_factor
        self._rng = rng
        self._prior_powers = np.ones(CHAINS)
        p = len(prior.largest)
        self.states = prior.largest & (rng.random((CHAINS, p)) < min(0.5, FIRST_SIZE / p))
        self.states[:FROM_FULL] = prior.largest
        # A start that has no weight, as with more columns than rows, loses half of its terms until it has some.
        while not np.isfinite(levels := self.log_weights(self.states)).all():
            self.states &= np.isfinite(levels)[:, None] | (rng.random((CHAINS, p)) < KEPT_SHARE)
        self.levels = levels

    def log_weights(self, masks: np.ndarray, prior_powers: np.ndarray | float = 1) -> np.ndarray:
        log_prior = self._prior(masks)
        is_possible = np.isfinite(log_prior)
        weights = np.where(is_possible, prior_powers * log_prior, -np.inf)
        weights[is_possible] += self._log_factor(masks[is_possible])
        return weights

    def set_prior_powers(self, powers: np.ndarray) -> None:
        self._prior_powers = powers
        self.levels = self.log_weights(self.states, powers)

    def sweep(self) -> np.ndarray:
        """Returns each term's log odds given the others, in each chain."""
        p = self.states.shape[1]
        log_odds = np.empty((CHAINS, p))
        for j in self._rng.permutation(p):
            was_in = self.states[:, j]
            gains = self._flip(np.arange(p) == j, chance=expit)
            log_odds[:, j] = np.where(was_in, -gains, gains)
        return log_odds

    def jump(self, patterns: np.ndarray) -> None:
        for _ in range(JUMPS if len(patterns) else 0):
            self._flip(patterns[self._rng.integers(len(patterns), size=CHAINS)], chance=np.exp)

    def _flip(self, terms: np.ndarray, chance: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Flip these terms in each chain, with a `chance` of the gain in log weight. Returns the gains."""
        proposals = self.states ^ terms
        levels = self.log_weights(proposals, self._prior_powers)
        gains = levels - self.levels
        moves = self._rng.random(CHAINS) < chance(gains)
        self.states = np.where(moves[:, None], proposals, self.states)
        self.levels = np.where(moves, levels, self.levels)
        return gains


def by_chains(prior: Prior, log_factor: LogFactor, rng: np.random.Generator, show: Show) -> Explored:
    """A term's probability is the mean of its chances given the others, which has less noise than that of its draws."""
    chains = _Chains(prior, log_factor, rng)
    ignores_prior = (np.arange(CHAINS) >= STAYING) & (np.arange(CHAINS) < FROM_FULL)
    chains.set_prior_powers(np.where(ignores_prior, 0.0, 1.0))
    chains.sweep()
    chains.set_prior_powers(np.ones(CHAINS))

    patterns = np.empty((0, len(prior.largest)), bool)
    log_odds = []
    visits = []
    for sweep in range(2, WARM_UP + MOST_SWEEPS + 1):
        latest = chains.sweep()
        if sweep in LEARNING_SWEEPS:
            patterns = np.unique(np.vstack([patterns, _differences(latest > 0, chains.levels)]), axis=0)
        chains.jump(patterns)
        if sweep <= WARM_UP:
            continue
        log_odds.append(latest)
        visits.append(chains.states)
        # Chains that are slow to agree need a longer warm-up.
        kept = slice(max(0, sweep // 3 - WARM_UP), None)
        mcse = _error(expit(log_odds[kept]).mean(axis=0))
        by_error = (WANTED_ERROR / max(mcse.max(), WANTED_ERROR)) ** 2
        show(max(len(visits) / MOST_SWEEPS, min(len(visits) / FEWEST_SWEEPS, by_error)))
        if len(visits) >= FEWEST_SWEEPS and mcse.max() < WANTED_ERROR:
            break

    inside = logsumexp(log_expit(np.array(log_odds[kept])), axis=(0, 1))
    outside = logsumexp(log_expit(-np.array(log_odds[kept])), axis=(0, 1))
    masks, places, counts = np.unique(np.concatenate(visits[kept]), axis=0, return_inverse=True, return_counts=True)
    probability = _probabilities(chains.log_weights(masks), places)
    return Explored(masks, probability, counts / counts.sum(), inside - outside, mcse)


def _differences(likely: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Where the terms that are `likely` in each chain differ from those in the highest one, in two or more."""
    differences = likely ^ likely[levels.argmax()]
    return differences[differences.sum(axis=1) > 1]


def _error(by_chain: np.ndarray) -> np.ndarray:
    """The standard error over the chains, and more if those from unlike starts differ by over three of theirs."""
    sd = by_chain.std(axis=0, ddof=1)
    gap = np.abs(by_chain[:FROM_FULL].mean(axis=0) - by_chain[FROM_FULL:].mean(axis=0))
    by_chance = 3 * sd * np.sqrt(1 / FROM_FULL + 1 / (CHAINS - FROM_FULL))
    return np.maximum(sd / np.sqrt(CHAINS), gap - by_chance)


def _probabilities(log_weights: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """The models that half of the chains found have as much probability as the other half give them visits."""
    one_half, other_half = visits.reshape(-1, 2).T
    found = np.unique(one_half)
    probability = np.exp(log_weights - logsumexp(log_weights[found])) * np.isin(other_half, found).mean()
    return probability / max(probability.sum(), 1)
