"""Sample the posterior over the sub-models of a regression, when they are too many to list.

A sub-model is a mask: a boolean vector that says which terms it includes. Its posterior weight is its prior times its
Bayes factor. We run many Markov chains side by side. A Gibbs sweep draws each term in turn, in or out, given the
others. That cannot bring in terms that matter only together. So some chains start from the full model, where such terms
are present, and the others from small models. We note the sets of terms in which the chains then disagree. A jump flips
all the terms of one such set at once, and is accepted by the rule of Metropolis.

A `Prior` gives the log prior of each row of a matrix of masks. Its `largest` is the mask of the full model, without any
redundant terms.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, log_expit, logsumexp

from pymc_scores.subsets.fitted import Show
from pymc_scores.subsets.space import Explored, Prior

CHAINS = 48
FROM_FULL = 12  # The first so many chains start from the full model.
# The default prior favours the very largest models, and could hold a chain there for long. So of the chains that start
# there, all but this many ignore the prior in their first sweep.
STAYING = 2
FIRST_SIZE = 5  # The other chains start with this many terms on average,
FIRST_SHARE = 0.5  # or with this share of the terms, if that is fewer.
KEPT_SHARE = 0.5  # A start with no posterior weight keeps each of its terms with this probability, and tries again.
WARM_UP = 4  # The first so many sweeps are discarded,
WARM_UP_DIVISOR = 3  # or the first third of them if that is more, since chains that are slow to agree need longer.
FEWEST_SWEEPS = 12  # This bound and the next count the sweeps after the first WARM_UP.
MOST_SWEEPS = 200
JUMPS = 8  # The jumps that each chain tries after a sweep.
# New sets of terms to flip are noted only after these sweeps, so that the sampler is fixed in the long run.
LEARNING_SWEEPS = (2, 3, 8, 16, 32, 64)
WANTED_ERROR = 0.01  # The chains stop once every inclusion probability has a Monte Carlo error under this.
CHANCE_GAP = 3  # Chains from the two kinds of start may differ by this many standard errors through chance alone.

type LogFactor = Callable[[np.ndarray], np.ndarray]  # The log Bayes factor of each row of a matrix of masks.


class _Chains:
    """All the chains: their current sub-models `states`, with shape (chains, terms), and the log weight of each."""

    def __init__(self, prior: Prior, log_factor: LogFactor, rng: np.random.Generator) -> None:
        self._prior = prior
        self._log_factor = log_factor
        self._rng = rng
        self._prior_powers = np.ones(CHAINS)
        n_terms = len(prior.largest)
        self.states = prior.largest & (rng.random((CHAINS, n_terms)) < min(FIRST_SHARE, FIRST_SIZE / n_terms))
        self.states[:FROM_FULL] = prior.largest
        self.current_log_weights = self.log_weights(self.states)
        # A start may have no weight, as when it has more columns than there are rows. It loses terms until it has some.
        while not np.isfinite(self.current_log_weights).all():
            has_weight = np.isfinite(self.current_log_weights)
            self.states &= has_weight[:, None] | (rng.random((CHAINS, n_terms)) < KEPT_SHARE)
            self.current_log_weights = self.log_weights(self.states)

    def log_weights(self, masks: np.ndarray, prior_powers: np.ndarray | float = 1) -> np.ndarray:
        """The log of prior**power × Bayes factor for each mask. One that the prior rules out is not fitted."""
        log_prior = self._prior(masks)
        is_possible = np.isfinite(log_prior)
        weights = np.where(is_possible, prior_powers * log_prior, -np.inf)
        weights[is_possible] += self._log_factor(masks[is_possible])
        return weights

    def set_prior_powers(self, powers: np.ndarray) -> None:
        """Raise the prior to a power in each chain. A power of 0 makes the chain ignore it, and 1 restores it."""
        self._prior_powers = powers
        self.current_log_weights = self.log_weights(self.states, powers)

    def sweep(self) -> np.ndarray:
        """Draw each term given the others. Returns its conditional log odds of inclusion, by chain and term."""
        n_terms = self.states.shape[1]
        log_odds = np.empty((CHAINS, n_terms))
        for j in self._rng.permutation(n_terms):
            was_in = self.states[:, j]
            gains = self._flip(np.arange(n_terms) == j, acceptance=expit)
            log_odds[:, j] = np.where(was_in, -gains, gains)
        return log_odds

    def jump(self, patterns: np.ndarray) -> None:
        """Take some Metropolis steps, in each of which every chain tries to flip a random row of `patterns`."""
        if not len(patterns):
            return
        for _ in range(JUMPS):
            self._flip(patterns[self._rng.integers(len(patterns), size=CHAINS)], acceptance=np.exp)

    def _flip(self, terms: np.ndarray, acceptance: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Propose to flip these terms in each chain, and return the gain in log weight that each proposal offered.

        `acceptance` turns a gain into the probability of moving: `expit` for Gibbs, and `exp` for Metropolis.
        """
        proposals = self.states ^ terms
        proposed_log_weights = self.log_weights(proposals, self._prior_powers)
        gains = proposed_log_weights - self.current_log_weights
        moves = self._rng.random(CHAINS) < acceptance(gains)
        self.states = np.where(moves[:, None], proposals, self.states)
        self.current_log_weights = np.where(moves, proposed_log_weights, self.current_log_weights)
        return gains


def by_chains(prior: Prior, log_factor: LogFactor, rng: np.random.Generator, show: Show) -> Explored:
    """The sub-models that the chains visit, and each term's posterior log odds of inclusion. `show` reports progress.

    A term's probability is the mean of its conditional probabilities given the other terms. That has less noise than
    the share of the draws that include it.
    """
    chains = _Chains(prior, log_factor, rng)
    first_powers = np.ones(CHAINS)
    first_powers[STAYING:FROM_FULL] = 0
    chains.set_prior_powers(first_powers)
    chains.sweep()
    chains.set_prior_powers(np.ones(CHAINS))

    patterns = np.empty((0, len(prior.largest)), bool)
    log_odds = []
    visits = []
    # Sweeps are numbered from 1, and the first is done. `kept` picks the recorded ones that are past the warm-up.
    for sweep in range(2, WARM_UP + MOST_SWEEPS + 1):
        latest = chains.sweep()
        if sweep in LEARNING_SWEEPS:
            new_patterns = _differences(latest > 0, chains.current_log_weights)
            patterns = np.unique(np.vstack([patterns, new_patterns]), axis=0)
        chains.jump(patterns)
        if sweep <= WARM_UP:
            continue
        log_odds.append(latest)
        visits.append(chains.states)
        kept = slice(max(0, sweep // WARM_UP_DIVISOR - WARM_UP), None)
        mcse = _error(expit(log_odds[kept]).mean(axis=0))
        # The error falls as one over the root of the number of sweeps, which tells how far along we are.
        progress_by_error = (WANTED_ERROR / max(mcse.max(), WANTED_ERROR)) ** 2
        show(max(len(visits) / MOST_SWEEPS, min(len(visits) / FEWEST_SWEEPS, progress_by_error)))
        if len(visits) >= FEWEST_SWEEPS and mcse.max() < WANTED_ERROR:
            break

    log_included = logsumexp(log_expit(np.array(log_odds[kept])), axis=(0, 1))
    log_excluded = logsumexp(log_expit(-np.array(log_odds[kept])), axis=(0, 1))
    masks, places, counts = np.unique(np.concatenate(visits[kept]), axis=0, return_inverse=True, return_counts=True)
    return Explored(
        masks=masks,
        probability=_probabilities(chains.log_weights(masks), places),
        frequency=counts / counts.sum(),
        log_odds=log_included - log_excluded,
        mcse=mcse,
    )


def _differences(is_likely: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """The sets of two or more terms on which a chain disagrees with the chain of greatest weight, as masks.

    `is_likely` says, by chain and term, whether the term's conditional probability is over one half.
    """
    differences = is_likely ^ is_likely[log_weights.argmax()]
    return differences[np.count_nonzero(differences, axis=1) > 1]


def _error(by_chain: np.ndarray) -> np.ndarray:
    """The Monte Carlo error of each term's probability, from its estimates with shape (chains, terms).

    It is the standard error over the chains. But if the chains from the full model differ from the others by more than
    chance explains, and that excess is larger, it is the excess.
    """
    sd = by_chain.std(axis=0, ddof=1)
    gap = np.abs(by_chain[:FROM_FULL].mean(axis=0) - by_chain[FROM_FULL:].mean(axis=0))
    by_chance = CHANCE_GAP * sd * np.sqrt(1 / FROM_FULL + 1 / (CHAINS - FROM_FULL))
    return np.maximum(sd / np.sqrt(CHAINS), gap - by_chance)


def _probabilities(log_weights: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """The posterior probability of each visited sub-model. Their sum falls short of 1 by the mass of all the others.

    `visits` gives the number of the sub-model at each draw, sweep by sweep. The weights are exact but for a constant,
    which we estimate by capture and recapture. The sub-models that the even-numbered chains found have together the
    probability with which the odd-numbered chains land on one of them.
    """
    # CHAINS is even, so the draws of even and odd chains alternate throughout.
    even_chains, odd_chains = visits.reshape(-1, 2).T
    found = np.unique(even_chains)
    mass_of_found = np.isin(odd_chains, found).mean()
    probability = np.exp(log_weights - logsumexp(log_weights[found])) * mass_of_found
    return probability / max(probability.sum(), 1)
