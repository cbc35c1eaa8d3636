"""The first cloud: the posterior given the start, reached without sampling the prior."""

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_scores.smc import hmc
from pymc_scores.smc.laplace import TAILS, student_draws
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Particles, Position, tempering_step
from pymc_scores.smc.rejuvenation import RejuvenationKernel

WINDOWS = (3, 4, 6, 9, 13, 20, 30, 45)


def first_particles(
    refresher: RejuvenationKernel, guesses: list[tuple[LocationScale, float]], position: Position
) -> tuple[Particles, int | None]:
    """Weight draws from the guesses, then move them until they settle.

    Also returns the coordinate that had not settled by the end, if there is one.
    """
    rng, count, d = refresher.rng, refresher.population.drawn(position.steps), len(guesses[0][0].centre)
    shares = 0.5 * softmax([evidence for _, evidence in guesses]) + 0.5 / len(guesses)
    counts = rng.multinomial(count, shares)
    theta = np.concatenate([e.centre + student_draws(rng, n, d) @ e.root for (e, _), n in zip(guesses, counts)])
    proposal = logsumexp([e.log_density(theta, TAILS) for e, _ in guesses], b=shares[:, None], axis=0)
    log_density = refresher.target.log_density(theta, position)
    if not np.isfinite(log_density).any():  # the guess is far too wide for a support with walls
        theta = np.tile(guesses[0][0].centre, (count, 1))
        log_density, proposal = refresher.target.log_density(theta, position), np.zeros(count)
    cloud = Particles(theta, log_density, log_density - proposal)
    if d == 0:
        return cloud, None
    power = tempering_step(np.zeros(count), cloud.log_weights, 1.0, 0.05)
    chosen = Particles(theta, log_density, power * cloud.log_weights).resample(refresher.walkers(position), rng)
    state, unsettled = settle(refresher, refresher.evaluated(theta[chosen], position), position)
    cloud = Particles(state.theta, state.log_density, np.zeros(len(state.theta)))
    return refresher.refresh(cloud, position), unsettled


def settle(refresher: RejuvenationKernel, state: hmc.State, position: Position) -> tuple[hmc.State, int | None]:
    """Move in ever longer windows, until one both forgets where it began and leaves the spread as it was."""
    count = len(state.theta)
    for window in WINDOWS:
        before, source, has_moved = state, refresher.target, np.zeros(count, bool)
        for move in range(window):
            state, moved = refresher.move(state, position)
            has_moved |= moved
            if move % 2 and has_moved.mean() > 0.5:
                state = refresher.adapt(state, position)
        if refresher.target is not source:
            before = refresher.evaluated(refresher.target.converted(before.theta, source), position)

        change = np.maximum(hmc.persistence(before, state) / 0.4, _drift(before, state) / (3.0 / np.sqrt(count)))
        low, middle = np.quantile(state.log_density, [0.25, 0.5])
        stranded = (state.log_density < middle - 10 - 10 * (middle - low)) | (~has_moved & (window > 4))
        if stranded.any() and not stranded.all():
            state = state.take(np.where(stranded, refresher.rng.choice(np.flatnonzero(~stranded), count), range(count)))
        if change.max() < 1 and window > WINDOWS[0]:
            return state, None
    return state, int(change[:-1].argmax()) if change.max() > 1.75 else None


def _drift(before: hmc.State, after: hmc.State) -> np.ndarray:
    """How far the share of particles below the old median, or within the old quartiles, is from a half."""
    old, new = (np.column_stack([state.theta, state.log_density]) for state in (before, after))
    low, middle, high = np.quantile(old, [0.25, 0.5, 0.75], axis=0)
    shares = np.stack([(new < middle).mean(axis=0), ((new >= low) & (new <= high)).mean(axis=0)])
    return np.where(np.ptp(new, axis=0) > 0, np.abs(shares - 0.5).max(axis=0), 0)
