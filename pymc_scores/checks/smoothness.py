"""Search a hand-written density for features that would mislead a score based on its derivatives.

Such a score, the Hyvärinen score for example, is valid only for a smooth density on a fixed support. We call anything
that breaks this an *obstacle*: a jump, a kink, an atom (a single value with positive probability), an edge beyond which
the density is zero, or coordinates that are tied by a constraint.

The search follows the log density along a few *lines*, on each of which one number of the data varies and the others
stay as observed. A grid has the shape (nodes, lines), and is on the scale that maps the sample space onto the real
line. The search is repeated at a few *points*, which are values of the parameters. It can miss a feature far from the
data.

`lines.elements` holds the position, in the flattened data, of the number that each line varies. On the scale of the
grid, `lines.centres` holds each line's observed value, `lines.spread` is the standard deviation of all the data, and
`lines.ends` is their minimum and maximum. `lines.with_slopes` takes a grid on that scale, and `lines.at_values` one on
the data's own. Both return the log density first, and then any derivatives.
"""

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

FEWEST_TIED_ROWS = 5  # Fewer rows may share a sum by chance.
TIED = 1e-5  # Rows share a sum if the range of their sums is below this fraction of the range of their entries.
INSIDE_PI = np.pi - 1e-12  # A circular density is evaluated at ± this angle, since ±π may be outside its support.
# These relative and absolute tolerances say when the log densities at those two angles agree, and when the slopes do.
LEVEL_RTOL = 1e-7
LEVEL_ATOL = 1e-6
SLOPE_RTOL = 1e-6
SLOPE_ATOL = 1e-5

ATOM_STEP = 1e-9  # The relative distance at which the density is evaluated to each side of an observed value.
SMALLEST_ATOM = 1e-6  # A smaller relative gap in the log density is taken for rounding error.

NODES = 257  # The number of nodes along a line.
# The nodes lie at GRID_WIDTH·sinh(t) standard deviations from the centre, for evenly spaced t within ±GRID_REACH.
GRID_WIDTH = 0.3
GRID_REACH = 4.5
OFF_CENTRE = 0.0137  # The grid is shifted by this many standard deviations, so that no node falls on a round number.
BEYOND_THE_DATA = 6  # On a log or logit scale, the grid ends at most this far beyond the most extreme observation.
NEGLIGIBLE = 25  # An edge is ignored if the log density beside it is this far below its peak, as when it underflows.
BISECTIONS = 50  # The cell that holds an edge is halved this many times to locate it.

ZOOMS = 4  # The number of grids, each finer than the last, on which a jump or a kink is sought.
ZOOMED_NODES = 129
STANDS_OUT = 3  # A break must make the trapezoid rule miss by this multiple of its miss two cells away.
SIZE_FLOOR = 1e-3  # This share of a function's typical size is added to its size in a cell, which may be near zero.
SMALLEST_BREAK = 1e-5  # A smaller relative miss on the finest grid is taken for the rule's ordinary error.

# A function from a grid to the log density and its first two derivatives there.
type Curves = Callable[[np.ndarray], Sequence[np.ndarray]]


def find_obstacle(density: Density, points: Sequence[Point], space: Space, weight: Weight | None = None) -> str | None:
    """The first obstacle that is found, as a phrase for an error message, or None.

    `weight` is that of a weighted Hyvärinen score. An edge at which it is zero is no obstacle.
    """
    # A `Surface` is the simplex or the sphere, whose score allows for the constraint.
    if not isinstance(space, Surface) and _has_tied_coordinates(density):
        return CONSTRAINED
    # `may_be_rough` is false if the data pass through smooth operations only. The search is then skipped, except on a
    # circle.
    if space.discrete or not (density.may_be_rough or isinstance(space, Circle)):
        return None
    lines = Lines(density, space)
    with np.errstate(all="ignore"):
        for point in points:
            obstacle = _obstacle_along(lines, point, weight)
            if obstacle is not None:
                return obstacle
    return None


def require_periodic(density: Density, points: Sequence[Point], space: Circle) -> None:
    """Refuse a circular density that does not meet itself after one turn."""
    lines = Lines(density, space)
    ends = np.outer([-1, 1], np.full(len(lines.elements), INSIDE_PI))
    for point in points:
        log_q, slope = lines.at_values(point, ends, order=1)
        levels_meet = np.allclose(log_q[0], log_q[1], rtol=LEVEL_RTOL, atol=LEVEL_ATOL)
        slopes_meet = np.allclose(slope[0], slope[1], rtol=SLOPE_RTOL, atol=SLOPE_ATOL)
        if not (levels_meet and slopes_meet):
            raise ScoreError(
                f"'{density.name}' is circular, but its log density or its slope differs at −π and π. Write it in "
                "sines and cosines of angles in radians, or give the bounds of an interval as support=(lower, upper)."
            )


def _has_tied_coordinates(density: Density) -> bool:
    """Whether all rows have the same sum, as shares do, or the same length, as unit vectors do."""
    if density.batch_ndim == density.data.ndim or len(density.data) < FEWEST_TIED_ROWS or density.data[0].size < 2:
        return False
    rows = density.data.reshape(len(density.data), -1).astype(float)
    return any(np.ptp(part.sum(axis=1)) < TIED * np.ptp(part) for part in (rows, rows**2))


def _obstacle_along(lines: Lines, point: Point, weight: Weight | None) -> str | None:
    """The first atom, edge, jump or kink that shows along the lines at one value of the parameters."""
    curves = partial(lines.with_slopes, point)
    if _has_atom(curves, lines):
        return ATOM
    grid = _grid(lines)
    edges = _edges(curves(grid)[0])
    if edges.any() and not (weight and _vanishes_at(edges, weight, lines, point, grid)):
        return MOVING  # An edge inside the sample space is reported as a support that moves with a parameter.
    if _breaks(curves, grid, order=0):
        return JUMP
    if _breaks(curves, grid, order=1):
        return KINK
    return None


def _has_atom(curves: Curves, lines: Lines) -> bool:
    """Whether the log density at some observed value differs from that just beside it, on both sides."""
    step = ATOM_STEP * (lines.spread + np.abs(lines.centres))
    log_q, slope, _ = curves(lines.centres + step * np.array([[0.0], [1.0], [-1.0]]))
    at_value = log_q[0]
    # Up to ten times the change that the slope explains is allowed.
    gaps = np.abs(log_q[1:] - at_value) - 10 * step * np.abs(slope[1:])
    joins_a_side = gaps.min(axis=0) <= SMALLEST_ATOM * (1 + np.abs(at_value))
    return bool((np.isfinite(at_value) & ~joins_a_side).any())


def _grid(lines: Lines) -> np.ndarray:
    """Nodes that are dense at each observed value, and reach about 13 standard deviations of the data to each side."""
    centres = lines.centres + OFF_CENTRE * lines.spread
    width = GRID_WIDTH * lines.spread
    grid, _ = sinh_nodes(centres, width, reach=GRID_REACH, count=NODES)
    # `below` and `above` say which lines have a finite lower bound, and which a finite upper one.
    has_finite_bound = lines.space.scale.below.any() or lines.space.scale.above.any()
    if not has_finite_bound:
        return grid
    # Far out on a log or logit scale, rounding would pin a value to the bound of its support.
    low = np.maximum(grid[0], lines.ends[0] - BEYOND_THE_DATA)
    high = np.minimum(grid[-1], lines.ends[1] + BEYOND_THE_DATA)
    first, last = np.arcsinh((np.array([low, high]) - centres) / width)
    return centres + width * np.sinh(np.linspace(first, last, NODES))


def _edges(log_q: np.ndarray) -> np.ndarray:
    """For each cell between two nodes, whether the density drops from a sizeable value to zero across it."""
    finite = np.isfinite(log_q)
    beside_edge = np.where(finite[1:] != finite[:-1], np.fmax(log_q[1:], log_q[:-1]), -np.inf)
    peak = np.where(finite, log_q, -np.inf).max(axis=0)
    return beside_edge > peak - NEGLIGIBLE


def _vanishes_at(edges: np.ndarray, weight: Weight, lines: Lines, point: Point, grid: np.ndarray) -> bool:
    """Whether the weight is zero at the first and the last edge of each line. `edges` marks the cells that hold one."""

    def is_in_support(y: np.ndarray) -> np.ndarray:
        (log_q,) = lines.at_values(point, y[None])  # The grid has a single node on each line.
        return np.isfinite(log_q[0])

    columns = np.arange(grid.shape[1])
    has_edge = edges.any(axis=0)
    first_cell = edges.argmax(axis=0)
    last_cell = len(edges) - 1 - edges[::-1].argmax(axis=0)
    for cell in (first_cell, last_cell):
        # The edge is located within its cell by bisection, on the data's own scale. `inverse` maps the cell's two
        # nodes to that scale, and returns them before the derivatives of the map.
        low, high = lines.space.scale.inverse(grid[[cell, cell + 1], columns])[0]
        starts_inside = is_in_support(low)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            is_above_middle = is_in_support(middle) == starts_inside
            low = np.where(is_above_middle, middle, low)
            high = np.where(is_above_middle, high, middle)
        just_inside = np.where(starts_inside, low, high)
        if not all(map(weight.vanishes, lines.elements[has_edge], just_inside[has_edge])):
            return False
    return True


def _breaks(curves: Curves, grid: np.ndarray, order: int) -> bool:
    """Whether the log density (order 0) or its first derivative (order 1) has a jump along any line.

    Across one cell of the grid, a smooth function changes by nearly what the trapezoid rule gives from its derivative,
    and the miss vanishes as the cell shrinks. At a jump the miss stays. So we zoom in on the worst cell of each line a
    few times, and see whether its miss is still there.
    """
    columns = np.arange(grid.shape[1])
    for zoom in range(ZOOMS):
        evaluated = curves(grid)
        level = evaluated[order]
        slope = evaluated[order + 1]
        width = np.diff(grid, axis=0)
        miss = np.abs(np.diff(level, axis=0) - width * (slope[1:] + slope[:-1]) / 2)

        # The miss is measured against the function's size in the cell, with a floor for where that is near zero.
        size = np.abs(level[1:]) + np.abs(level[:-1])
        if order == 0:
            size = size + 1  # A log density has an arbitrary constant, so a value near zero is not a small one.
        if zoom == 0:
            # Cells in which the density is flat say nothing of the usual size of a slope, and are left out.
            informative = np.ma.masked_equal(np.ma.masked_invalid(size), 0)
            typical_size = np.ma.median(informative, axis=0).filled(0.0)
        relative_miss = np.nan_to_num(miss / (size + SIZE_FLOOR * typical_size + 1e-300), posinf=0.0)

        # A break stands out from the cells near it, whereas the error of the trapezoid rule changes gradually.
        padded = np.pad(np.nan_to_num(miss, posinf=0.0), ((2, 2), (0, 0)), mode="reflect")
        stands_out = miss > STANDS_OUT * np.minimum(padded[:-4], padded[4:])
        outstanding_miss = np.where(stands_out, relative_miss, 0.0)
        # The second term picks the largest miss on a line where none stands out.
        worst = np.argmax(outstanding_miss + 1e-6 * relative_miss, axis=0)
        low = grid[np.maximum(worst - 1, 0), columns]
        high = grid[np.minimum(worst + 2, len(grid) - 1), columns]
        grid = np.linspace(low, high, ZOOMED_NODES)
    return bool((outstanding_miss[worst, columns] > SMALLEST_BREAK).any())
