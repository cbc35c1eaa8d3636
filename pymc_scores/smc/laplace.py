"""A first guess at a posterior whose prior cannot be sampled, whatever the scales of its parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import optimize

from pymc_scores.smc.hmc import Gradient
from pymc_scores.smc.location_scale import LocationScale, student_draws
from pymc_scores.smc.particles import log_total

type Guess = tuple[LocationScale, float]  # a mode, and the log of its mass
type LogDensity = Callable[[np.ndarray], np.ndarray]

NO_DENSITY = -1e299  # a log mass below this stands for minus infinity
TAILS = 30.0  # degrees of freedom of the guess
WIDEST = 50  # the scales that are tried run from 2 to the minus this power, up to 2 to this power
MANY_PARAMETERS = 100  # beyond which Newton's method gets fewer steps
AT_THE_TOP = 1e-4  # the gain in log density below which a search may stop
SETTLED_SHAPE = 0.5  # the largest change in a log curvature at which it does
FEWEST_STEPS = 8  # before a search is given up
RUNAWAY = 18  # the growth of the log volume over six steps, from which it is
NO_FUNNEL = 1.0  # log masses that differ by less than this agree
POINTS_JUDGED = 12  # along a path


def coordinate_scales(log_density: LogDensity, point: np.ndarray, if_straight: float = 1.0) -> np.ndarray:
    """For each coordinate, about the step at which the log density bends by 1, or `if_straight` if it never does."""
    (level,) = log_density(point[None])
    d = len(point)
    low = np.full(d, -float(WIDEST))
    high = np.full(d, float(WIDEST))
    for _ in range(8):
        middle = (low + high) / 2
        steps = np.diag(2**middle)
        sides = log_density(point + np.concatenate([steps, -steps]))
        rounding = 1e-9 * np.nan_to_num(np.maximum(np.abs(sides[:d]), abs(level)), posinf=0)
        straight = np.abs(sides[:d] + sides[d:] - 2 * level) < 1 + rounding
        low = np.where(straight, middle, low)
        high = np.where(straight, high, middle)
    return np.where(high == WIDEST, if_straight, 2**low)


def approximations(
    log_density: LogDensity,
    gradient: Gradient,
    points: np.ndarray,
    rng: np.random.Generator,
    like: LocationScale | None = None,
) -> list[Guess]:
    """A location and scale, and a rough log evidence for each distinct mode that a search from `points` finds.

    `like` is a similar posterior, whose scales save finding them.
    """
    found: list[Guess] = []
    for point in points:
        first = (
            replace(like, centre=point)
            if like
            else LocationScale.diagonal(point, coordinate_scales(log_density, point))
        )
        path = _newton_path(log_density, gradient, first)
        found.append(_best_on_path(log_density, path, rng))
    found.sort(key=lambda pair: -pair[1])
    distinct = found[:1]
    for shape, level in found[1:]:
        apart = all(np.abs(other.standardise(shape.centre)).max() > 3 for other, _ in distinct)
        if apart and level > found[0][1] - 15:
            distinct.append((shape, level))
    return distinct


def _best_on_path(log_density: LogDensity, path: list[LocationScale], rng: np.random.Generator) -> Guess:
    """The last point, unless the path went down a funnel, where the highest point holds no mass."""
    shapes = [path[i] for i in np.unique(np.linspace(0, len(path) - 1, POINTS_JUDGED).round().astype(int))]
    z = student_draws(rng, 64, len(path[-1].centre), TAILS)
    normal_masses = log_density(np.array([shape.centre for shape in shapes])) + [shape.log_det for shape in shapes]
    normal_masses += z.shape[1] / 2 * np.log(2 * np.pi)
    # Sampling around every point is costly. It is needless if the last is the heaviest, and as heavy as it looks.
    (last,) = _log_evidence(log_density, shapes[-1:], z)
    if max(normal_masses.max(), last) - min(normal_masses[-1], last) < NO_FUNNEL:
        return shapes[-1], float(last)
    evidence = _log_evidence(log_density, shapes, z)
    best = -1 if evidence[-1] >= evidence.max() - 2 else int(evidence.argmax())
    return shapes[best], float(evidence[best])


def laplace_mass(log_density: LogDensity, shape: LocationScale) -> float:
    """The log mass of a Normal peak of this shape."""
    return float(log_density(shape.centre[None])[0] + shape.log_det + len(shape.centre) / 2 * np.log(2 * np.pi))


def _log_evidence(log_density: LogDensity, shapes: list[LocationScale], z: np.ndarray) -> np.ndarray:
    """An importance sampling estimate from each shape, all with the standardised draws `z`."""
    standard = LocationScale.diagonal(np.zeros(z.shape[1]), np.ones(z.shape[1])).log_density(z, TAILS)
    levels = log_density(np.concatenate([shape.centre + z @ shape.root for shape in shapes])).reshape(len(shapes), -1)
    evidence = log_total(levels - standard) + [shape.log_det for shape in shapes] - np.log(len(z))
    return np.nan_to_num(evidence, nan=-1e300, neginf=-1e300)


def climb(
    gradient: Callable[[np.ndarray], Sequence[np.ndarray]], start: np.ndarray, scales: np.ndarray | float, steps: int
) -> np.ndarray:
    """The top of the hill on which `start` lies, by BFGS, which unlike Newton's method bears a kink."""

    def depth(z: np.ndarray) -> tuple[float, np.ndarray]:
        (level,), (slope,) = gradient((start + scales * z)[None])
        return (-level, -slope * scales) if np.isfinite([level, *slope]).all() else (1e100, np.zeros(len(z)))

    return start + scales * optimize.minimize(depth, 0 * start, jac=True, method="BFGS", options={"maxiter": steps}).x


def curvature(gradient: Gradient, shape: LocationScale) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """At the centre, in standardised coordinates: the slope, and the Hessian's absolute eigenvalues and its axes."""
    d = len(shape.centre)
    values, slopes = gradient(shape.centre + 1e-3 * np.concatenate([np.zeros((1, d)), shape.root, -shape.root]))
    slopes = slopes @ shape.root.T
    hessian = (slopes[d + 1 :] - slopes[1 : d + 1]) / 2e-3
    hessian = (hessian + hessian.T) / 2
    if not all(np.isfinite(part).all() for part in (values, slopes, hessian)):
        return None
    # Deep in a funnel's neck the entries span hundreds of orders of magnitude, on which LAPACK can fail.
    curvatures, axes = np.linalg.eigh(np.where(np.abs(hessian) < 1e-30 * np.abs(hessian).max(), 0, hessian))
    return slopes[0], np.maximum(np.abs(curvatures), max(1e-3, 1e-10 * np.abs(curvatures).max())), axes


def _newton_path(log_density: LogDensity, gradient: Gradient, shape: LocationScale) -> list[LocationScale]:
    """Climb by Newton's method, measuring each Hessian in the coordinates that the last one whitened."""
    d = len(shape.centre)
    lengths = np.concatenate([[0], 2.0 ** np.arange(-24, 7)])
    path = [shape]
    for _ in range(150 if d <= MANY_PARAMETERS else 40):
        local = curvature(gradient, shape)
        if local is None:
            break
        slope, curvatures, axes = local
        covariance = axes / curvatures @ axes.T
        step = covariance @ slope
        heights = log_density(shape.centre + lengths[:, None] * (step @ shape.root))
        shape = shape.reshaped(lengths[heights.argmax()] * step, covariance)
        path.append(shape)
        if heights.max() - heights[0] < AT_THE_TOP and (
            np.abs(np.log(curvatures)).max() < SETTLED_SHAPE or _runs_away(path)
        ):
            break
    return path


def _runs_away(path: list[LocationScale]) -> bool:
    """Whether the scale keeps growing, as it does where the density has no curvature."""
    return len(path) > FEWEST_STEPS and path[-1].log_det - path[-7].log_det > RUNAWAY
