"""Measure how much each prior matters: by its mean under two posteriors, and by the fit that it costs."""

from dataclasses import dataclass

import numpy as np

from pymc_scores.graph.priors import LogPriors
from pymc_scores.predictive.chains.posterior import Order, Posterior, posterior_of
from pymc_scores.predictive.observers.base import Chain, Observer, Watcher
from pymc_scores.results.priors import Conflict
from pymc_scores.smc.ibis import After, Before
from pymc_scores.smc.laplace import approximations
from pymc_scores.smc.particles import Position
from pymc_scores.smc.rejuvenation import State

LARGE_LOSS = 3.0  # of log likelihood, which is a factor of 20
MOST_SEARCHED = 200  # variables, since a search costs the cube of their number


@dataclass(frozen=True, eq=False)
class PriorMeans(Observer):
    """Keeps in ``log_priors`` their means by the number of steps taken, and in ``last_mean`` the final location.

    Unless it is told to look at `every_step`, it looks at the start and at the end only.
    """

    log_priors: LogPriors
    every_step: bool = False

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        def means(state: State, weights: np.ndarray) -> np.ndarray:
            return self.log_priors.means(state.particles.theta, weights, posterior_of(state).likelihood.as_written)

        chain["log_priors"] = {order.start: means(first, first.particles.weights)}
        last = order.schedule.n_steps - 1

        def see(block: Before | After) -> None:
            if not isinstance(block, After):
                return
            for step, weights in zip(block.steps, block.weights.T):
                if self.every_step or step == last:
                    chain["log_priors"][step + 1] = means(block.state, weights)
            if last in block.steps:
                posterior = posterior_of(block.state)
                theta = posterior.with_centring(centred=False).converted(block.state.particles.theta, posterior)
                chain["last_mean"] = block.weights[:, -1] @ np.nan_to_num(theta)

        return see


def conflict(posterior: Posterior, log_priors: LogPriors, near: np.ndarray) -> Conflict:
    """The priors that keep the mode, which lies `near` this point, far below the maximum of the likelihood.

    The mean of a log prior cannot show this, since the data then have no say at any power.
    """
    if log_priors.are_flat or len(near) > MOST_SEARCHED:
        return Conflict()
    own = posterior.likelihood
    n_steps = posterior.schedule.n_steps
    log_likelihood = own.density(posterior.schedule, n_steps, gradient=True, start=0)
    # Latents that are still there keep their prior, and so do the scales of that prior.
    is_freed = own.roles == "parameter" if "latent" in own.roles else np.ones(len(near), bool)

    def top(start: np.ndarray, is_free: np.ndarray) -> tuple[np.ndarray, float]:
        def gradient(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            level, slope = log_likelihood(theta)
            prior, pull = posterior.gradient(np.where(is_free, start, theta), Position(0))
            return level + prior, slope + np.where(is_free, 0, pull)

        (shape, _), *_ = approximations(lambda t: gradient(t)[0], gradient, start[None], np.random.default_rng(0))
        return shape.centre, gradient(shape.centre[None])[0][0]

    with np.errstate(all="ignore"):
        mode, height = top(near, np.zeros(len(near), bool))
        freed, freed_height = top(mode, is_freed)
        at_mode, when_freed = log_priors(np.array([mode, freed]), own.as_written)
    loss = float(freed_height - height)
    if not loss > LARGE_LOSS:
        return Conflict()
    return Conflict([name for name, fall in zip(log_priors.names, at_mode - when_freed) if fall > LARGE_LOSS], loss)
