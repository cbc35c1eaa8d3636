"""Follow a posterior as the data arrive, with one cloud of weighted particles.

The data arrive in *steps*, each of one row or one group of rows. Running MCMC after each step would be slow. Instead:

1. Each step multiplies the particles' weights by its likelihood. That lowers their *efficiency*, which is the effective
   sample size as a share of their number.
2. When the efficiency has fallen too far, the particles are *rejuvenated*: replaced by fresh ones with more even
   weights, which are either drawn from a proposal or moved by Hamiltonian Monte Carlo (HMC).
3. A step that would be too much at once, such as an outlier, is *tempered*: the power of its likelihood is raised to 1
   in stages, with a rejuvenation at each.

Rejuvenations grow rarer as the posterior settles, so the cost is roughly linear in the rows. This is the iterated batch
importance sampling of Chopin (2002). A sequential particle filter method for static models. Biometrika 89, 539–552.

A `State` holds the `particles`, the `kernel` that moves them, and their `position`: the number of whole steps seen, and
the power that the next one has reached. Particles may be aimed at later posteriors so that they last longer. They then
begin with only a share of the efficiency that they could have, and the state's `handicap` is that share, or else 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pymc_scores.smc.particles import Position, efficiency, log_total, tempering_step
from pymc_scores.smc.rejuvenation import State, rejuvenate, sweep
from pymc_scores.smc.start import settle

SHARE_KEPT = 0.6  # The particles are rejuvenated once their efficiency falls to this share of what it was when fresh.
# HMC keeps four states of each Markov chain, so it resamples only a quarter as many starting points as it makes
# particles. The efficiency of particles that it made may therefore fall further.
SHARE_KEPT_MOVED = 0.45
LEAST_FRESH_EFFICIENCY = 0.55  # Fresh particles count as at least this efficient, so that poor ones are not kept long.

# The likelihood is evaluated for a batch of steps at once, from `SHORT_BATCH` up to `LONG_BATCH` of them, or up to a
# quarter of the steps seen if that is more. The likelihood of a time series runs its filter from the first row at each
# evaluation, so a fixed limit would make a series cost the square of its length.
SHORT_BATCH = 4
LONG_BATCH = 256
MAX_BATCH_ELEMENTS = 2**20  # This limit on particles × steps bounds the memory that a batch takes.

MAX_STAGES = 400  # After this many stages of tempering within one step, the rest of the step is taken at once.
TRIAL_STAGES = 20  # After this many, we start to check whether tempering can finish within `MAX_STAGES`.
LEAST_GROWTH = 1.5  # Tiny powers may yet get there if they grow by this factor over half of `TRIAL_STAGES`.
MOST_KEPT_AT_FIRST = 0.9  # The first stage aims to keep no more than this share of the efficiency, so that it advances.
STILL_FRESH = 0.75  # If the last of several stages leaves this efficiency, it needs no rejuvenation.
COLLAPSED = 10  # Below this effective sample size, the particles need a new burn-in and not just a few moves.


class ImpossibleStep(Exception):
    """No particle gives the step a positive density."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step


class AbsurdStep(ImpossibleStep):
    """The step moves the posterior so far that tempering would never get there."""


@dataclass(frozen=True)
class Before:
    """The posterior just before each of several consecutive steps, as one set of particles with several weightings."""

    start: int  # the first of the steps
    state: State  # It holds the particles.
    weights: np.ndarray  # (particles, steps), and each column adds up to 1

    @property
    def steps(self) -> range:
        return range(self.start, self.start + self.weights.shape[1])


@dataclass(frozen=True)
class After(Before):
    """The posterior just after each of several consecutive steps. The last three fields describe a tempered step."""

    log_predictive: np.ndarray  # the log density of each step's data, given the earlier steps
    stages: int = 0  # the number of rejuvenations within the step
    collapsed: bool = False  # whether the effective sample size fell below `COLLAPSED`
    # A rejuvenation that shifts and scales the particles changes their total weight, which corrects the error of the
    # earlier log predictive densities. This is that part of `log_predictive`.
    correction: float = 0.0


def ibis(
    state: State, stop: int, rng: np.random.Generator, share_kept: float = SHARE_KEPT, looks_ahead: bool = False
) -> Iterator[Before | After]:
    """Follow the posterior from `state` up to step `stop`, and yield the weighted particles before and after each step.

    With a `share_kept` of zero the particles are only ever reweighted. If the sampler `looks_ahead`, it reads later
    steps to place its proposals where they will last. Otherwise not even the Monte Carlo error depends on later steps.
    """
    horizon = stop if looks_ahead else 0
    last_tempered_step = state.position.steps
    batch = SHORT_BATCH
    floor = _share_to_keep(state, share_kept) * state.particles.efficiency  # the lowest efficiency that is allowed
    while state.position.steps < stop:
        # Reweight by the likelihood of the next steps, for as long as the efficiency holds up.
        step = state.position.steps
        increments = state.kernel.target.increments(state.particles.theta, step, min(stop, step + batch))
        longest = _longest_batch(step, n_particles=len(increments))
        state, before, after = reweight(state, increments, floor)
        yield before
        taken = len(after.steps)
        if taken:
            yield after
        if taken == increments.shape[1]:
            batch = min(2 * batch, longest)
            continue

        # The next step would take the efficiency below the floor, so it needs at least one rejuvenation.
        tempered_step = step + taken
        state, after = temper(state, increments[:, taken], floor, rng, horizon)
        yield after
        # The new particles should last about as long as the old ones did, so twice that is a batch that covers them.
        batch = min(SHORT_BATCH + 2 * (tempered_step - last_tempered_step), longest)
        last_tempered_step = tempered_step
        # Particles that were aimed at later posteriors gain efficiency as those arrive, up to this.
        best_efficiency = state.particles.efficiency / state.handicap
        floor = _share_to_keep(state, share_kept) * float(np.clip(best_efficiency, LEAST_FRESH_EFFICIENCY, 1))


def _share_to_keep(state: State, most: float) -> float:
    """The share of their efficiency that these particles must keep, which is at most `most`."""
    were_made_by_hmc = state.since is not None  # Only HMC's particles record when their weights were last evened out.
    return min(most, SHARE_KEPT_MOVED) if were_made_by_hmc else most


def _longest_batch(steps_seen: int, n_particles: int) -> int:
    """The most steps whose likelihood may be evaluated at once."""
    fits_in_memory = max(SHORT_BATCH, MAX_BATCH_ELEMENTS // n_particles)
    return min(max(LONG_BATCH, steps_seen // 4), fits_in_memory)


def reweight(state: State, increments: np.ndarray, floor: float) -> tuple[State, Before, After]:
    """Weight the particles by one step after another, and stop before their efficiency falls below `floor`.

    `increments` holds the log likelihoods of the next steps, as (particles, steps). Returns the new state, and the
    posteriors before and after the steps taken. Those before also include the step that was refused, if one was.
    """
    particles = state.particles
    step = state.position.steps
    n_offered = increments.shape[1]
    cumulative = np.cumsum(increments, axis=1)
    log_weights = particles.log_weights[:, None] + cumulative
    with np.errstate(invalid="ignore"):
        largest = log_weights.max(axis=0)
        weights = np.exp(log_weights - largest)
    totals = np.ones(len(weights)) @ weights
    weights /= totals

    is_efficient = efficiency(weights) >= floor
    taken = int(np.argmin(np.append(is_efficient, False)))  # This is the index of the first False.
    weights_before = np.column_stack([particles.weights, weights[:, : min(taken, n_offered - 1)]])
    before = Before(step, state, weights_before)
    # A step's predictive density is the factor by which it changes the total weight.
    log_totals = largest + np.log(totals)
    log_predictive = np.diff(log_totals[:taken], prepend=log_total(particles.log_weights))
    after = After(step, state, weights[:, :taken], log_predictive)
    if taken:
        state = replace(
            state, particles=particles.reweighted(cumulative[:, taken - 1]), position=Position(step + taken)
        )
    return state, before, after


def temper(
    state: State, increment: np.ndarray, floor: float, rng: np.random.Generator, horizon: int
) -> tuple[State, After]:
    """Take in the next step by raising the power of its likelihood to 1 in stages, with a rejuvenation at each.

    `increment` is that step's log likelihood at each particle. The first stage lets the efficiency fall to about
    `floor`. A rejuvenation may read the steps before `horizon` to place its proposal.
    """
    step, fraction = state.position
    log_predictive = 0.0
    correction = 0.0
    stages = 0
    collapsed = False
    powers: list[float] = []  # what each stage has added to the power
    while fraction < 1:
        particles = state.particles
        if not np.isfinite(particles.log_weights + increment).any():
            raise ImpossibleStep(step)
        if stages == 0:
            share = min(MOST_KEPT_AT_FIRST, floor / particles.efficiency)
        else:
            share = _share_to_keep(state, SHARE_KEPT)
        remaining = 1 - fraction
        power = tempering_step(particles.log_weights, increment, most=remaining, share=share)
        powers.append(power)
        if stages >= TRIAL_STAGES and _has_stalled(powers, remaining):
            raise AbsurdStep(step)
        if stages >= MAX_STAGES:
            power = remaining

        reweighted = particles.reweighted(power * increment)
        log_predictive += log_total(reweighted.log_weights) - log_total(particles.log_weights)
        fraction = 1.0 if power >= remaining else fraction + power
        state = replace(state, particles=reweighted, position=Position(step, fraction))
        if fraction == 1 and stages > 0 and reweighted.efficiency > STILL_FRESH * state.handicap:
            break

        if reweighted.efficiency * len(reweighted.theta) < COLLAPSED:
            collapsed = True
            state = _burnt_in_again(state, rng)
        else:
            state = rejuvenate(state, rng, horizon)
            correction += state.correction
        stages += 1
        if fraction < 1:
            increment = state.kernel.target.increments(state.particles.theta, step, step + 1)[:, 0]

    state = replace(state, position=Position(step + 1))
    after = After(
        start=step,
        state=state,
        weights=state.particles.weights[:, None],
        log_predictive=np.array([log_predictive + correction]),
        stages=stages,
        collapsed=collapsed,
        correction=correction,
    )
    return state, after


def _has_stalled(powers: list[float], remaining: float) -> bool:
    """Whether the stages add too little to the power to cover what is `remaining`, and are not speeding up.

    From a vague posterior the powers start tiny too, but they grow geometrically.
    """
    half = TRIAL_STAGES // 2
    is_too_slow = powers[-1] * MAX_STAGES < remaining
    return is_too_slow and sum(powers[-half:]) < LEAST_GROWTH * sum(powers[-2 * half : -half])


def _burnt_in_again(state: State, rng: np.random.Generator) -> State:
    """New particles from Markov chains that start at the few old ones with any weight, and run until they settle."""
    survivors = state.kernel.walkers_from(state.particles, state.position, rng)
    kernel, walkers, _ = settle(state.kernel, survivors, state.position, rng)
    return sweep(kernel, walkers, state.position, rng)
