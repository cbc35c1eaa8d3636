"""Maximise many log likelihoods at once, by the quasi-Newton method BFGS with backtracking.

A variable selection fits thousands of sub-models, and all of them are restrictions of one likelihood. So we take a step
in every fit together, with one batched evaluation of that likelihood. We call one maximisation a climb, the log
likelihood its height, and the gradient its slope.

Each climb moves in a subspace of its own. Its parameters are origin + z @ axes, where the rows of `axes` span the
subspace and z holds the coordinates that are optimised. For a batch, `origin` has shape (parameters,), `axes` has shape
(climbs, coordinates, parameters), and z has shape (climbs, coordinates).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_scores.graph.likelihood import BatchDensity

# A term to add to the log likelihood, such as a log prior. It takes the coordinates of some climbs and their positions
# in the batch, and returns what to add to their heights and to their slopes.
type Penalty = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

MOST_STEPS = 200
SETTLED = 1e-6  # A climb has converged when its slope times a full step is less than this.
# A climb also ends if it finds nothing higher at this share of a full step, which is a sign of rounding errors.
SHORTEST_STEP = 1e-7
LEVEL = 0.01  # A climb that ends without settling still counts as converged if its squared slope is under this.
BACKTRACK = 4  # The factor by which a step is shortened after a failure, and lengthened again after a success.
# The most that one step may change a parameter on a log or logit scale. Far out on such a scale a likelihood is often
# flat, and a climb that leapt there would never come back.
LONGEST_TRANSFORMED_STEP = 2.0


@dataclass(frozen=True, eq=False)
class LikelihoodSurface:
    """A log likelihood and its gradient, as a function of a matrix that has a parameter vector in each row."""

    density: BatchDensity
    is_transformed: np.ndarray  # For each parameter, whether it is on a transformed scale, such as a logarithm.

    def heights(self, points: np.ndarray) -> np.ndarray:
        """The log likelihood at each row of `points`."""
        return self.density(points)[0]

    def along(self, origin: np.ndarray, axes: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log likelihood at each origin + z @ axes, and its gradient in z.

        The axes may be shared by all the points. A point whose gradient is not finite gets −inf and a gradient of zero.
        """
        heights, gradients = self.density(origin + (z[:, None] @ axes)[:, 0])
        slopes = (axes @ gradients[:, :, None])[:, :, 0]
        is_finite = np.isfinite(slopes).all(axis=1)
        return np.where(is_finite, heights, -np.inf), np.where(is_finite[:, None], slopes, 0)


@dataclass(frozen=True)
class Ascent:
    """Where each climb of a batch ended."""

    z: np.ndarray
    heights: np.ndarray
    has_converged: np.ndarray
    # The diagonal of BFGS's inverse curvature. It grows without bound where the likelihood levels off and has no peak.
    variances: np.ndarray


def climb(
    surface: LikelihoodSurface, origin: np.ndarray, axes: np.ndarray, starts: np.ndarray, penalty: Penalty | None = None
) -> Ascent:
    """Maximise the log likelihood, plus any `penalty`, from each row of `starts` along its own `axes`.

    BFGS begins with the identity as its curvature, so the axes should be scaled to make that about right.
    """

    def at(z: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        heights, slopes = surface.along(origin, axes[places], z)
        if penalty is None:
            return heights, slopes
        added_heights, added_slopes = penalty(z, places)
        return heights + added_heights, slopes + added_slopes

    count, size = starts.shape
    z = starts.copy()
    active = np.arange(count)  # The climbs that have not ended.
    heights, slopes = at(z, active)
    inverses = np.tile(np.eye(size), (count, 1, 1))  # The estimate of the inverse of minus the Hessian.
    lengths = np.ones(count)  # The share of a full step that each climb tries next.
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
        transformed_moves = np.abs(directions[:, None] @ transformed_axes[active])
        reach = transformed_moves.max(axis=(1, 2), initial=LONGEST_TRANSFORMED_STEP)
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
    """The BFGS update of each inverse curvature B, from a step s and the fall y in the slope over that step.

    With ρ = 1/(s·y), the update is B + suᵀ + usᵀ, where u = ρ[(1 + ρ·yᵀBy)s/2 − By].
    """
    bends = np.vecdot(steps, changes)
    rho = np.where(bends > 0, 1 / bends.clip(np.finfo(float).tiny), 0)[:, None]
    By = (inverses @ changes[:, :, None])[:, :, 0]
    u = rho * (steps * (1 + rho * np.vecdot(changes, By)[:, None]) / 2 - By)
    outer = u[:, :, None] * steps[:, None]
    inverses += outer
    inverses += outer.mT
    # Where the slope does not flatten there is no curvature to learn, so the next step is simply longer.
    inverses[bends <= 0] *= BACKTRACK
    return inverses


def curvatures(
    surface: LikelihoodSurface, origin: np.ndarray, axes: np.ndarray, z: np.ndarray, step: float
) -> np.ndarray:
    """Minus the Hessian in the coordinates at each row of z, by central differences of the slope over this `step`.

    The shape is (climbs, coordinates, coordinates). Row j comes from the step along axis j, so the matrices are not
    exactly symmetric. An entry that is not finite is set to zero.
    """
    count, size, _ = axes.shape
    centres = origin + z[:, None] @ axes
    points = np.stack([centres - step * axes, centres + step * axes])
    _, gradients = surface.density(points.reshape(-1, len(origin)))
    below, above = gradients.reshape(points.shape)
    return np.nan_to_num((below - above) @ axes.mT / (2 * step), posinf=0, neginf=0).reshape(count, size, size)
