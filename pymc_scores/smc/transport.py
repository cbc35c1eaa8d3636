"""Even out the weights of particles by shifting and scaling them, in place of moving them by a Markov chain.

The particles had equal weights under an earlier posterior, and have since been weighted by the likelihood of new rows.
In a hierarchical model a row says much about one group effect and little about the rest, so the posterior has moved in
only a few directions. Along those, we apply the affine map that takes the particles' unweighted mean and covariance to
their weighted ones. Each weight is then multiplied by the ratio of the densities at the new and old points, and by the
Jacobian. A good map leaves the weights nearly equal again, and a poor one is rejected because it does not. All this
costs about one evaluation of the density for each particle.

The *metric* is the sampler's estimate of the posterior's location and covariance. Directions are found in the
coordinates z that it standardises, θ = centre + z @ root, and it is mapped along with the particles. Its `inverse` and
`log_det` are those of the matrix `root`.
"""

import numpy as np

from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Particles, Position, Target

PROBES = 32  # This many particles are drawn as *probes*, whose gradients show the directions.
MAX_DIRECTIONS = 3  # The noise in the fitted map grows as the square of their number.
FAINT = 0.1  # A direction that adds less than this to the variance of the log weights is left alone.
MAX_VARIANCE_LEFT = 1  # If the directions beyond the strongest few add more than this, no map of those few can help.
LOOK_BEHIND = 3  # The density must be positive this many times as far behind a probe as the map would move it.
# The effective sample size after the map must exceed this share of the particles. A lower share saves little time, and
# adds error under heavy-tailed likelihoods.
MIN_EFFICIENCY = 0.7


def transported(
    target: Target,
    particles: Particles,
    metric: LocationScale,
    since: Position,
    now: Position,
    rng: np.random.Generator,
) -> tuple[Particles, LocationScale] | None:
    """The particles and their metric after the map, or None if no map evens out the weights.

    The weights were about equal for the posterior `since`, and are at present those for the posterior `now`. Each of
    these says how much of the data has been seen, and `target` gives the log density and its gradient for either.
    """
    probes = particles.resampled(PROBES, rng)
    _, old_gradients = target.gradient(probes, since)
    _, new_gradients = target.gradient(probes, now)
    changes = (old_gradients - new_gradients) @ metric.root.T
    if not (np.isfinite(changes).all() and np.isfinite(particles.log_weights).all()):
        return None
    axes = _strongest_directions(changes)
    if axes is None:
        return None

    to_axes = metric.inverse @ axes  # This takes θ − centre to its coordinates along the axes.
    from_axes = axes.T @ metric.root  # This takes a move along the axes to a move of θ.
    along = (particles.theta - metric.centre) @ to_axes

    # The map is along → along @ factor + shift.
    count = len(particles.theta)
    old_mean, whitening = _moments(along, np.full(count, 1 / count), power=-0.5)
    new_mean, colouring = _moments(along, particles.weights, power=0.5)
    factor = whitening @ colouring
    if not np.linalg.det(factor) > 0:
        return None
    shift = new_mean - old_mean @ factor
    inverse = np.linalg.inv(factor)
    log_det = np.linalg.slogdet(factor).logabsdet
    identity = np.eye(len(factor))
    theta = particles.theta + (along @ (factor - identity) + shift) @ from_axes

    # A map that moves the particles away from a hard bound leaves a gap beside it, for which no weights can make up.
    # So we also follow the map backwards from the probes, and give up if the density is zero there.
    probes_along = (probes - metric.centre) @ to_axes
    backward_moves = (probes_along - shift) @ inverse - probes_along
    behind = probes + LOOK_BEHIND * backward_moves @ from_axes
    log_density = target.log_density(np.vstack([theta, behind]), now)
    if not np.isfinite(log_density).all():
        return None

    log_ratios = log_density[:count] - particles.log_density + log_det
    moved = Particles(theta, log_density[:count], particles.log_weights + log_ratios)
    if not moved.efficiency > MIN_EFFICIENCY:
        return None
    moved_metric = LocationScale(
        centre=metric.centre + shift @ from_axes,
        root=metric.root + axes @ (factor - identity) @ from_axes,
        inverse=metric.inverse + to_axes @ (inverse - identity) @ axes.T,
        log_det=metric.log_det + log_det,
    )
    return moved, moved_metric


def _strongest_directions(changes: np.ndarray) -> np.ndarray | None:
    """The few directions in which the posterior has moved, as orthonormal columns. None if there are none, or too many.

    `changes` has a row for each probe, with the change in the standardised gradient there. The directions are its
    leading right singular vectors, which we find from the small matrix of products between the probes.
    """
    # Each eigenvalue is about what its direction adds to the variance of the log weights. They are in rising order.
    variances, combinations = np.linalg.eigh(changes @ changes.T / PROBES)
    kept = np.flatnonzero(variances > FAINT)[-MAX_DIRECTIONS:]
    if not kept.size or variances[:-MAX_DIRECTIONS].sum() > MAX_VARIANCE_LEFT:
        return None
    return changes.T @ combinations[:, kept] / np.sqrt(PROBES * variances[kept])


def _moments(points: np.ndarray, weights: np.ndarray, power: float) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean of the points, and their weighted covariance matrix raised to this power."""
    mean = weights @ points
    values, vectors = np.linalg.eigh((points - mean).T * weights @ (points - mean))
    return mean, vectors * values**power @ vectors.T
