"""One importance sample for all the posteriors of a run, where they have several modes.

Particles cannot cross between modes, and resampling loses a mode that is small now and large later. A proposal that
covers every posterior from the start needs neither. It is built by adding Student t components where the weights
are largest, as in incremental mixture importance sampling (Raftery and Bao 2010).
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from pymc_scores.smc.laplace import coordinate_scales, curvature
from pymc_scores.smc.location_scale import LocationScale, StudentMixture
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
    proposal: StudentMixture
    efficiency: float  # for the posterior that it suits least

    def state(self, target: Target, position: Position, ess: int, rng: np.random.Generator) -> State:
        """Particles that should keep an effective sample size of `ess` to the end."""
        counts = rng.multinomial(int(np.clip(ess / self.efficiency, 1024, MAX_PARTICLES)), self.proposal.weights)
        theta = self.proposal.draws(counts, rng)
        log_density = target.log_density(theta, position)
        particles = Particles(theta, log_density, log_density - self.proposal.log_density(theta))
        return State(
            particles,
            position,
            RejuvenationKernel(target, self.proposal.shapes[0], Population(len(theta), theta.shape[1])),
        )


@dataclass(frozen=True)
class Multimodality:
    """Empty for a posterior with one mode."""

    modes: list[Modes] = field(default_factory=list)  # at the times when there are several
    mixture: Mixture | None = None


def fit_mixture(target: Target, found: list[Modes], prior: LocationScale, rng: np.random.Generator) -> Mixture | None:
    """A proposal for the posteriors from the first of the modes' times to the last, or None if none will do."""
    if len(prior.centre) > MAX_DIMENSIONS:
        return None
    times = checkpoints(found[0].steps, found[-1].steps, 1.08)
    # The draws so far, their log posterior at each time, and the log of Σ each component's count × its density.
    theta = np.empty((0, len(prior.centre)))
    log_posteriors = np.empty((0, len(times)))
    log_proposal = np.empty(0)
    components = list[LocationScale]()
    counts = list[int]()
    new = [
        shape
        for modes in found
        for shape, log_mass in modes.guesses
        if log_mass > max(m for _, m in modes.guesses) - 25
    ]
    new, sizes = [prior, *new], [8 * DRAWS_EACH] + [DRAWS_EACH] * len(new)
    while True:
        added = StudentMixture(new, sizes, TAILS)
        fresh = added.draws(sizes, rng)
        gains = [target.log_density(fresh, Position(times[0]))]
        gains += [target.increments(fresh, a, b).sum(axis=1) for a, b in pairwise(times)]
        theta = np.vstack([theta, fresh])
        log_posteriors = np.vstack([log_posteriors, np.cumsum(gains, axis=0).T])
        before = np.concatenate([log_proposal, StudentMixture(components, counts, TAILS).log_density(fresh)])
        log_proposal = np.logaddexp(before, added.log_density(theta))
        components = components + new
        counts = counts + sizes
        weights = normalised((log_posteriors - log_proposal[:, None]).T)
        ess = 1 / np.einsum("ti,ti->t", weights, weights)
        if ess.min() >= WANTED_ESS or len(components) >= MAX_COMPONENTS:
            break
        # Serve the worst posteriors, at the draws that carry the most weight for them.
        worst = [t for t in np.argsort(ess)[:8] if ess[t] < WANTED_ESS]
        picks = {int(weights[t].argmax()): t for t in worst} | {
            int(rng.choice(len(theta), p=normalised(2 * np.log(weights[t] + 1e-300)))): t for t in worst
        }
        new = [_local(target, Position(times[t]), theta[i]) for i, t in picks.items()]
        sizes = [DRAWS_EACH] * len(new)
    if not ess.min() >= MIN_ESS:
        return None
    return Mixture(StudentMixture(components, np.divide(counts, sum(counts)), TAILS), float(ess.min() / sum(counts)))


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
