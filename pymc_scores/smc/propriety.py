"""Whether a density has a finite integral, as far as probes can tell."""

from dataclasses import dataclass

import numpy as np

from pymc_scores.smc.laplace import LogDensity
from pymc_scores.smc.particles import Position, Target

RUNG = 2.0  # on a log scale
ABSURD = -1e6  # the log density of a row that is 1,400 standard deviations from its prediction
LEVEL = 0.1  # a log density that falls by less over a rung has not fallen


@dataclass(frozen=True)
class Escape:
    """A ray along which the density does not fall off."""

    coordinate: int  # the one that changes most
    near: np.ndarray
    far: np.ndarray


def escapes(log_density: LogDensity, point: np.ndarray, scales: np.ndarray, slanted: np.ndarray) -> list[Escape]:
    """Follow each axis, and each row of `slanted`, from a typical point, both ways and as far as floats go."""
    directions = np.concatenate([np.diag(scales), slanted])
    distances, found = 2.0 ** np.arange(2, 36), []
    for sign in (1, -1):
        # Almost every ray has fallen by a great deal at a modest distance.
        (level,), modest = log_density(point[None]), log_density(point + sign * 64 * directions)
        further = log_density(point + sign * 128 * directions)
        with np.errstate(invalid="ignore"):
            suspects = ~(modest - further > 5) & (np.isfinite(further) | ~(level - modest > 5) | ~np.isfinite(modest))
        for direction in sign * directions[suspects]:
            heights = log_density(point + distances[:, None] * direction)
            # Rounding bends a slanted ray away from a ridge in the end, so a long level stretch is enough.
            # It must be level throughout: two far points may lie on other modes.
            is_level = bool((heights[:6] > level - 0.5).all())
            reach = int(np.argmin(np.append(np.isfinite(heights), False)))
            # An integrable tail falls by more than log 2 each time the distance doubles.
            rises = np.diff(heights[max(reach - 3, 0) : reach])
            is_tail = reach >= 4 and (rises > -0.6).all()
            # A ray that overflows while it still slows down, far below its origin, was crossing a ridge.
            is_ridge = (
                is_tail and reach < len(heights) and 0.6 < rises[1] < rises[0] and heights[reach - 1] < level - 30
            )
            if is_level or (is_tail and not is_ridge):
                coordinate = int(np.argmax(np.abs(direction) / scales))
                found.append(
                    Escape(coordinate, point, point + distances[5 if is_level else min(reach - 1, 6)] * direction)
                )
    return found


def reaches_cut_off(log_density: LogDensity, point: np.ndarray, coordinate: int) -> list[Escape]:
    """The ways along one axis in which the density has not fallen by where it is too large to compute."""
    found, distances = [], np.append(0, 1.1 ** np.arange(-20, 340))
    for direction in np.outer([1, -1], np.arange(len(point)) == coordinate):
        ray = point + distances[:, None] * direction
        heights = log_density(ray)
        last = int(np.argmin(np.isfinite(heights))) - 1
        if last >= 0 and abs(ray[last, coordinate]) > 20 and heights[last] > heights[: last + 1].max() - 3:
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
        terms, prior = target.increments(ray, 0, stop), target.log_density(ray, Position(0))
        for row, gains, cost in zip(terms[1:], np.diff(terms, axis=0), -np.diff(prior)):
            step = int(((row < ABSURD) & np.isfinite(row)).argmax())
            if step >= max(start, 1) and gains[step] < ABSURD / 2 and gains[:step].sum() > -LEVEL:
                # A tie gains half a rung for a variance, and a whole one for a deviation.
                return step, bool(gains[:step].sum() > max(cost - LEVEL, RUNG / 4))
    return None
