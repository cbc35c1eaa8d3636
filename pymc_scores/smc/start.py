"""The first particles: the posterior given the start, reached without sampling the prior."""

import numpy as np
from scipy.special import softmax

from pymc_scores.smc import hmc
from pymc_scores.smc.laplace import TAILS, Guess
from pymc_scores.smc.location_scale import StudentMixture
from pymc_scores.smc.particles import Particles, Position, Target, tempering_step
from pymc_scores.smc.population import Population
from pymc_scores.smc.rejuvenation import RejuvenationKernel, State, adapt, move, rejuvenate

WINDOWS = (3, 4, 6, 9, 13, 20, 30, 45)  # moves between two looks at whether the walkers have settled
BURN_IN = 7  # two windows, since the first is too short to trust
MOST_WALKERS = 0.5  # the share that must have moved before the metric is fitted to them
SHORT_WINDOW = 4  # in which a walker may stay put by chance
UNSETTLED = 1.75  # times the change that is allowed, from which the last window is reported


def initialise(
    target: Target,
    guesses: list[Guess],
    population: Population,
    position: Position,
    rng: np.random.Generator,
    burn_in: int = BURN_IN,
) -> tuple[State, int | None]:
    """Weight draws from the guesses, then move them until they settle, and `burn_in` times at least.

    Also returns the coordinate that had not settled by the end, if there is one.
    """
    kernel = RejuvenationKernel(target, guesses[0][0], population)
    count = population.drawn(position.steps)
    d = len(kernel.metric.centre)
    shares = 0.5 * softmax([evidence for _, evidence in guesses]) + 0.5 / len(guesses)
    mixture = StudentMixture([shape for shape, _ in guesses], shares, TAILS)
    theta = mixture.draws(rng.multinomial(count, shares), rng)
    log_density = target.log_density(theta, position)
    proposal = mixture.log_density(theta)
    if not np.isfinite(log_density).any():  # the guess is far too wide for a support with walls
        theta = np.tile(kernel.metric.centre, (count, 1))
        log_density = target.log_density(theta, position)
        proposal = np.zeros(count)
    log_weights = log_density - proposal
    if d == 0:
        return State(Particles(theta, log_density, log_weights), position, kernel), None
    flattened = Particles(theta, log_density, tempering_step(np.zeros(count), log_weights, 1.0, 0.05) * log_weights)
    kernel, walkers, unsettled = settle(kernel, kernel.walkers_from(flattened, position, rng), position, rng, burn_in)
    particles = Particles(walkers.theta, walkers.log_density, np.zeros(len(walkers.theta)))
    return rejuvenate(State(particles, position, kernel), rng), unsettled


def settle(
    kernel: RejuvenationKernel,
    walkers: hmc.Walkers,
    position: Position,
    rng: np.random.Generator,
    burn_in: int = BURN_IN,
) -> tuple[RejuvenationKernel, hmc.Walkers, int | None]:
    """Move in ever longer windows, until one both forgets where it began and leaves the spread as it was."""
    count = len(walkers.theta)
    for window, moves in zip(WINDOWS, np.cumsum(WINDOWS)):
        before = walkers
        source = kernel.target
        has_moved = np.zeros(count, bool)
        for i in range(window):
            kernel, walkers, moved = move(kernel, walkers, position, rng)
            has_moved |= moved
            if i % 2 and has_moved.mean() > MOST_WALKERS:
                kernel, walkers = adapt(kernel, walkers, position)
        if kernel.target is not source:
            before = kernel.walkers_at(kernel.target.converted(before.theta, source), position)

        change = np.maximum(hmc.persistence(before, walkers) / 0.4, _drift(before, walkers) / (3.0 / np.sqrt(count)))
        low, middle = np.quantile(walkers.log_density, [0.25, 0.5])
        stranded = (walkers.log_density < middle - 10 - 10 * (middle - low)) | (~has_moved & (window > SHORT_WINDOW))
        if stranded.any() and not stranded.all():
            walkers = walkers.take(np.where(stranded, rng.choice(np.flatnonzero(~stranded), count), range(count)))
        if change.max() < 1 and moves >= burn_in:
            return kernel, walkers, None
    return kernel, walkers, int(change[:-1].argmax()) if change.max() > UNSETTLED else None


def _drift(before: hmc.Walkers, after: hmc.Walkers) -> np.ndarray:
    """How far the share of particles below the old median, or within the old quartiles, is from a half."""
    old, new = (np.column_stack([state.theta, state.log_density]) for state in (before, after))
    low, middle, high = np.quantile(old, [0.25, 0.5, 0.75], axis=0)
    shares = np.stack([(new < middle).mean(axis=0), ((new >= low) & (new <= high)).mean(axis=0)])
    return np.where(np.ptp(new, axis=0) > 0, np.abs(shares - 0.5).max(axis=0), 0)
