"""Replace weighted particles by fresh ones for the same posterior, in the cheapest way that will do.

1. If a fitted Student t is close to the posterior, draw afresh from it. It may be centred among the posteriors of the
   next steps, so that its draws last longer. The importance weights allow for that.
2. Otherwise resample, and move by Hamiltonian Monte Carlo (HMC). Several states of each Markov chain are kept.
3. With many parameters, particles that HMC made are first shifted and scaled along the few directions on which the new
   rows bear, and reweighted for that map: see `transport.py`. That also corrects the sum of the log terms at its own
   step, so a single log term can carry a little of its neighbours' Monte Carlo error.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_scores.smc import hmc
from pymc_scores.smc.location_scale import LocationScale, even_student_draws
from pymc_scores.smc.lookahead import shift_ahead
from pymc_scores.smc.particles import Particles, Position, Target, log_total
from pymc_scores.smc.population import Population
from pymc_scores.smc.transport import transported

STATES_KEPT = 4  # each resampled particle starts a short Markov chain, and this many of its states are kept
MAX_MOVES = 16  # in that chain
TARGET_MEMORY = 0.18  # see Mixing
MAX_PROPOSED_DIMENSIONS = 48
MIN_TRANSPORTED_DIMENSIONS = 12  # with fewer, fresh draws soon serve, and are more even
MIN_PROPOSAL_EFFICIENCY = 0.55
MAX_MISFIT_AHEAD = 0.15  # a divergence; a proposal that fits worse has no efficiency to spare
TAILS = np.array([300.0, 60.0, 20.0, 8.0, 4.0])  # the degrees of freedom tried for a proposal
MAX_MISFIT = 0.6  # a divergence, beyond which a proposal is not even tried


@dataclass(frozen=True)
class RejuvenationKernel:
    """The target, in its present coordinates, and the tuning of the moves on it."""

    target: Target
    metric: LocationScale
    population: Population
    step_size: float = 0.7
    moves: int = 2 * STATES_KEPT  # the first posteriors are the hardest, and their terms the largest

    def walkers_at(self, theta: np.ndarray, position: Position) -> hmc.Walkers:
        return hmc.Walkers(theta, *self.target.gradient(theta, position))

    def walkers_from(self, particles: Particles, position: Position, rng: np.random.Generator) -> hmc.Walkers:
        count = -(-self.population.moved(position.steps) // STATES_KEPT)
        return self.walkers_at(particles.resampled(count, rng), position)


class Mixing(NamedTuple):
    """How well the last rejuvenation forgot the particles before it."""

    moves: int = 0  # of each particle, by HMC
    memory: float = 0.0  # the largest correlation with the ancestors
    stickiest: int = 0  # the coordinate with that correlation


@dataclass(frozen=True)
class State:
    """All that the sampler carries from one step to the next."""

    particles: Particles
    position: Position
    kernel: RejuvenationKernel
    mixing: Mixing = field(default_factory=Mixing)
    handicap: float = 1.0  # the share of their efficiency that fresh particles kept, being aimed at later posteriors
    since: Position | None = None  # at which the weights were last made even, if the particles were made by HMC
    correction: float = 0.0  # a transport's to the log evidence, whose error from the steps before it then cancels


def rejuvenate(state: State, rng: np.random.Generator, horizon: int = 0) -> State:
    """Draw from a fitted Student t where the posterior is close to one, and otherwise resample and move by HMC.

    An importance sample costs one evaluation for each particle, and no gradient. It may look ahead to step `horizon`.
    Particles that HMC made are dear, and are first transported for as long as that keeps them efficient.
    """
    particles = state.particles
    position = state.position
    (count, d) = state.particles.theta.shape
    if d == 0:
        return state
    moved = _transported(state, rng)
    if moved:
        return moved
    size = min(count, max(32, 8 * d))
    if d > MAX_PROPOSED_DIMENSIONS:  # then gradients take most of the time, and fewer serve to choose the coordinates
        kernel = _recentred(state.kernel, state.kernel.walkers_at(particles.resampled(96, rng), position))
        particles = replace(particles, theta=kernel.target.converted(particles.theta, state.kernel.target))
        sample = kernel.walkers_at(particles.resampled(size, rng), position)
        kernel = replace(kernel, metric=kernel.metric.matching_gradients(sample.theta, sample.gradient))
    else:
        kernel, _ = adapt(state.kernel, state.kernel.walkers_at(particles.resampled(size, rng), position), position)
        particles = replace(particles, theta=kernel.target.converted(particles.theta, state.kernel.target))
        if kernel.target is not state.kernel.target:
            particles = replace(particles, log_density=kernel.target.log_density(particles.theta, position))
        fresh = _importance_sample(kernel, particles, position, horizon, rng)
        if fresh:
            return fresh
    return sweep(kernel, kernel.walkers_from(particles, position, rng), position, rng)


def adapt(
    kernel: RejuvenationKernel, walkers: hmc.Walkers, position: Position
) -> tuple[RejuvenationKernel, hmc.Walkers]:
    """Fit the coordinates and the metric to draws from the posterior."""
    better = _recentred(kernel, walkers)
    if better is not kernel:
        walkers = better.walkers_at(better.target.converted(walkers.theta, kernel.target), position)
    return replace(better, metric=better.metric.matching_gradients(walkers.theta, walkers.gradient)), walkers


def _recentred(kernel: RejuvenationKernel, walkers: hmc.Walkers) -> RejuvenationKernel:
    better = kernel.target.reparametrised(walkers.theta, walkers.gradient)
    if better is kernel.target:
        return kernel
    theta = better.converted(walkers.theta, kernel.target)
    spread = theta.std(axis=0)
    return replace(
        kernel, target=better, metric=LocationScale.diagonal(theta.mean(axis=0), np.where(spread > 0, spread, 1.0))
    )


def move(
    kernel: RejuvenationKernel, walkers: hmc.Walkers, position: Position, rng: np.random.Generator
) -> tuple[RejuvenationKernel, hmc.Walkers, np.ndarray]:
    """One HMC transition, after which the step size is tuned. Also returns which walkers moved."""
    gradient = partial(kernel.target.gradient, position=position)
    walkers, moved = hmc.transition(walkers, gradient, kernel.metric, kernel.step_size, rng)
    return replace(kernel, step_size=hmc.tuned(kernel.step_size, moved.mean())), walkers, moved


def sweep(kernel: RejuvenationKernel, walkers: hmc.Walkers, position: Position, rng: np.random.Generator) -> State:
    """Keep several states of each walker as particles, as in waste-free SMC (Dau and Chopin 2022)."""
    first = walkers
    kept = []
    moves = kernel.moves
    for k in range(STATES_KEPT):
        for _ in range((moves + STATES_KEPT - 1 - k) // STATES_KEPT):
            kernel, walkers, _ = move(kernel, walkers, position, rng)
        kept.append(walkers)
    persistence = hmc.persistence(first, walkers)
    mixing = Mixing(moves, max(0.0, float(persistence.max())), int(persistence[:-1].argmax()))
    moves = int(np.clip(moves + max(-1, round(12 * (mixing.memory - TARGET_MEMORY))), STATES_KEPT, MAX_MOVES))
    theta, log_density, _ = (np.concatenate(parts) for parts in zip(*kept))
    return State(
        Particles(theta, log_density, np.zeros(len(theta))),
        position,
        replace(kernel, moves=moves),
        mixing,
        since=position,
    )


def _transported(state: State, rng: np.random.Generator) -> State | None:
    kernel = state.kernel
    old = state.particles
    now = state.position
    if (
        state.since is None
        or not kernel.population.may_be_transported
        or old.theta.shape[1] < MIN_TRANSPORTED_DIMENSIONS
    ):
        return None
    found = transported(kernel.target, old, kernel.metric, state.since, now, rng)
    if found is None:
        return None
    (new, metric) = found
    mixing = state.mixing._replace(moves=0)
    correction = float(log_total(new.log_weights) - log_total(old.log_weights))
    return State(new, now, replace(kernel, metric=metric), mixing, since=now, correction=correction)


def _importance_sample(
    kernel: RejuvenationKernel, old: Particles, position: Position, horizon: int, rng: np.random.Generator
) -> State | None:
    """Draws from the Student t that suits the old particles best, unless they would be inefficient."""
    alive = np.isfinite(old.log_weights)
    theta = old.theta[alive]
    log_density = old.log_density[alive]
    weights = old.weights[alive]
    shapes = [kernel.metric, kernel.metric.matching_moments(theta, weights)]
    # The old particles say how each proposal would fare, and show any mass that it would miss.
    log_ratios = np.concatenate([log_density - shape.log_density(theta, TAILS) for shape in shapes])
    largest = log_ratios.max(axis=1)
    with np.errstate(divide="ignore"):
        mean_weights = largest + np.log(np.exp(log_ratios - largest[:, None]) @ weights + 1e-300)
    best = int(mean_weights.argmin())
    misfit = mean_weights[best] - log_ratios[best] @ weights
    if misfit > MAX_MISFIT:
        return None

    shape = shapes[best // len(TAILS)]
    nu = TAILS[best % len(TAILS)]
    shift = shift_ahead(kernel.target, shape, position, horizon if misfit < MAX_MISFIT_AHEAD else 0)
    shape = replace(shape, centre=shape.centre + shift @ shape.root)
    handicap = np.exp(-shift @ shift)
    theta = (
        shape.centre + even_student_draws(kernel.population.drawn(position.steps), theta.shape[1], nu, rng) @ shape.root
    )
    log_density = kernel.target.log_density(theta, position)
    fresh = Particles(theta, log_density, log_density - shape.log_density(theta, nu))
    log_evidence = log_total(fresh.log_weights) - np.log(len(theta))
    as_seen_by_old = np.exp(min(0.0, log_evidence - mean_weights[best]))
    is_good = min(as_seen_by_old, fresh.efficiency / handicap) >= MIN_PROPOSAL_EFFICIENCY and fresh.efficiency > 0
    return State(fresh, position, kernel, handicap=handicap) if is_good else None
