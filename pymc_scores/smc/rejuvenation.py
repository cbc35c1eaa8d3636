"""Replace particles whose weights have grown uneven by fresh ones for the same posterior, in the cheapest way.

1. If a fitted Student t is close to the posterior, we draw afresh from it, with importance weights. It may be centred
   among the posteriors of the next steps of the data, so that its draws last longer.
2. Otherwise we resample, and move by Hamiltonian Monte Carlo (HMC). Each resampled particle starts a short Markov
   chain, called a *walker*, and several of its states are kept.
3. Particles that HMC made are dear. So if there are many parameters, we first try to *transport* them: to shift and
   scale them along the few directions on which the new rows bear, and reweight them for that map.

A *position* says how much of the data the posterior has seen. The *metric* is an estimate of its location and
covariance. The *efficiency* of particles is their effective sample size, as a share of their number. The *target*
is the model's log posterior at any position, in one choice of coordinates. Its method `converted` takes points from
another target's coordinates to its own.
"""

import math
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

STATES_KEPT = 4  # This many states of each walker become particles.
TARGET_MEMORY = 0.18  # The number of moves is tuned to leave this correlation between a walker's first and last states.
MOVES_PER_MEMORY = 12  # It changes by this multiple of the excess over that correlation, but falls by 1 at most.

# The metric is fitted to this many resampled particles for each parameter, and to `FEWEST_FITTED` at least.
FITTED_PER_PARAMETER = 8
FEWEST_FITTED = 32
ENOUGH_TO_CHOOSE_COORDINATES = 96  # With many parameters, only this many are used to choose the coordinates.

MAX_PROPOSED_DIMENSIONS = 48  # With more parameters than this, no Student t is tried.
MIN_TRANSPORTED_DIMENSIONS = 12  # With fewer, draws from a Student t soon serve, and have more even weights.
TAILS = np.array([300.0, 60.0, 20.0, 8.0, 4.0])  # These degrees of freedom are tried for a Student t.
MIN_PROPOSAL_EFFICIENCY = 0.55  # Less efficient draws from it are thrown away, and HMC is used.
MAX_MISFIT = 0.6  # A Student t whose divergence from the posterior exceeds this is not even drawn from.
MAX_MISFIT_AHEAD = 0.15  # One whose divergence reaches this has no efficiency to spare for later posteriors.
TINY = 1e-300  # This keeps the log of a sum finite if all its terms underflow.


@dataclass(frozen=True)
class RejuvenationKernel:
    """The model in the coordinates that the particles have at present, and the tuning of the HMC moves on it."""

    target: Target
    metric: LocationScale
    population: Population  # It says how many particles to make, and the most moves that a walker may make.
    step_size: float = 0.7  # This is only the first step size of HMC, which each move then tunes.
    # The moves of each walker in one rejuvenation. We begin with twice the fewest, since the first posteriors are the
    # hardest to sample, and add the largest terms to a score.
    moves: int = 2 * STATES_KEPT

    def walkers_at(self, theta: np.ndarray, position: Position) -> hmc.Walkers:
        """Walkers at these points, with the log density and its gradient at each."""
        return hmc.Walkers(theta, *self.target.gradient(theta, position))

    def walkers_from(self, particles: Particles, position: Position, rng: np.random.Generator) -> hmc.Walkers:
        """Walkers resampled from the particles, enough of them for their kept states to make a new population."""
        count = math.ceil(self.population.moved(position.steps) / STATES_KEPT)
        return self.walkers_at(particles.resampled(count, rng), position)


class Mixing(NamedTuple):
    """How well the walkers of the last rejuvenation forgot where they began."""

    moves: int = 0  # the number of HMC moves that each made
    memory: float = 0.0  # the largest rank correlation between their first and last states, in excess of chance
    stickiest: int = 0  # the index of the parameter with the largest such correlation


@dataclass(frozen=True)
class State:
    """All that the sampler carries from one step of the data to the next."""

    particles: Particles
    position: Position
    kernel: RejuvenationKernel
    mixing: Mixing = field(default_factory=Mixing)
    # Particles that were aimed at later posteriors begin with only this share of the efficiency that they could have.
    handicap: float = 1.0
    # If HMC made the particles, this is the position at which their weights were last evened out. Otherwise it is None.
    since: Position | None = None
    # If the particles were just transported, this is the change in their log total weight. Adding it to the log
    # marginal likelihood cancels error from the earlier steps. It is added to the present step's log predictive
    # density, which can therefore carry a little of its neighbours' Monte Carlo error.
    correction: float = 0.0


def rejuvenate(state: State, rng: np.random.Generator, horizon: int = 0) -> State:
    """The state with fresh particles: transported if possible, or else drawn from a Student t, or else moved by HMC.

    A draw from a Student t costs one evaluation of the density, and no gradient. The steps before `horizon` may be read
    to choose its centre.
    """
    count, d = state.particles.theta.shape
    if d == 0:
        return state
    moved = _transported(state, rng)
    if moved:
        return moved
    n_fitted = min(count, max(FEWEST_FITTED, FITTED_PER_PARAMETER * d))
    if d > MAX_PROPOSED_DIMENSIONS:
        kernel, particles = _refitted_for_hmc(state, n_fitted, rng)
    else:
        kernel, particles = _refitted(state, n_fitted, rng)
        fresh = _importance_sample(kernel, particles, state.position, horizon, rng)
        if fresh:
            return fresh
    return sweep(kernel, kernel.walkers_from(particles, state.position, rng), state.position, rng)


def _refitted(state: State, n_fitted: int, rng: np.random.Generator) -> tuple[RejuvenationKernel, Particles]:
    """The kernel with its coordinates and metric fitted to `n_fitted` particles, and all of them in its coordinates."""
    position = state.position
    sample = state.kernel.walkers_at(state.particles.resampled(n_fitted, rng), position)
    kernel, _ = adapt(state.kernel, sample, position)
    particles = replace(state.particles, theta=kernel.target.converted(state.particles.theta, state.kernel.target))
    if kernel.target is not state.kernel.target:
        particles = replace(particles, log_density=kernel.target.log_density(particles.theta, position))
    return kernel, particles


def _refitted_for_hmc(state: State, n_fitted: int, rng: np.random.Generator) -> tuple[RejuvenationKernel, Particles]:
    """A refitted kernel and the particles in its coordinates, with less work than `_refitted` for many parameters.

    Gradients then take most of the time, so a small sample chooses the coordinates. The particles are only going to be
    resampled, so their log densities are not brought up to date.
    """
    position = state.position
    small_sample = state.kernel.walkers_at(state.particles.resampled(ENOUGH_TO_CHOOSE_COORDINATES, rng), position)
    kernel = _in_better_coordinates(state.kernel, small_sample)
    particles = replace(state.particles, theta=kernel.target.converted(state.particles.theta, state.kernel.target))
    sample = kernel.walkers_at(particles.resampled(n_fitted, rng), position)
    return replace(kernel, metric=kernel.metric.matching_gradients(sample.theta, sample.gradient)), particles


def adapt(
    kernel: RejuvenationKernel, walkers: hmc.Walkers, position: Position
) -> tuple[RejuvenationKernel, hmc.Walkers]:
    """The kernel with its coordinates and its metric fitted to the walkers, and the walkers in those coordinates."""
    better = _in_better_coordinates(kernel, walkers)
    if better is not kernel:
        walkers = better.walkers_at(better.target.converted(walkers.theta, kernel.target), position)
    return replace(better, metric=better.metric.matching_gradients(walkers.theta, walkers.gradient)), walkers


def _in_better_coordinates(kernel: RejuvenationKernel, walkers: hmc.Walkers) -> RejuvenationKernel:
    """The kernel in the coordinates that suit the walkers, such as centred or non-centred group effects.

    If the coordinates change, the metric starts again as a diagonal one. If not, the very same kernel is returned.
    """
    better = kernel.target.reparametrised(walkers.theta, walkers.gradient)
    if better is kernel.target:
        return kernel
    theta = better.converted(walkers.theta, kernel.target)
    spread = theta.std(axis=0)
    metric = LocationScale.diagonal(theta.mean(axis=0), np.where(spread > 0, spread, 1.0))
    return replace(kernel, target=better, metric=metric)


def move(
    kernel: RejuvenationKernel, walkers: hmc.Walkers, position: Position, rng: np.random.Generator
) -> tuple[RejuvenationKernel, hmc.Walkers, np.ndarray]:
    """Make one HMC move. Returns the kernel with its step size tuned, the walkers, and a mask of those that moved."""
    gradient = partial(kernel.target.gradient, position=position)
    gradient_alone = partial(kernel.target.gradient_alone, position=position)
    walkers, moved = hmc.transition(walkers, gradient, kernel.metric, kernel.step_size, rng, gradient_alone)
    return replace(kernel, step_size=hmc.tuned(kernel.step_size, moved.mean())), walkers, moved


def sweep(kernel: RejuvenationKernel, walkers: hmc.Walkers, position: Position, rng: np.random.Generator) -> State:
    """Move the walkers several times, and keep `STATES_KEPT` states of each as particles of equal weight.

    Keeping more than the last state is the idea of waste-free sequential Monte Carlo (Dau and Chopin 2022).
    """
    first = walkers
    kept = []
    for k in range(STATES_KEPT):
        # The moves are shared out evenly among the kept states, and the earlier ones get any that are left over.
        for _ in range(math.ceil((kernel.moves - k) / STATES_KEPT)):
            kernel, walkers, _ = move(kernel, walkers, position, rng)
        kept.append(walkers)

    persistence = hmc.persistence(first, walkers)  # Its last entry is for the log density, and not for a parameter.
    mixing = Mixing(kernel.moves, memory=max(0.0, float(persistence.max())), stickiest=int(persistence[:-1].argmax()))
    further_moves = max(-1, round(MOVES_PER_MEMORY * (mixing.memory - TARGET_MEMORY)))
    next_moves = int(np.clip(kernel.moves + further_moves, STATES_KEPT, kernel.population.max_moves))

    theta = np.concatenate([state.theta for state in kept])
    log_density = np.concatenate([state.log_density for state in kept])
    particles = Particles(theta, log_density, log_weights=np.zeros(len(theta)))
    return State(particles, position, replace(kernel, moves=next_moves), mixing, since=position)


def _transported(state: State, rng: np.random.Generator) -> State | None:
    """The state with its particles shifted and scaled, or None if that is not allowed or does not even the weights."""
    kernel = state.kernel
    old = state.particles
    now = state.position
    has_few_parameters = old.theta.shape[1] < MIN_TRANSPORTED_DIMENSIONS
    if state.since is None or not kernel.population.may_be_transported or has_few_parameters:
        return None
    found = transported(kernel.target, old, kernel.metric, state.since, now, rng)
    if found is None:
        return None
    new, metric = found
    mixing = state.mixing._replace(moves=0)
    correction = float(log_total(new.log_weights) - log_total(old.log_weights))
    return State(new, now, replace(kernel, metric=metric), mixing, since=now, correction=correction)


class _StudentFit(NamedTuple):
    """A Student t proposal, and how it fares on the old particles. Below, r is the unnormalised posterior over it."""

    shape: LocationScale
    nu: float
    log_mean_ratio: float  # log E[r], where E is the posterior mean
    misfit: float  # log E[r] − E[log r], which is zero only if the proposal is the posterior


def _best_student(metric: LocationScale, old: Particles) -> _StudentFit:
    """The Student t that promises the most even weights, among two shapes and several degrees of freedom.

    The efficiency of a proposal is the posterior's mass divided by E[r], so the best has the least E[r]. The old
    particles estimate that without any new evaluation, and they show any region that a proposal would miss.
    """
    is_alive = np.isfinite(old.log_weights)
    theta = old.theta[is_alive]
    log_density = old.log_density[is_alive]
    weights = old.weights[is_alive]
    shapes = [metric, metric.matching_moments(theta, weights)]
    # There is a row for each pair of a shape and degrees of freedom.
    log_ratios = np.concatenate([log_density - shape.log_density(theta, TAILS) for shape in shapes])
    largest = log_ratios.max(axis=1)
    with np.errstate(divide="ignore"):
        log_mean_ratios = largest + np.log(np.exp(log_ratios - largest[:, None]) @ weights + TINY)
    best = int(log_mean_ratios.argmin())
    best_shape, best_tail = divmod(best, len(TAILS))
    misfit = log_mean_ratios[best] - log_ratios[best] @ weights
    return _StudentFit(shapes[best_shape], TAILS[best_tail], log_mean_ratios[best], misfit)


def _importance_sample(
    kernel: RejuvenationKernel, old: Particles, position: Position, horizon: int, rng: np.random.Generator
) -> State | None:
    """A state with draws from the Student t that suits the old particles best, or None if they are inefficient."""
    fit = _best_student(kernel.metric, old)
    if fit.misfit > MAX_MISFIT:
        return None

    # The centre is moved towards the next posteriors, by a `shift` in standardised coordinates. A horizon of 0 leaves
    # it in place. Draws from a standard Normal that is shifted so have the efficiency exp(−|shift|²) for the original.
    shift = shift_ahead(kernel.target, fit.shape, position, horizon if fit.misfit < MAX_MISFIT_AHEAD else 0)
    shape = replace(fit.shape, centre=fit.shape.centre + shift @ fit.shape.root)
    handicap = np.exp(-shift @ shift)
    count = kernel.population.drawn(position.steps)
    theta = shape.centre + even_student_draws(count, len(shape.centre), fit.nu, rng) @ shape.root
    log_density = kernel.target.log_density(theta, position)
    fresh = Particles(theta, log_density, log_weights=log_density - shape.log_density(theta, fit.nu))

    # Draws that miss a part of the posterior can still have even weights, so the old particles must agree with them.
    log_mass = log_total(fresh.log_weights) - np.log(len(theta))
    efficiency_by_old = np.exp(min(0.0, log_mass - fit.log_mean_ratio))
    is_good = min(efficiency_by_old, fresh.efficiency / handicap) >= MIN_PROPOSAL_EFFICIENCY and fresh.efficiency > 0
    return State(fresh, position, kernel, handicap=handicap) if is_good else None
