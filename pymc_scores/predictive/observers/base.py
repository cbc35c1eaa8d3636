"""What an observer is. The chain shows it the particles, and knows nothing of what it measures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pymc_scores.predictive.chains.posterior import Order, posterior_of
from pymc_scores.smc.ibis import After, Before
from pymc_scores.smc.rejuvenation import State

type Chain = dict[str, Any]  # what the observers kept of one run through the data
type Watcher = Callable[[Before | After], None]


class Observer(ABC):
    """It holds arrays and compiled functions only, and is sent to workers."""

    is_predictive = False  # whether not even the Monte Carlo error of what it keeps may depend on later steps

    @abstractmethod
    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        """Make room in `chain`, and return the function that is shown the particles before and after each step."""


class LogPredictives(Observer):
    """Keeps each step's ``log_predictive``, and the start's mean log likelihood."""

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        chain["start_fit"] = posterior_of(first).log_likelihood(first.particles.resampled(128, rng), order.start).mean()
        chain["log_predictive"] = np.full(order.schedule.n_steps, np.nan)
        chain["correction"] = np.zeros(order.schedule.n_steps)

        def see(block: Before | After) -> None:
            if isinstance(block, After):
                chain["log_predictive"][block.steps] = block.log_predictive
                chain["correction"][block.steps] = block.correction

        return see


def picked(block: Before, order: Order, count: int, offset: float) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
    """For runs of the block's steps, a few particles that stand for all, and their weights at each of those steps."""
    # Only a run's first weights pick them, since the others depend on its outcomes. A mixture's change fast.
    length = 1 if order.multimodality.mixture is not None else len(block.steps)
    for k in range(0, len(block.steps), length):
        first = block.weights[:, k]
        quantiles = (np.arange(count) + offset) / count * (1 - 1e-12)
        picks = np.searchsorted(first.cumsum(), quantiles * first.sum())
        weights = block.weights[picks, k : k + length] / first[picks, None]
        yield block.steps[k : k + length], block.state.particles.theta[picks], weights
