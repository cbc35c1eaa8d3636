"""Numerical checks on a hand-written density, which no table can vouch for.

Each takes a function of a grid with shape (points, curves), where each column is one observation's density
as that observation alone varies.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import logsumexp

from pymc_scores.graph.families import ATOM, KINK, MOVING

type Curves = Callable[[np.ndarray], np.ndarray]
type CurvesWithSlopes = Callable[[np.ndarray], Sequence[np.ndarray]]

JUMP = "has a jump in its density"


def wide_grid(centre: np.ndarray, scale: np.ndarray | float, reach: float, points: int) -> np.ndarray:
    """Points that are dense near `centre` and thin out to `centre ± scale·sinh(reach)`."""
    return centre + scale * np.sinh(np.linspace(-reach, reach, points))[:, None]


def find_obstacle(curves: CurvesWithSlopes, observed: np.ndarray, spread: float) -> str | None:
    """Look for an atom, an edge, a jump or a kink. `curves` gives log q, u and u′ on the scale scored."""
    with np.errstate(all="ignore"):
        nudge = 1e-9 * (spread + np.abs(observed))
        log_q, u, _ = curves(observed + nudge * np.array([[0.0], [1.0], [-1.0]]))
        gaps = np.abs(log_q[1:] - log_q[0]) - 10 * nudge * np.abs(u[1:])
        if (np.isfinite(log_q[0]) & ~(gaps.min(axis=0) <= 1e-6 * (1 + np.abs(log_q[0])))).any():
            return ATOM

        grid = wide_grid(observed + 0.0137 * spread, 0.3 * spread, 4.5, 257)  # off any round number
        log_q = curves(grid)[0]
        finite = np.isfinite(log_q)
        beside_edge = np.where(finite[1:] != finite[:-1], np.fmax(log_q[1:], log_q[:-1]), -np.inf)
        if (beside_edge > np.where(finite, log_q, -np.inf).max(axis=0) - 25).any():
            return MOVING
        return next((cause for order, cause in enumerate([JUMP, KINK]) if _breaks(curves, grid, order)), None)


def _breaks(curves: CurvesWithSlopes, grid: np.ndarray, order: int) -> bool:
    """Whether derivative `order` changes by more than the next one integrates to, however close one looks."""
    columns = np.arange(grid.shape[1])
    for zoom in range(4):
        evaluated = curves(grid)
        level, slope, width = evaluated[order], evaluated[order + 1], np.diff(grid, axis=0)
        miss = np.abs(np.diff(level, axis=0) - width * (slope[1:] + slope[:-1]) / 2)
        size = np.abs(level[1:]) + np.abs(level[:-1]) + (order == 0)  # a log density's zero is arbitrary
        if zoom == 0:
            typical = np.nan_to_num(np.ma.median(np.ma.masked_invalid(size), axis=0).filled(0.0))
        relative = np.nan_to_num(miss / (size + 1e-3 * typical + 1e-300), posinf=0.0)
        # A break stands out from its neighbours; the error of the trapezoid rule does not.
        padded = np.pad(np.nan_to_num(miss, posinf=0.0), ((2, 2), (0, 0)), mode="reflect")
        isolated = miss > 3 * np.minimum(padded[:-4], padded[4:])
        worst = np.argmax(relative * isolated + 1e-6 * relative, axis=0)
        low, high = (
            grid[np.maximum(worst - 1, 0), columns],
            grid[np.minimum(worst + 2, len(grid) - 1), columns],
        )
        grid = np.linspace(low, high, 129)
    return bool((relative[worst, columns] * isolated[worst, columns] > 1e-5).any())


def log_mass(log_density: Curves, observed: np.ndarray, spread: float, discrete: bool) -> np.ndarray:
    """The log of each curve's integral or sum: +inf if it diverges, NaN where quadrature cannot tell."""

    def evaluate(grid: np.ndarray) -> np.ndarray:
        return np.nan_to_num(log_density(grid), nan=-np.inf, neginf=-np.inf, posinf=np.inf)

    with np.errstate(all="ignore"):
        if discrete:
            values = evaluate(observed + np.arange(-2048.0, 2049.0)[:, None])
            total = logsumexp(values, axis=0)
            return np.where(np.maximum(values[0], values[-1]) < total - 25, total, np.nan)

        centre, columns = observed, np.arange(len(observed))
        for scale in (spread, 1e-3 * spread, 1e-6 * spread):
            grid = wide_grid(centre, scale, 12.0, 513)
            values = evaluate(grid)
            centre = grid[values.argmax(axis=0), columns]
        near_peak = values > values.max(axis=0) - 0.5
        width = np.maximum(np.where(near_peak, np.abs(grid - centre), 0).max(axis=0), scale)
        steps = np.linspace(-16, 16, 4097)[:, None]
        terms = evaluate(centre + width * np.sinh(steps)) + np.log(width * np.cosh(steps) * (32 / 4096))
        fine, coarse = logsumexp(terms, axis=0), logsumexp(terms[::2], axis=0) + np.log(2)
        ends = np.maximum(terms[0], terms[-1])
        settled = (np.abs(fine - coarse) < 1e-4) & (ends < fine - 14)
        return np.where(settled, fine, np.where(ends >= terms.max(axis=0), np.inf, np.nan))
