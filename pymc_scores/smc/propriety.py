"""Whether a density has a finite integral, as far as probes can tell."""

from dataclasses import dataclass

import numpy as np

from pymc_scores.smc.laplace import LogDensity
from pymc_scores.smc.particles import Position, Target

DISTANCES = 2.0 ** np.arange(2, 36)  # along a ray, in units of the posterior's width
MODEST_DISTANCE = 64
CLEAR_FALL = 5.0  # of the log density
SLIGHT_FALL = 0.5
LEVEL_STRETCH = 6  # the first distances, which reach 128
FEWEST_HEIGHTS = 4
SLOWEST_FALL = 0.6  # an integrable tail falls by more than log 2 each time the distance doubles
NO_MASS = 30.0  # a log density this far below the peak
RUNG = 2.0  # on a log scale
ABSURD = -1e6  # the log density of a row that is 1,400 standard deviations from its prediction
LEVEL = 0.1  # a log density that falls by less over a rung has not fallen
HUGE_LOG = 20  # a cut-off nearer to zero than this is a wall of the model, and no overflow


@dataclass(frozen=True)
class Escape:
    """A ray along which the density does not fall off."""

    coordinate: int  # the one that changes most
    near: np.ndarray
    far: np.ndarray


def escapes(log_density: LogDensity, point: np.ndarray, scales: np.ndarray, slanted: np.ndarray) -> list[Escape]:
    """Follow each axis, and each row of `slanted`, from a typical point, both ways and as far as floats go."""
    axes = np.concatenate([np.diag(scales), slanted])
    directions = np.concatenate([axes, -axes])
    (level,) = log_density(point[None])
    # Almost every ray has fallen by a great deal at a modest distance, and need not be followed.
    modest = log_density(point + MODEST_DISTANCE * directions)
    further = log_density(point + 2 * MODEST_DISTANCE * directions)
    with np.errstate(invalid="ignore"):
        still_falls = modest - further > CLEAR_FALL
        fell_then_overflowed = np.isfinite(modest) & (level - modest > CLEAR_FALL) & ~np.isfinite(further)

    found = []
    for direction in directions[~(still_falls | fell_then_overflowed)]:
        heights = log_density(point + DISTANCES[:, None] * direction)
        finite = heights[: np.argmin(np.r_[np.isfinite(heights), False])]
        # Rounding bends a slanted ray away from a ridge in the end, so a long level stretch is enough. It must be level
        # throughout, since two far points may lie on other modes.
        if (heights[:LEVEL_STRETCH] > level - SLIGHT_FALL).all():
            distance = DISTANCES[LEVEL_STRETCH - 1]
        elif _has_heavy_tail(finite, level):
            distance = DISTANCES[min(len(finite) - 1, LEVEL_STRETCH)]
        else:
            continue
        coordinate = int(np.argmax(np.abs(direction) / scales))
        found.append(Escape(coordinate, point, point + distance * direction))
    return found


def _has_heavy_tail(heights: np.ndarray, level: float) -> bool:
    """Whether the last of the finite `heights` along a ray fall too slowly to be integrable."""
    if len(heights) < FEWEST_HEIGHTS:
        return False
    earlier_rise, last_rise = np.diff(heights[-3:])
    # A ray that overflows while it climbs ever more slowly, still far below where it began, was crossing a ridge.
    has_overflowed = len(heights) < len(DISTANCES)
    was_crossing = has_overflowed and SLOWEST_FALL < last_rise < earlier_rise and heights[-1] < level - NO_MASS
    return bool(min(earlier_rise, last_rise) > -SLOWEST_FALL and not was_crossing)


def reaches_cut_off(log_density: LogDensity, point: np.ndarray, coordinate: int) -> list[Escape]:
    """The ways along one axis in which the density has not fallen by where it is too large to compute."""
    found = []
    distances = np.append(0, 1.1 ** np.arange(-20, 340))
    for direction in np.outer([1, -1], np.arange(len(point)) == coordinate):
        ray = point + distances[:, None] * direction
        heights = log_density(ray)
        last = int(np.argmin(np.isfinite(heights))) - 1
        if last >= 0 and abs(ray[last, coordinate]) > HUGE_LOG and heights[last] > heights[: last + 1].max() - 3:
            found.append(Escape(coordinate, np.where(direction, 0, point), ray[last]))
    return found


def first_replicate(
    target: Target, point: np.ndarray, coordinate: int, start: int, stop: int
) -> tuple[int, bool] | None:
    """The first step that rules out zero noise along a coordinate, if not in the start; and whether a tie precedes.

    Where a group's effects are integrated out, only its further rows tell the noise from them. The predictive of the
    first such row has infinite information. If that row repeats an earlier one, the posterior turns improper.
    """
    for sign in (-1, 1):  # a deviation or a precision
        ray = point + sign * RUNG * np.outer(np.arange(-8, 13), np.arange(len(point)) == coordinate)
        terms = target.increments(ray, 0, stop)
        prior = target.log_density(ray, Position(0))
        for row, gains, cost in zip(terms[1:], np.diff(terms, axis=0), -np.diff(prior)):
            step = int(((row < ABSURD) & np.isfinite(row)).argmax())
            if step >= max(start, 1) and gains[step] < ABSURD / 2 and gains[:step].sum() > -LEVEL:
                # A tie gains half a rung for a variance, and a whole one for a deviation.
                return step, bool(gains[:step].sum() > max(cost - LEVEL, RUNG / 4))
    return None
