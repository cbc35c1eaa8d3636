"""Climb many likelihoods at once, by the quasi-Newton method BFGS with backtracking."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_scores.graph.likelihood import BatchDensity

# From the coordinates of some climbs, and the places of those climbs, to what is added to each height and each slope.
type Penalty = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

MOST_STEPS = 200
SETTLED = 1e-6  # a climb ends when a further step promises less gain than this
SHORTEST_STEP = 1e-7  # or when it finds nothing higher at this share of a step, which is the sign of rounding
LEVEL = 0.01  # in that case it has converged if its squared slope is under this
BACKTRACK = 4  # the factor by which a step is shortened, or lengthened again
# Far out on a log or logit scale a likelihood is often flat, and a climb that leapt there would never come back.
LONGEST_TRANSFORMED_STEP = 2.0


@dataclass(frozen=True, eq=False)
class LikelihoodSurface:
    """A log likelihood with its gradient, of points in rows."""

    density: BatchDensity
    is_transformed: np.ndarray  # for each parameter

    def heights(self, points: np.ndarray) -> np.ndarray:
        return self.density(points)[0]

    def along(self, origin: np.ndarray, axes: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The height and the slope at each `origin` + z·`axes`. The points may each have their own axes."""
        heights, gradients = self.density(origin + (z[:, None] @ axes)[:, 0])
        slopes = (axes @ gradients[:, :, None])[:, :, 0]
        is_finite = np.isfinite(slopes).all(axis=1)
        return np.where(is_finite, heights, -np.inf), np.where(is_finite[:, None], slopes, 0)


@dataclass(frozen=True)
class Ascent:
    """Where each climb ended."""

    z: np.ndarray
    heights: np.ndarray
    has_converged: np.ndarray
    variances: np.ndarray  # of each coordinate, roughly: they grow without bound where the surface only levels off


def climb(
    surface: LikelihoodSurface, origin: np.ndarray, axes: np.ndarray, starts: np.ndarray, penalty: Penalty | None = None
) -> Ascent:
    """Climb from each row of `starts` along its own `axes`, in which the curvature should be about the identity."""

    def at(z: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, slopes = surface.along(origin, axes[places], z)
        if penalty is None:
            return heights, slopes
        added_heights, added_slopes = penalty(z, places)
        return heights + added_heights, slopes + added_slopes

    count, size = starts.shape
    z = starts.copy()
    active = np.arange(count)
    heights, slopes = at(z, active)
    inverses = np.tile(np.eye(size), (count, 1, 1))
    lengths = np.ones(count)
    is_settled = np.zeros(count, bool)
    transformed_axes = axes[:, :, surface.is_transformed]
    for _ in range(MOST_STEPS):
        directions = (inverses[active] @ slopes[active, :, None])[:, :, 0]
        is_settled[active] = np.vecdot(directions, slopes[active]) < SETTLED
        goes_on = ~is_settled[active] & (lengths[active] > SHORTEST_STEP)
        active = active[goes_on]
        if not active.size:
            break
        directions = directions[goes_on]
        reach = np.abs(directions[:, None] @ transformed_axes[active]).max(
            axis=(1, 2), initial=LONGEST_TRANSFORMED_STEP
        )
        steps = directions * (lengths[active] * LONGEST_TRANSFORMED_STEP / reach)[:, None]
        new_heights, new_slopes = at(z[active] + steps, active)

        rose = new_heights > heights[active]
        lengths[active] = np.where(rose, np.minimum(BACKTRACK * lengths[active], 1), lengths[active] / BACKTRACK)
        moved = active[rose]
        inverses[moved] = _updated(inverses[moved], steps[rose], slopes[moved] - new_slopes[rose])
        z[moved] += steps[rose]
        heights[moved] = new_heights[rose]
        slopes[moved] = new_slopes[rose]
    has_converged = np.isfinite(heights) & (is_settled | (np.vecdot(slopes, slopes) < LEVEL))
    return Ascent(z, heights, has_converged, inverses.diagonal(axis1=1, axis2=2).copy())


def _updated(inverses: np.ndarray, steps: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The BFGS update of each inverse curvature, from a step and the fall in slope along it."""
    bends = np.vecdot(steps, changes)
    rho = np.where(bends > 0, 1 / bends.clip(np.finfo(float).tiny), 0)[:, None]
    images = (inverses @ changes[:, :, None])[:, :, 0]
    half = rho * (steps * (1 + rho * np.vecdot(changes, images)[:, None]) / 2 - images)
    outer = half[:, :, None] * steps[:, None]
    inverses += outer
    inverses += outer.mT
    # Where the slope does not flatten there is no curvature to learn, so the next step is simply longer.
    inverses[bends <= 0] *= BACKTRACK
    return inverses


def curvatures(
    surface: LikelihoodSurface, origin: np.ndarray, axes: np.ndarray, z: np.ndarray, step: float
) -> np.ndarray:
    """Minus the Hessian at each point, by central differences of the slope. Row j is from the step along axis j."""
    count, size, _ = axes.shape
    centres = origin + z[:, None] @ axes
    points = np.stack([centres - step * axes, centres + step * axes])
    below, above = surface.density(points.reshape(-1, len(origin)))[1].reshape(points.shape)
    return np.nan_to_num((below - above) @ axes.mT / (2 * step), posinf=0, neginf=0).reshape(count, size, size)
