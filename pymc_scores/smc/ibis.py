"""Follow a posterior as the data arrive, with one cloud of weighted particles.

Running MCMC after each of n steps would be slow. Instead:

1. Each step multiplies the particles' weights by its likelihood.
2. When the effective sample size has fallen too far, `rejuvenation.py` replaces the particles by fresh ones.
3. A step that would be too much at once, such as an outlier, is tempered: the power of its likelihood is raised to 1 in
   stages, with a rejuvenation at each.

Rejuvenations grow rarer as the posterior settles, so the cost is roughly linear in the rows. This is the iterated batch
importance sampling of Chopin (2002). A sequential particle filter method for static models. Biometrika 89, 539–552.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pymc_scores.smc.particles import Position, efficiency, log_total, tempering_step
from pymc_scores.smc.rejuvenation import State, rejuvenate, sweep
from pymc_scores.smc.start import settle

SHARE_KEPT = 0.6  # of the effective sample size, between rejuvenations
SHARE_KEPT_MOVED = 0.45  # of particles made by HMC, of which the next rejuvenation resamples only a quarter
MAX_STAGES = 400  # of tempering within one step
TRIAL_STAGES = 20  # after these we check whether tempering can finish within MAX_STAGES
# The likelihood of up to this many steps is evaluated at once, or of a quarter of those seen if that is more. A filter
# starts anew at each evaluation, so a fixed batch would make a series cost the square of its length.
LONG_BATCH = 256
COLLAPSED = 10  # effective particles, from fewer than which the sampler must settle anew


class ImpossibleStep(Exception):
    """No particle gives the step a positive density."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step


class AbsurdStep(ImpossibleStep):
    """The step moves the posterior so far that tempering would never get there."""


@dataclass(frozen=True)
class Before:
    """The posteriors before each step from `start`: the particles of `state`, with a column of weights for each."""

    start: int
    state: State
    weights: np.ndarray

    @property
    def steps(self) -> range:
        return range(self.start, self.start + self.weights.shape[1])


@dataclass(frozen=True)
class After(Before):
    """The same for the posteriors that include each step."""

    log_predictive: np.ndarray
    stages: int = 0  # rejuvenations spent within the step
    collapsed: bool = False
    correction: float = 0.0  # the part of `log_predictive` that came from transports: see State


def ibis(
    state: State, stop: int, rng: np.random.Generator, share_kept: float = SHARE_KEPT, looks_ahead: bool = False
) -> Iterator[Before | After]:
    """Follow the posterior up to step `stop`, and yield weighted particles before and after every step.

    With a `share_kept` of zero the particles are only ever reweighted. Unless the sampler `looks_ahead`, not even
    their Monte Carlo error depends on later steps.
    """
    rejuvenated = state.position.steps
    batch = 4
    floor = _share(state, share_kept) * state.particles.efficiency
    while (step := state.position.steps) < stop:
        # Reweight by the likelihood of the next steps, for as long as the effective sample size holds up.
        increments = state.kernel.target.increments(state.particles.theta, step, min(stop, step + batch))
        longest = min(max(LONG_BATCH, step // 4), max(4, 2**20 // len(increments)))
        state, before, after = reweight(state, increments, floor)
        yield before
        taken = len(after.steps)
        if taken:
            yield after
        if taken == increments.shape[1]:
            batch = min(2 * batch, longest)
            continue
        # Resample and move, to take in the step at which it would not.
        state, after = temper(state, increments[:, taken], floor, rng, stop * looks_ahead)
        yield after
        # The next rejuvenation should be about as far off as the last one was.
        batch = min(4 + 2 * (step + taken - rejuvenated), longest)
        rejuvenated = step + taken
        at_best = state.particles.efficiency / state.handicap
        floor = _share(state, share_kept) * float(np.clip(at_best, 0.55, 1))


def _share(state: State, most: float) -> float:
    return min(most, SHARE_KEPT_MOVED) if state.since is not None else most


def reweight(state: State, increments: np.ndarray, floor: float) -> tuple[State, Before, After]:
    """Take in the leading columns of `increments` that leave the particles an efficiency of at least `floor`."""
    particles = state.particles
    step = state.position.steps
    gains = np.cumsum(increments, axis=1)
    log_weights = particles.log_weights[:, None] + gains
    with np.errstate(invalid="ignore"):
        largest = log_weights.max(axis=0)
        weights = np.exp(log_weights - largest)
    totals = np.ones(len(weights)) @ weights
    weights /= totals
    taken = int(np.argmin(np.append(efficiency(weights) >= floor, False)))
    before = Before(step, state, np.column_stack([particles.weights, weights[:, : min(taken, len(totals) - 1)]]))
    log_predictive = np.diff((largest + np.log(totals))[:taken], prepend=log_total(particles.log_weights))
    after = After(step, state, weights[:, :taken], log_predictive)
    if taken:
        state = replace(state, particles=particles.reweighted(gains[:, taken - 1]), position=Position(step + taken))
    return state, before, after


def temper(
    state: State, increment: np.ndarray, floor: float, rng: np.random.Generator, horizon: int
) -> tuple[State, After]:
    """Take in the next step by raising the power of its likelihood to 1, rejuvenating at each stage."""
    (step, fraction) = state.position
    log_predictive = 0.0
    stages = 0
    collapsed = False
    powers = list[float]()
    correction = 0.0
    while fraction < 1:
        particles = state.particles
        if not np.isfinite(particles.log_weights + increment).any():
            raise ImpossibleStep(step)
        share = min(0.9, floor / particles.efficiency) if stages == 0 else _share(state, SHARE_KEPT)
        power = tempering_step(particles.log_weights, increment, 1 - fraction, share)
        powers.append(power)
        # From a vague posterior the powers start tiny too, but they grow geometrically.
        if (
            stages >= TRIAL_STAGES
            and power * MAX_STAGES < 1 - fraction
            and sum(powers[-10:]) < 1.5 * sum(powers[-20:-10])
        ):
            raise AbsurdStep(step)
        power = power if stages < MAX_STAGES else 1 - fraction
        heavier = particles.reweighted(power * increment)
        log_predictive += log_total(heavier.log_weights) - log_total(particles.log_weights)
        fraction = 1.0 if power >= 1 - fraction else fraction + power
        state = replace(state, particles=heavier, position=Position(step, fraction))
        if fraction == 1 and stages and heavier.efficiency > 0.75 * state.handicap:
            break
        if heavier.efficiency * len(heavier.theta) < COLLAPSED:
            survivors = state.kernel.walkers_from(heavier, state.position, rng)
            collapsed = True
            kernel, walkers, _ = settle(state.kernel, survivors, state.position, rng)
            state = sweep(kernel, walkers, state.position, rng)
        else:
            state = rejuvenate(state, rng, horizon)
            correction += state.correction
        stages += 1
        if fraction < 1:
            increment = state.kernel.target.increments(state.particles.theta, step, step + 1)[:, 0]
    state = replace(state, position=Position(step + 1))
    weights = state.particles.weights[:, None]
    log_predictives = np.array([log_predictive + correction])
    return state, After(step, state, weights, log_predictives, stages, collapsed, correction)
