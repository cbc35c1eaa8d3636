"""Kinks, jumps, atoms, edges and tied coordinates, which no table can rule out in a hand-written density."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pymc_scores.checks.base import Density, Lines, Point
from pymc_scores.checks.weights import Weight
from pymc_scores.errors import ScoreError
from pymc_scores.spaces.base import ATOM, CONSTRAINED, JUMP, KINK, MOVING, Space
from pymc_scores.spaces.circle import Circle
from pymc_scores.spaces.scales import sinh_nodes
from pymc_scores.spaces.surface import Surface

FEWEST_TIED_ROWS = 5  # fewer rows may share a sum by chance
SMALLEST_BREAK = 1e-5  # a relative miss that is still larger after zooming in is no error of the trapezoid rule

type Curves = Callable[[np.ndarray], Sequence[np.ndarray]]  # from a grid to log q, u and u′


def find_obstacle(density: Density, points: Sequence[Point], space: Space, weight: Weight | None = None) -> str | None:
    """Why a local rule is not proper for this density, if it is not. It may end where its `weight` is zero."""
    if not isinstance(space, Surface) and _has_tied_coordinates(density):
        return CONSTRAINED
    if space.discrete or not (density.may_be_rough or isinstance(space, Circle)):
        return None
    lines = Lines(density, space)
    with np.errstate(all="ignore"):
        return next(filter(None, (_trace(lines, point, weight) for point in points)), None)


def require_periodic(density: Density, points: Sequence[Point], space: Circle) -> None:
    """Refuse a circular density that does not meet itself after one turn."""
    lines = Lines(density, space)
    ends = np.outer([-1, 1], np.full(len(lines.elements), np.pi - 1e-12))
    for point in points:
        log_q, u = lines.at_values(point, ends, 1)
        if not (
            np.allclose(log_q[0], log_q[1], rtol=1e-7, atol=1e-6) and np.allclose(u[0], u[1], rtol=1e-6, atol=1e-5)
        ):
            raise ScoreError(
                f"'{density.name}' is circular, but its log density or its slope differs at −π and π. Write it in "
                "sines and cosines of angles in radians, or give the bounds of an interval as support=(lower, upper)."
            )


def _has_tied_coordinates(density: Density) -> bool:
    """Whether every row has one sum or one length, as shares and directions do."""
    if density.batch_ndim == density.data.ndim or len(density.data) < FEWEST_TIED_ROWS or density.data[0].size < 2:
        return False
    rows = density.data.reshape(len(density.data), -1).astype(float)
    return any(np.ptp(part.sum(axis=1)) < 1e-5 * np.ptp(part) for part in (rows, rows**2))


def _trace(lines: Lines, point: Point, weight: Weight | None) -> str | None:
    curves = partial(lines.with_slopes, point)
    observed = lines.centres
    spread = lines.spread
    nudge = 1e-9 * (spread + np.abs(observed))
    log_q, u, _ = curves(observed + nudge * np.array([[0.0], [1.0], [-1.0]]))
    gaps = np.abs(log_q[1:] - log_q[0]) - 10 * nudge * np.abs(u[1:])
    if (np.isfinite(log_q[0]) & ~(gaps.min(axis=0) <= 1e-6 * (1 + np.abs(log_q[0])))).any():
        return ATOM

    centres, unit = observed + 0.0137 * spread, 0.3 * spread  # off any round number
    grid = sinh_nodes(centres, unit, 4.5, 257)[0]
    if lines.space.scale.below.any() or lines.space.scale.above.any():
        # Far beyond the data, rounding would pin a value to the end of its support.
        low = np.maximum(grid[0], lines.ends[0] - 6)
        high = np.minimum(grid[-1], lines.ends[1] + 6)
        first, last = np.arcsinh((np.array([low, high]) - centres) / unit)
        grid = centres + unit * np.sinh(np.linspace(first, last, 257))
    log_q = curves(grid)[0]
    finite = np.isfinite(log_q)
    beside_edge = np.where(finite[1:] != finite[:-1], np.fmax(log_q[1:], log_q[:-1]), -np.inf)
    edges = beside_edge > np.where(finite, log_q, -np.inf).max(axis=0) - 25
    if edges.any() and not (weight and _vanishes_at(edges, weight, lines, point, grid)):
        return MOVING
    return next((cause for order, cause in enumerate([JUMP, KINK]) if _breaks(curves, grid, order)), None)


def _vanishes_at(edges: np.ndarray, weight: Weight, lines: Lines, point: Point, grid: np.ndarray) -> bool:
    """Whether the weight is zero at the first and last of the `edges` along each line, which lie between nodes."""
    columns = np.arange(grid.shape[1])
    for cell in (edges.argmax(axis=0), len(edges) - 1 - edges[::-1].argmax(axis=0)):
        low, high = lines.space.scale.inverse(grid[[cell, cell + 1], columns])[0]
        starts_inside = np.isfinite(lines.at_values(point, low[None])[0, 0])
        for _ in range(50):
            middle = (low + high) / 2
            later = np.isfinite(lines.at_values(point, middle[None])[0, 0]) == starts_inside
            low = np.where(later, middle, low)
            high = np.where(later, high, middle)
        inside = np.where(starts_inside, low, high)
        found = edges.any(axis=0)
        if not all(map(weight.vanishes, lines.elements[found], inside[found])):
            return False
    return True


def _breaks(curves: Curves, grid: np.ndarray, order: int) -> bool:
    """Whether derivative `order` changes by more than the next one integrates to, however close one looks."""
    columns = np.arange(grid.shape[1])
    for zoom in range(4):
        evaluated = curves(grid)
        level = evaluated[order]
        slope = evaluated[order + 1]
        width = np.diff(grid, axis=0)
        miss = np.abs(np.diff(level, axis=0) - width * (slope[1:] + slope[:-1]) / 2)
        size = np.abs(level[1:]) + np.abs(level[:-1]) + (order == 0)  # a log density's zero is arbitrary
        if zoom == 0:  # where the density is flat, it says nothing of a slope's size
            typical = np.ma.median(np.ma.masked_equal(np.ma.masked_invalid(size), 0), axis=0).filled(0.0)
        relative = np.nan_to_num(miss / (size + 1e-3 * typical + 1e-300), posinf=0.0)
        # A break stands out from its neighbours; the error of the trapezoid rule does not.
        padded = np.pad(np.nan_to_num(miss, posinf=0.0), ((2, 2), (0, 0)), mode="reflect")
        isolated = miss > 3 * np.minimum(padded[:-4], padded[4:])
        worst = np.argmax(relative * isolated + 1e-6 * relative, axis=0)
        low = grid[np.maximum(worst - 1, 0), columns]
        high = grid[np.minimum(worst + 2, len(grid) - 1), columns]
        grid = np.linspace(low, high, 129)
    return bool((relative[worst, columns] * isolated[worst, columns] > SMALLEST_BREAK).any())
