"""Even out the weights by an affine map of the particles, at the cost of one density for each and no Markov chain.

In a hierarchy a row says much about one latent and little about the rest, so the posterior moves in few directions.
The weights allow for the map, so a poor one shows in their efficiency.
"""

import numpy as np

from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Particles, Position, Target

PROBES = 32  # particles whose gradients show the directions
MAX_DIRECTIONS = 3  # the noise of the fit grows as their square
FAINT = 0.1  # a direction that adds less than this to the variance of the log weights is left alone
MIN_EFFICIENCY = 0.7  # a lower one saves little time, and adds error under heavy-tailed likelihoods


def transported(
    target: Target,
    particles: Particles,
    metric: LocationScale,
    since: Position,
    now: Position,
    rng: np.random.Generator,
) -> tuple[Particles, LocationScale] | None:
    """Particles that were even at `since`, and their metric, moved to the posterior at `now`. None if that fails."""
    probes = particles.resampled(PROBES, rng)
    pull = (target.gradient(probes, since)[1] - target.gradient(probes, now)[1]) @ metric.root.T
    if not (np.isfinite(pull).all() and np.isfinite(particles.log_weights).all()):
        return None
    squares, mixes = np.linalg.eigh(pull @ pull.T / PROBES)
    kept = np.flatnonzero(squares > FAINT)[-MAX_DIRECTIONS:]
    if not kept.size or squares[:-MAX_DIRECTIONS].sum() > 1:  # what is left would undo the gain
        return None
    axes = pull.T @ mixes[:, kept] / np.sqrt(PROBES * squares[kept])

    # Along those axes, the plain mean and covariance are taken to the weighted ones.
    reading = metric.inverse @ axes
    writing = axes.T @ metric.root
    identity = np.eye(len(kept))
    along = (particles.theta - metric.centre) @ reading
    count = len(particles.theta)
    (old, narrowing) = _moments(along, np.full(count, 1 / count), -0.5)
    (new, widening) = _moments(along, particles.weights, 0.5)
    factor = narrowing @ widening
    if not np.linalg.det(factor) > 0:
        return None
    shift = new - old @ factor
    inverse = np.linalg.inv(factor)
    log_det = np.linalg.slogdet(factor)[1]
    theta = particles.theta + (along @ (factor - identity) + shift) @ writing

    # No weight could make up for a gap that opens beside a wall, so look well behind where the particles come from.
    seen = (probes - metric.centre) @ reading
    behind = probes + 3 * ((seen - shift) @ inverse - seen) @ writing
    log_density = target.log_density(np.vstack([theta, behind]), now)
    if not np.isfinite(log_density).all():
        return None
    gain = log_density[:count] - particles.log_density + log_det
    moved = Particles(theta, log_density[:count], particles.log_weights + gain)
    if not moved.efficiency > MIN_EFFICIENCY:
        return None
    return moved, LocationScale(
        metric.centre + shift @ writing,
        metric.root + axes @ (factor - identity) @ writing,
        metric.inverse + reading @ (inverse - identity) @ axes.T,
        metric.log_det + log_det,
    )


def _moments(points: np.ndarray, weights: np.ndarray, power: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a power of the covariance."""
    mean = weights @ points
    values, vectors = np.linalg.eigh((points - mean).T * weights @ (points - mean))
    return mean, vectors * values**power @ vectors.T
