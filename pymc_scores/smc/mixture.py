"""One importance sample for all the posteriors of a run, where they have several modes.

Particles cannot cross between modes, and resampling loses a mode that is small now and large later. A proposal that
covers every posterior from the start needs neither. It is built by adding Student t components where the weights
are largest, as in incremental mixture importance sampling (Raftery and Bao 2010).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Self

import numpy as np

from pymc_scores.smc.laplace import coordinate_scales, curvature, student_draws
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.modes import Modes, checkpoints
from pymc_scores.smc.particles import Particles, Position, Target, normalised
from pymc_scores.smc.population import Population
from pymc_scores.smc.rejuvenation import RejuvenationKernel, State

MAX_DIMENSIONS = 12
TAILS = 5.0
DRAWS_EACH = 192  # from each component, while the proposal is built
MAX_COMPONENTS = 260
WANTED_ESS, MIN_ESS = 500, 120  # of the worst posterior in that sample
MAX_PARTICLES = 2**15


@dataclass(frozen=True)
class Mixture:
    components: list[LocationScale]
    shares: np.ndarray
    efficiency: float  # for the posterior that it suits least

    def state(self, target: Target, position: Position, ess: int, rng: np.random.Generator) -> State:
        """Particles that should keep an effective sample size of `ess` to the end."""
        counts = rng.multinomial(int(np.clip(ess / self.efficiency, 1024, MAX_PARTICLES)), self.shares)
        theta = np.concatenate([_draws(shape, count, rng) for shape, count in zip(self.components, counts)])
        log_density = target.log_density(theta, position)
        particles = Particles(theta, log_density, log_density - _log_density(self.components, self.shares, theta))
        return State(
            particles, position, RejuvenationKernel(target, self.components[0], Population(len(theta), theta.shape[1]))
        )


def fit_mixture(target: Target, found: list[Modes], prior: LocationScale, rng: np.random.Generator) -> Mixture | None:
    """A proposal for the posteriors from the first of the modes' times to the last, or None if none will do."""
    if len(prior.centre) > MAX_DIMENSIONS:
        return None
    times = checkpoints(found[0].steps, found[-1].steps, 1.08)
    pool = _Pool(target, times, np.empty((0, len(prior.centre))), np.empty((0, len(times))), np.empty(0))
    components, counts = list[LocationScale](), list[int]()
    new = [
        shape
        for modes in found
        for shape, log_mass in modes.guesses
        if log_mass > max(m for _, m in modes.guesses) - 25
    ]
    new, sizes = [prior, *new], [8 * DRAWS_EACH] + [DRAWS_EACH] * len(new)
    while True:
        pool = pool.extended(components, counts, new, sizes, rng)
        components, counts = components + new, counts + sizes
        weights = normalised((pool.log_posteriors - pool.log_proposal[:, None]).T)
        ess = 1 / np.einsum("ti,ti->t", weights, weights)
        if ess.min() >= WANTED_ESS or len(components) >= MAX_COMPONENTS:
            break
        # Serve the worst posteriors, at the draws that carry the most weight for them.
        worst = [t for t in np.argsort(ess)[:8] if ess[t] < WANTED_ESS]
        picks = {int(weights[t].argmax()): t for t in worst} | {
            int(rng.choice(len(pool.theta), p=normalised(2 * np.log(weights[t] + 1e-300)))): t for t in worst
        }
        new = [_local(target, Position(times[t]), pool.theta[i]) for i, t in picks.items()]
        sizes = [DRAWS_EACH] * len(new)
    if not ess.min() >= MIN_ESS:
        return None
    return Mixture(components, np.divide(counts, sum(counts)), float(ess.min() / sum(counts)))


@dataclass(frozen=True)
class _Pool:
    """The draws so far. `log_proposal` is the log of the sum of each component's density times its count."""

    target: Target
    times: list[int]
    theta: np.ndarray
    log_posteriors: np.ndarray  # a column for each time
    log_proposal: np.ndarray

    def extended(
        self,
        old: list[LocationScale],
        counts: list[int],
        new: list[LocationScale],
        sizes: list[int],
        rng: np.random.Generator,
    ) -> Self:
        fresh = np.concatenate([_draws(shape, size, rng) for shape, size in zip(new, sizes)])
        gains = [self.target.log_density(fresh, Position(self.times[0]))]
        gains += [self.target.increments(fresh, a, b).sum(axis=1) for a, b in pairwise(self.times)]
        theta = np.concatenate([self.theta, fresh])
        before = np.concatenate([self.log_proposal, _log_density(old, counts, fresh)])
        return replace(
            self,
            theta=theta,
            log_posteriors=np.concatenate([self.log_posteriors, np.cumsum(gains, axis=0).T]),
            log_proposal=np.logaddexp(before, _log_density(new, sizes, theta)),
        )


def _local(target: Target, position: Position, point: np.ndarray) -> LocationScale:
    """A component at the point, as wide as the curvature there allows."""
    scales = coordinate_scales(partial(target.log_density, position=position), point)
    shape = LocationScale.diagonal(point, scales)
    local = curvature(partial(target.gradient, position=position), shape)
    if local is None:
        return shape
    _, curvatures, axes = local
    # Where the density is flat, the posterior's own extent is unknown: stay within a few conditional widths.
    return shape.reshaped(np.zeros(len(point)), axes / np.maximum(curvatures, 0.03) @ axes.T)


def _draws(shape: LocationScale, count: int, rng: np.random.Generator) -> np.ndarray:
    return shape.centre + student_draws(rng, count, len(shape.centre), TAILS) @ shape.root


def _log_density(
    components: list[LocationScale], weights: Sequence[float] | np.ndarray, theta: np.ndarray
) -> np.ndarray:
    terms = (np.log(weight) + shape.log_density(theta, TAILS) for shape, weight in zip(components, weights))
    return reduce(np.logaddexp, terms, np.full(len(theta), -np.inf))
