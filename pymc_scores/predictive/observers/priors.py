"""Measure how much each variable's prior bears on a result, in two ways.

`PriorMeans` records the posterior mean of each log prior while the particle sampler runs through the data. If a prior
is raised to a power near 1, the log evidence of the scored rows changes at a rate that is the difference between that
mean at the end of the run and at its beginning. `conflict` finds priors that are so tight, or so far from the data,
that they hold the model well below its best fit.

The sampler takes in the data in *steps*, each of one row or one group of rows. A run begins with the posterior given
the first few steps, which are not scored. A group effect u ~ N(μ, τ) may be held *centred*, as u, or *non-centred*, as
(u − μ) / τ, and the sampler can switch between the two. The mask ``as_written`` tells `LogPriors` which coordinates are
at present in the form that the user wrote.
"""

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

# A smaller loss of log likelihood or of log prior is not reported. A loss of 3 divides the density by about 20.
LARGE_LOSS = 3.0
# A model with more parameters is not searched for a conflict, since a search costs the cube of their number.
MOST_SEARCHED = 200


@dataclass(frozen=True, eq=False)
class PriorMeans(Observer):
    """Records the posterior means of the log priors, and the final posterior mean of the parameters.

    It adds two entries to `chain`, the record of one run of the sampler:

    - ``chain["log_priors"][k]`` has the mean of each log prior given the first k steps. It is recorded at the beginning
      and the end of the run, and with `every_step` after each step between them too.
    - ``chain["last_mean"]`` is the mean of the parameters given all the data, in non-centred coordinates. The search in
      `conflict` can begin there.
    """

    log_priors: LogPriors
    every_step: bool = False

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        def means(state: State, weights: np.ndarray) -> np.ndarray:
            return self.log_priors.means(state.particles.theta, weights, posterior_of(state).likelihood.as_written)

        chain["log_priors"] = {order.start: means(first, first.particles.weights)}
        last = order.schedule.n_steps - 1

        def see(block: Before | After) -> None:
            # The sampler reports on a block of steps at once. An `After` has a column of weights for each step, under
            # which the particles represent the posterior that includes that step.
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
    """The priors that hold the posterior's mode far below the maximum of the likelihood, and by how much.

    The mode is sought from the point `near`, and then again with the priors removed. A prior is named if its log
    density is much lower at the second mode. The means of `PriorMeans` cannot show such a prior, since it decides the
    posterior however many rows have been seen.
    """
    if log_priors.are_flat or len(near) > MOST_SEARCHED:
        return Conflict()
    likelihood = posterior.likelihood
    # This gives the log likelihood of all the steps, and its gradient. Passing `start` leaves the prior out.
    log_likelihood = likelihood.density(posterior.schedule, posterior.schedule.n_steps, gradient=True, start=0)
    # Each coordinate has the role "latent", "hyperparameter" or plain "parameter". Latent variables, such as random
    # effects, keep their prior, and so do the hyperparameters that set its spread.
    has_latents = "latent" in likelihood.roles
    loses_prior = likelihood.roles == "parameter" if has_latents else np.ones(len(near), bool)

    def maximise(start: np.ndarray, is_flat: np.ndarray) -> tuple[np.ndarray, float]:
        """The mode and the log density there, if the prior of the coordinates `is_flat` were constant."""

        def gradient(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            level, slope = log_likelihood(theta)
            # The posterior after no steps is the prior. Holding coordinates at `start` makes it constant in them.
            log_prior, prior_slope = posterior.gradient(np.where(is_flat, start, theta), Position(0))
            return level + log_prior, slope + np.where(is_flat, 0, prior_slope)

        def log_density(theta: np.ndarray) -> np.ndarray:
            return gradient(theta)[0]

        # The search returns a Normal approximation to each mode that it finds, paired with that mode's log mass.
        normal, _ = approximations(log_density, gradient, start[None], np.random.default_rng(0))[0]
        return normal.centre, log_density(normal.centre[None])[0]

    with np.errstate(all="ignore"):
        mode, height = maximise(near, is_flat=np.zeros(len(near), bool))
        free_mode, free_height = maximise(mode, is_flat=loses_prior)
        at_mode, at_free_mode = log_priors(np.array([mode, free_mode]), likelihood.as_written)
    loss = float(free_height - height)
    if not loss > LARGE_LOSS:  # This form of the test also catches NaN.
        return Conflict()
    names = [name for name, fall in zip(log_priors.names, at_mode - at_free_mode) if fall > LARGE_LOSS]
    return Conflict(names, loss)
