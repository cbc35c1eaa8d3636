"""One importance sample that serves every posterior along the way through the data, where they have several modes.

The data arrive in steps, each of one row or one group of rows, and a *time* is a number of steps seen. The usual
sampler resamples and moves its particles as it goes. But particles cannot cross between modes, and resampling loses a
mode that is small now and large later. A proposal that covers the posteriors at all times needs neither: its draws are
only ever reweighted. It is built by adding Student t components where the weights are largest, as in incremental
mixture importance sampling (Raftery and Bao 2010). ESS stands for effective sample size.

The `Target` evaluates the posterior at a `Position`, which here is just a time. A `Modes` holds the modes at one time
(its `steps`) as `guesses`, each a location and scale with its log mass. `normalised` turns log weights into weights
that add up to 1 along the last axis.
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

MAX_DIMENSIONS = 12  # No mixture is tried for more parameters than this.
TAILS = 5.0  # These are the degrees of freedom of every component.
TIME_RATIO = 1.08  # The proposal is judged at times that grow by about this factor.
FAINT_MODE = 25  # A mode gets no component if its log mass is this far below the largest at its time.
DRAWS_EACH = 192  # While the proposal is built, each component gives this many draws,
DRAWS_FROM_PRIOR = 8 * DRAWS_EACH  # except the broad one that stands for the prior.
WANTED_ESS = 500  # Components are added until those draws have this ESS at every time,
MAX_COMPONENTS = 260  # or until there are this many.
MIN_ESS = 120  # If the ESS at some time is then below this, the proposal is not used.
WORST_TIMES = 8  # Each round adds components for up to this many of the times with the lowest ESS.
LEAST_CURVATURE = 0.03  # This keeps a new component within about six conditional standard deviations in any direction.
TINY = 1e-300  # This keeps the log of a zero weight finite.

# These bound the size of the sample that is finally drawn.
MIN_PARTICLES = 1024
MAX_PARTICLES = 2**15


@dataclass(frozen=True)
class Mixture:
    """An importance proposal that covers the posteriors at all times."""

    proposal: StudentMixture
    efficiency: float  # the ESS as a share of the draws, at the time when it is lowest

    def state(self, target: Target, position: Position, ess: int, rng: np.random.Generator) -> State:
        """The sampler's first state, at `position`, with enough draws to keep an ESS of `ess` to the end."""
        count = int(np.clip(ess / self.efficiency, MIN_PARTICLES, MAX_PARTICLES))
        theta = self.proposal.draws(rng.multinomial(count, self.proposal.weights), rng)
        log_density = target.log_density(theta, position)
        particles = Particles(theta, log_density, log_weights=log_density - self.proposal.log_density(theta))
        # A state needs a kernel to hold its target, although these particles are not meant to be moved.
        kernel = RejuvenationKernel(target, self.proposal.shapes[0], Population(count, dimension=theta.shape[1]))
        return State(particles, position, kernel)


@dataclass(frozen=True)
class Multimodality:
    """What a search for modes found. With its default values, it says that the posterior always has one mode."""

    modes: list[Modes] = field(default_factory=list)  # the modes at each searched time that has several
    mixture: Mixture | None = None  # a proposal that covers them, if one could be built


def fit_mixture(target: Target, found: list[Modes], prior: LocationScale, rng: np.random.Generator) -> Mixture | None:
    """A proposal for all the posteriors between the first and the last time in `found`, or None if none will do.

    It begins with a component for each mode that was `found`, and one with the location and scale of the `prior`. Each
    round draws from the newest components, weights all the draws so far for each time, and adds components for the
    times that are served worst. A component's share of the proposal is its share of those draws.
    """
    d = len(prior.centre)
    if d > MAX_DIMENSIONS:
        return None
    times = checkpoints(found[0].steps, found[-1].steps, ratio=TIME_RATIO)
    components: list[LocationScale] = []
    counts: list[int] = []  # the number of draws from each component
    theta = np.empty((0, d))  # all the draws so far
    log_posteriors = np.empty((0, len(times)))  # their log posterior at each time
    log_proposal = np.empty(0)  # at each draw, the log of the sum over the components of count × density

    at_modes = _shapes_of_modes(found)
    new_components = [prior, *at_modes]
    new_counts = [DRAWS_FROM_PRIOR] + [DRAWS_EACH] * len(at_modes)
    while True:
        old_part = StudentMixture(components, counts, TAILS)
        new_part = StudentMixture(new_components, new_counts, TAILS)
        fresh = new_part.draws(new_counts, rng)
        theta = np.vstack([theta, fresh])
        log_posteriors = np.vstack([log_posteriors, _log_posteriors(target, fresh, times)])
        log_old_part = np.concatenate([log_proposal, old_part.log_density(fresh)])
        log_proposal = np.logaddexp(log_old_part, new_part.log_density(theta))
        components = components + new_components
        counts = counts + new_counts

        weights = normalised((log_posteriors - log_proposal[:, None]).T)  # (times, draws)
        ess = 1 / np.einsum("ti,ti->t", weights, weights)
        if ess.min() >= WANTED_ESS or len(components) >= MAX_COMPONENTS:
            break
        picks = _heavy_draws(weights, ess, rng)
        new_components = [_component_at(target, Position(times[t]), theta[i]) for i, t in picks.items()]
        new_counts = [DRAWS_EACH] * len(new_components)

    if not ess.min() >= MIN_ESS:  # Written so, the test also refuses NaN.
        return None
    proposal = StudentMixture(components, np.divide(counts, sum(counts)), TAILS)
    return Mixture(proposal, efficiency=float(ess.min() / sum(counts)))


def _shapes_of_modes(found: list[Modes]) -> list[LocationScale]:
    """The location and scale of every mode at every time, except those with next to no mass."""
    shapes = []
    for modes in found:
        largest = max(log_mass for _, log_mass in modes.guesses)
        shapes += [shape for shape, log_mass in modes.guesses if log_mass > largest - FAINT_MODE]
    return shapes


def _log_posteriors(target: Target, theta: np.ndarray, times: list[int]) -> np.ndarray:
    """The unnormalised log posterior of each point at each time, with the shape (points, times)."""
    at_first = target.log_density(theta, Position(times[0]))
    gains = [target.increments(theta, earlier, later).sum(axis=1) for earlier, later in pairwise(times)]
    return np.cumsum([at_first, *gains], axis=0).T


def _heavy_draws(weights: np.ndarray, ess: np.ndarray, rng: np.random.Generator) -> dict[int, int]:
    """Where to put new components: a map from the index of a draw to the index of the time that it is to serve.

    Each of the worst times gets its draw of the largest weight, and one picked in proportion to the squared weights.
    """
    worst = [t for t in np.argsort(ess)[:WORST_TIMES] if ess[t] < WANTED_ESS]
    picks = {int(weights[t].argmax()): t for t in worst}
    for t in worst:
        chances = normalised(2 * np.log(weights[t] + TINY))
        picks[int(rng.choice(len(chances), p=chances))] = t
    return picks


def _component_at(target: Target, position: Position, point: np.ndarray) -> LocationScale:
    """A location and scale that is centred at the point, and as wide as the posterior's curvature there allows."""
    scales = coordinate_scales(partial(target.log_density, position=position), point)
    shape = LocationScale.diagonal(point, scales)
    local = curvature(partial(target.gradient, position=position), shape)
    if local is None:
        return shape
    _, curvatures, axes = local
    # These are the eigenvalues and eigenvectors of the curvature, in units of `scales`. The eigenvalues get a floor,
    # since where the density is flat, its curvature says nothing of how far the posterior extends.
    covariance = axes / np.maximum(curvatures, LEAST_CURVATURE) @ axes.T
    return shape.reshaped(np.zeros(len(point)), covariance)
