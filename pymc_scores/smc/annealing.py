"""Even out importance weights, by moving each draw from the proposal towards the posterior in small stages.

At stage β the draws follow proposal^(1 − β) × posterior^β. Each stage multiplies a draw's weight by a small power of
the ratio of the two densities, and then moves the draw by Hamiltonian Monte Carlo. The mean weight is an unbiased
estimate of the posterior's mass however badly the moves mix, and the draws stay independent, so their spread gives its
error. This is the method of Neal (2001), Annealed importance sampling, Statistics and Computing 11, 125–139.
Here both properties hold only nearly, since the draws share a tuned step size and those of tiny weight are dropped.
"""

from functools import partial

import numpy as np

from pymc_scores.smc import hmc
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position, Target
from pymc_scores.smc.proposal import Proposal

FIRST_STEP_SIZE = 0.5  # in units of the proposal's scale; each move tunes it for the next
LOST = 30.0  # a draw whose log weight is this far below the median cannot matter, and is moved no further
# `fitted_by_gradients` makes this many moves, which are enough to follow a posterior whose width changes by a factor of
# two or so. The points that it moves are called walkers.
FITTING_MOVES = 8
WALKERS_PER_DIMENSION = 4
FEWEST_WALKERS = 256


def annealed(
    target: Target, position: Position, proposal: Proposal, count: int, stages: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Weighted draws from the posterior, and their log weights. With one stage, it is plain importance sampling.

    `target` is a model with a sequence of posteriors, and `position` picks one of them. The proposal draws from the
    density `proposal.mixture`, and the scale of its largest component, `proposal.main`, is the metric of the moves.
    """
    theta, log_proposal = proposal.sample(count, rng)
    log_weights = (target.log_density(theta, position) - log_proposal) / stages
    if stages == 1 or not np.isfinite(log_weights).any():
        return theta, log_weights

    def between(power: float, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density of the stage β = `power` at the points, and its gradient."""
        level, slope = target.gradient(points, position)
        proposal_level, proposal_slope = proposal.mixture.gradient(points)
        return power * level + (1 - power) * proposal_level, power * slope + (1 - power) * proposal_slope

    step_size = FIRST_STEP_SIZE
    for stage in range(1, stages):
        power = stage / stages
        is_alive = log_weights > np.median(log_weights[np.isfinite(log_weights)]) - LOST
        log_weights[~is_alive] = -np.inf
        gradient = partial(between, power)
        walkers = hmc.Walkers(theta[is_alive], *gradient(theta[is_alive]))
        walkers, moved = hmc.transition(walkers, gradient, proposal.main, step_size, rng)
        step_size = hmc.tuned(step_size, moved.mean())
        theta[is_alive] = walkers.theta
        # The stage's log density exceeds the proposal's by β·log(posterior/proposal), so no new evaluation is needed.
        log_ratios = (walkers.log_density - proposal.mixture.log_density(walkers.theta)) / power
        log_weights[is_alive] += log_ratios / stages
    return theta, log_weights


def fitted_by_gradients(
    target: Target, position: Position, shape: LocationScale, rng: np.random.Generator
) -> LocationScale:
    """The posterior's location and scale, from a guess at them, by moving a few walkers and reading their gradients.

    In many dimensions this needs far fewer points than a fit to weighted draws. The guess `shape` has a `centre`, and a
    square `root` of the covariance.
    """
    dimension = len(shape.centre)
    count = max(FEWEST_WALKERS, WALKERS_PER_DIMENSION * dimension)
    gradient = partial(target.gradient, position=position)
    theta = shape.centre + rng.standard_normal((count, dimension)) @ shape.root
    walkers = hmc.Walkers(theta, *gradient(theta))
    walkers = walkers.take(np.isfinite(walkers.log_density))
    if len(walkers.theta) <= dimension:
        return shape
    step_size = FIRST_STEP_SIZE
    for _ in range(FITTING_MOVES):
        walkers, moved = hmc.transition(walkers, gradient, shape, step_size, rng)
        step_size = hmc.tuned(step_size, moved.mean())
        shape = shape.matching_gradients(walkers.theta, walkers.gradient)
    return shape
