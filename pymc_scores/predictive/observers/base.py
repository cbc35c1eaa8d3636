"""The interface by which things are measured during a run of the particle sampler.

A chain is one run of the sampler through the data, in one order of the rows. It begins with the posterior given the
first few steps (the start), and then takes in one step, such as a row, at a time. It reports on a block of consecutive
steps at once: a `Before` holds the particles with a column of weights for the posterior before each of those steps, and
an `After` does the same for the posteriors that include them. An observer records what it needs from those reports, so
the sampler need not know what is measured.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pymc_scores.predictive.chains.posterior import Order, posterior_of
from pymc_scores.smc.ibis import After, Before
from pymc_scores.smc.rejuvenation import State

START_FIT_DRAWS = 128  # the mean log likelihood of the start is taken over this many resampled particles
JUST_UNDER_ONE = 1 - 1e-12  # keeps a quantile below the total weight, which rounding could otherwise take it past

type Chain = dict[str, Any]  # what the observers recorded of one run through the data, by name
type Watcher = Callable[[Before | After], None]


class Observer(ABC):
    """One thing to measure along a chain. It may hold only arrays and compiled functions, since it is pickled."""

    # If this is true, the sampler may not tune itself on later steps, so that not even the Monte Carlo error of the
    # record depends on them.
    is_predictive = False

    @abstractmethod
    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        """Add this observer's entries to `chain`, and return the function that fills them in from each block.

        `order` holds the schedule of the rows and the length of the start, and `first` the particles given the start.
        """


class LogPredictives(Observer):
    """Records the log predictive density of each step given the earlier ones, as ``log_predictive``.

    ``correction`` is the part of it that the sampler added on moving its particles by an affine map. ``start_fit`` is
    the posterior mean of the log likelihood of the start.
    """

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        draws = first.particles.resampled(START_FIT_DRAWS, rng)
        chain["start_fit"] = posterior_of(first).log_likelihood(draws, order.start).mean()
        chain["log_predictive"] = np.full(order.schedule.n_steps, np.nan)
        chain["correction"] = np.zeros(order.schedule.n_steps)

        def see(block: Before | After) -> None:
            if isinstance(block, After):
                chain["log_predictive"][block.steps] = block.log_predictive
                chain["correction"][block.steps] = block.correction

        return see


def picked(block: Before, order: Order, count: int, offset: float) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
    """Thin a block's particles to `count`, for observers that cannot afford to use them all.

    It yields a run of steps, the particles picked, and their unnormalised weights with shape (count, steps). The
    picking is systematic resampling, with the random `offset` between 0 and 1.
    """
    # Where the particles cover several modes as a fixed mixture, their weights change fast, so each step picks anew.
    run_length = 1 if order.multimodality.mixture is not None else len(block.steps)
    for k in range(0, len(block.steps), run_length):
        # Only the weights before the run may pick, since the later ones depend on the values to be predicted.
        first_weights = block.weights[:, k]
        quantiles = (np.arange(count) + offset) / count * JUST_UNDER_ONE
        picks = np.searchsorted(first_weights.cumsum(), quantiles * first_weights.sum())
        # Picking has already accounted for the first weights, so they are divided out.
        weights = block.weights[picks, k : k + run_length] / first_weights[picks, None]
        yield block.steps[k : k + run_length], block.state.particles.theta[picks], weights
