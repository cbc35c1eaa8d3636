"""A first guess at where a posterior lies, by a Laplace approximation that works whatever the parameters' scales.

The prior may be improper, so it cannot be sampled to find the posterior. We climb by Newton's method instead, and take
the curvature at the top for the inverse covariance. A *shape* is such a location and covariance. The *mass* of a mode
is the integral of the unnormalised density around it. A *guess* is a shape with a rough estimate of its log mass.

A shape maps *standardised* points z to the parameters θ = centre + z @ root. So the rows of `root` are axes of one
standard deviation each, and `log_det` is the log determinant of `root`.

The highest point is not always the right one. In a funnel, such as group effects make as their standard deviation goes
to zero, the density keeps rising into a neck that holds almost no mass. So we keep the whole path of the climb, and
choose the point on it that has the most mass around it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import optimize

from pymc_scores.smc.hmc import Gradient
from pymc_scores.smc.location_scale import LocationScale, student_draws
from pymc_scores.smc.particles import log_total

type Guess = tuple[LocationScale, float]  # the shape of a mode, and the log of its mass
type LogDensity = Callable[[np.ndarray], np.ndarray]  # from points, as (points, parameters), to a value for each

ZERO_MASS = -1e300  # This stands for a log mass of minus infinity, so that differences stay finite.
NO_DENSITY = -1e299  # A log mass below this is such a stand-in.
TAILS = 30.0  # Draws from a shape come from a Student t with these degrees of freedom.

# The scale of a coordinate is found by bisecting its base-2 logarithm, between −WIDEST and WIDEST.
WIDEST = 50
BISECTIONS = 8
ROUNDING = 1e-9  # A bend of this share of the log density may be only rounding error.

DISTINCT_MODES = 3  # Two modes are distinct if they lie more than this many standard deviations apart on some axis.
FAINT_MODE = 15  # A mode is dropped if its log mass is this far below the largest.

POINTS_JUDGED = 12  # The mass is estimated around at most this many points of a path,
DRAWS_PER_POINT = 64  # from this many draws at each.
NO_FUNNEL = 1.0  # Log masses that differ by less than this agree.
LAST_POINT_BONUS = 2  # Those estimates are noisy, so an earlier point must beat the last by this much in log mass.

DIFFERENCE_STEP = 1e-3  # The Hessian comes from gradients this many standard deviations to each side.
NEGLIGIBLE_ENTRY = 1e-30  # An entry of the Hessian below this share of the largest is set to zero.
LEAST_CURVATURE = 1e-3  # An eigenvalue is raised to this, so that a flat direction gets a finite width,
LEAST_CURVATURE_SHARE = 1e-10  # and to this share of the largest, so that the covariance can be factorised.

STEP_MULTIPLES = np.concatenate([[0], 2.0 ** np.arange(-24, 7)])  # The best of these multiples of a step is taken.
MAX_NEWTON_STEPS = 150
MANY_PARAMETERS = 100  # With more than this, a Hessian is costly and the limit is `MAX_COSTLY_NEWTON_STEPS`.
MAX_COSTLY_NEWTON_STEPS = 40
AT_THE_TOP = 1e-4  # A climb may stop once a step gains less log density than this,
SETTLED_SHAPE = 0.5  # and no log curvature has changed by this much.
# Where the density has no curvature, the shape never settles. So a climb also stops at the top if its path has more
# than `FEWEST_STEPS` points, and `log_det` has grown by more than `RUNAWAY` over the last `RUNAWAY_STEPS` steps.
FEWEST_STEPS = 8
RUNAWAY = 18
RUNAWAY_STEPS = 6
# On a plateau, as under separation, the curvature is only rounding error, and the shape neither settles nor runs away.
# So a climb stops too after this many successive steps at the top, which is twice what a runaway needs to show itself.
MAX_STEPS_AT_THE_TOP = 2 * RUNAWAY_STEPS

OUTSIDE_SUPPORT = 1e100  # SciPy's minimiser is given this in place of a value that is not finite.


def coordinate_scales(log_density: LogDensity, point: np.ndarray, if_straight: float = 1.0) -> np.ndarray:
    """For each coordinate, about the step from `point` at which the second difference of the log density reaches 1.

    For a Normal density this is the standard deviation given the other coordinates. A coordinate along which the log
    density never bends that much gets the scale `if_straight`.
    """
    (level,) = log_density(point[None])
    d = len(point)
    low = np.full(d, -float(WIDEST))
    high = np.full(d, float(WIDEST))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        steps = np.diag(2**middle)
        sides = log_density(point + np.concatenate([steps, -steps]))
        above = sides[:d]
        below = sides[d:]
        rounding = ROUNDING * np.nan_to_num(np.maximum(np.abs(above), abs(level)), posinf=0)
        is_straight = np.abs(above + below - 2 * level) < 1 + rounding
        low = np.where(is_straight, middle, low)
        high = np.where(is_straight, high, middle)
    return np.where(high == WIDEST, if_straight, 2**low)


def approximations(
    log_density: LogDensity,
    gradient: Gradient,
    points: np.ndarray,
    rng: np.random.Generator,
    like: LocationScale | None = None,
) -> list[Guess]:
    """A guess for each distinct mode that a climb from one of the `points` reaches, with the largest mass first.

    `like` is the shape of a similar posterior. If it is given, the climbs begin with its scales and need not find any.
    """
    found: list[Guess] = []
    for point in points:
        if like:
            first = replace(like, centre=point)
        else:
            first = LocationScale.diagonal(point, coordinate_scales(log_density, point))
        path = _newton_path(log_density, gradient, first)
        found.append(_best_on_path(log_density, path, rng))
    found.sort(key=lambda guess: -guess[1])

    distinct = found[:1]
    for shape, log_mass in found[1:]:
        _, largest_log_mass = found[0]
        is_apart = all(np.abs(other.standardise(shape.centre)).max() > DISTINCT_MODES for other, _ in distinct)
        if is_apart and log_mass > largest_log_mass - FAINT_MODE:
            distinct.append((shape, log_mass))
    return distinct


def _best_on_path(log_density: LogDensity, path: list[LocationScale], rng: np.random.Generator) -> Guess:
    """The guess at the end of a climb, or at an earlier point of its `path` if that has clearly more mass around it."""
    d = len(path[-1].centre)
    evenly_spaced = np.unique(np.linspace(0, len(path) - 1, POINTS_JUDGED).round().astype(int))
    shapes = [path[i] for i in evenly_spaced]
    z = student_draws(rng, DRAWS_PER_POINT, d, TAILS)
    laplace_masses = log_density(np.array([shape.centre for shape in shapes])) + [shape.log_det for shape in shapes]
    laplace_masses += d / 2 * np.log(2 * np.pi)

    # Sampling around every point is costly. It is needless if Laplace's formula gives the last point about the most
    # mass, and sampling around that point agrees with the formula.
    (last_mass,) = _sampled_log_masses(log_density, shapes[-1:], z)
    if max(laplace_masses.max(), last_mass) - min(laplace_masses[-1], last_mass) < NO_FUNNEL:
        return shapes[-1], float(last_mass)
    masses = _sampled_log_masses(log_density, shapes, z)
    best = -1 if masses[-1] >= masses.max() - LAST_POINT_BONUS else int(masses.argmax())
    return shapes[best], float(masses[best])


def laplace_mass(log_density: LogDensity, shape: LocationScale) -> float:
    """Laplace's approximation to the log mass: that of a Normal peak with this shape and the density's height."""
    return float(log_density(shape.centre[None])[0] + shape.log_det + len(shape.centre) / 2 * np.log(2 * np.pi))


def _sampled_log_masses(log_density: LogDensity, shapes: list[LocationScale], z: np.ndarray) -> np.ndarray:
    """An importance sampling estimate of the log mass from each shape, all with the standard Student t draws `z`."""
    count, d = z.shape
    log_proposal = LocationScale.diagonal(np.zeros(d), np.ones(d)).log_density(z, TAILS)
    points = np.concatenate([shape.centre + z @ shape.root for shape in shapes])
    levels = log_density(points).reshape(len(shapes), -1)
    log_masses = log_total(levels - log_proposal) + [shape.log_det for shape in shapes] - np.log(count)
    return np.nan_to_num(log_masses, nan=ZERO_MASS, neginf=ZERO_MASS)


def climb(
    gradient: Callable[[np.ndarray], Sequence[np.ndarray]], start: np.ndarray, scales: np.ndarray | float, steps: int
) -> np.ndarray:
    """The local maximum above the point `start`, by at most `steps` steps of BFGS in units of `scales`.

    Unlike Newton's method, BFGS copes with a kink. `gradient` takes rows of points, and returns values and gradients.
    """

    def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
        (level,), (slope,) = gradient((start + scales * z)[None])
        if not np.isfinite([level, *slope]).all():
            return OUTSIDE_SUPPORT, np.zeros(len(z))
        return -level, -slope * scales

    result = optimize.minimize(objective, 0 * start, jac=True, method="BFGS", options={"maxiter": steps})
    return start + scales * result.x


def curvature(gradient: Gradient, shape: LocationScale) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The slope and curvature of the log density at the centre of `shape`, in the coordinates that it standardises.

    Returns the gradient, the absolute eigenvalues of the Hessian (kept away from zero), and its eigenvectors as
    columns. Returns None if the density or its gradient is not finite there.
    """
    d = len(shape.centre)
    offsets = np.concatenate([np.zeros((1, d)), shape.root, -shape.root])
    values, slopes = gradient(shape.centre + DIFFERENCE_STEP * offsets)
    slopes = slopes @ shape.root.T
    hessian = (slopes[d + 1 :] - slopes[1 : d + 1]) / (2 * DIFFERENCE_STEP)  # This is of minus the log density.
    hessian = (hessian + hessian.T) / 2
    if not all(np.isfinite(part).all() for part in (values, slopes, hessian)):
        return None
    # Deep in a funnel's neck the entries span hundreds of orders of magnitude, on which LAPACK can fail.
    is_negligible = np.abs(hessian) < NEGLIGIBLE_ENTRY * np.abs(hessian).max()
    eigenvalues, axes = np.linalg.eigh(np.where(is_negligible, 0, hessian))
    curvatures = np.abs(eigenvalues)
    least = max(LEAST_CURVATURE, LEAST_CURVATURE_SHARE * curvatures.max())
    return slopes[0], np.maximum(curvatures, least), axes


def _newton_path(log_density: LogDensity, gradient: Gradient, shape: LocationScale) -> list[LocationScale]:
    """The shapes along a climb by Newton's method with a line search, beginning with `shape`.

    Each Hessian is measured in the coordinates that the one before it standardised. So the finite differences suit the
    scales of the parameters, and all the curvatures are near 1 once the shape has stopped changing.
    """
    max_steps = MAX_NEWTON_STEPS if len(shape.centre) <= MANY_PARAMETERS else MAX_COSTLY_NEWTON_STEPS
    path = [shape]
    steps_at_the_top = 0
    for _ in range(max_steps):
        local = curvature(gradient, shape)
        if local is None:
            break
        slope, curvatures, axes = local
        # The inverse of the curvature and Newton's step are both in standardised coordinates, as `reshaped` takes them.
        covariance = (axes / curvatures) @ axes.T
        step = covariance @ slope
        heights = log_density(shape.centre + STEP_MULTIPLES[:, None] * (step @ shape.root))
        shape = shape.reshaped(STEP_MULTIPLES[heights.argmax()] * step, covariance)
        path.append(shape)
        is_at_the_top = heights.max() - heights[0] < AT_THE_TOP
        steps_at_the_top = steps_at_the_top + 1 if is_at_the_top else 0
        has_settled = np.abs(np.log(curvatures)).max() < SETTLED_SHAPE
        if is_at_the_top and (has_settled or _runs_away(path) or steps_at_the_top == MAX_STEPS_AT_THE_TOP):
            break
    return path


def _runs_away(path: list[LocationScale]) -> bool:
    """Whether the scale keeps growing along the path, as it does where the density has no curvature."""
    return len(path) > FEWEST_STEPS and path[-1].log_det - path[-1 - RUNAWAY_STEPS].log_det > RUNAWAY
