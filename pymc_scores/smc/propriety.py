"""Numerical probes for an improper posterior, one whose density has no finite integral.

Under a flat prior, a posterior is improper if the data leave some direction free: two collinear predictors give a level
ridge, and separation in a logistic regression gives a slope that never falls. So we follow *rays*, straight lines out
from a typical point, and read the *heights* along them, which are the log densities. A ray along which the density does
not fall fast enough to be integrable is an *escape*. Finding none is evidence of propriety, and not a proof.
"""

from dataclasses import dataclass

import numpy as np

from pymc_scores.smc.laplace import LogDensity
from pymc_scores.smc.particles import Position, Target

DISTANCES = 2.0 ** np.arange(2, 36)  # A ray is read at these distances, in units of the posterior's width.
MODEST_DISTANCE = 64  # It is first tried at this distance and at twice this.
CLEAR_FALL = 5.0  # A height that falls by more than this between those two ends the matter.
LEVEL_STRETCH = 6  # Whether a ray is level is judged at this many of the first distances, which reach 128.
SLIGHT_FALL = 0.5  # It is level if its height has fallen by less than this at all of them.
FEWEST_HEIGHTS = 4  # A tail is not judged from fewer finite heights than this.
SLOWEST_FALL = 0.6  # This is a little under log 2 = 0.69, the least fall of an integrable tail as distance doubles.
NO_MASS = 30.0  # A height this far below that of the typical point holds no mass.

# These are for `reaches_cut_off`, whose distances are in the parameter's own units.
FINE_DISTANCES = np.append(0, 1.1 ** np.arange(-20, 340))
HUGE_LOG = 20  # A cut-off nearer to zero than this is a bound of the model itself, and no guard against overflow.
FALL_BEFORE_CUT_OFF = 3  # A density whose log is this far below its highest at the cut-off has fallen by itself.

# These are for `first_replicate`, which moves the log of a noise parameter along a ladder of values.
RUNG = 2.0  # This is the distance from each value to the next.
LADDER = np.arange(-8, 13)  # These are the values, in rungs from the typical point towards zero noise.
ABSURD = -1e6  # This is the log density of a row that is 1,400 standard deviations from its prediction.
LEVEL = 0.1  # A log density that falls by less than this over a rung has not fallen.


@dataclass(frozen=True)
class Escape:
    """A ray along which the density does not fall off."""

    coordinate: int  # the index of the parameter that changes most along it
    near: np.ndarray  # a point near its beginning
    far: np.ndarray  # a point far out on it


def escapes(log_density: LogDensity, point: np.ndarray, scales: np.ndarray, slanted: np.ndarray) -> list[Escape]:
    """The rays from a typical `point` along which the density stays level, or has too heavy a tail.

    We try both ways along each axis, in steps of the posterior's width `scales` on it, and along each row of `slanted`.
    """
    axes = np.concatenate([np.diag(scales), slanted])
    directions = np.concatenate([axes, -axes])
    (first_height,) = log_density(point[None])
    # Almost every ray has fallen by a great deal at a modest distance, and need not be followed.
    modest = log_density(point + MODEST_DISTANCE * directions)
    further = log_density(point + 2 * MODEST_DISTANCE * directions)
    with np.errstate(invalid="ignore"):
        still_falls = modest - further > CLEAR_FALL
        fell_then_overflowed = np.isfinite(modest) & (first_height - modest > CLEAR_FALL) & ~np.isfinite(further)

    found = []
    for direction in directions[~(still_falls | fell_then_overflowed)]:
        heights = log_density(point + DISTANCES[:, None] * direction)
        n_finite = np.argmin(np.append(np.isfinite(heights), False))  # These come before the first that is not finite.
        # Rounding takes a slanted ray off a ridge in the end, so a long level stretch is enough. It must be level
        # throughout, since single far points may lie on other modes.
        if (heights[:LEVEL_STRETCH] > first_height - SLIGHT_FALL).all():
            distance = DISTANCES[LEVEL_STRETCH - 1]
        elif _has_heavy_tail(heights[:n_finite], first_height):
            distance = DISTANCES[min(int(n_finite) - 1, LEVEL_STRETCH)]
        else:
            continue
        coordinate = int(np.argmax(np.abs(direction) / scales))
        found.append(Escape(coordinate, near=point, far=point + distance * direction))
    return found


def _has_heavy_tail(heights: np.ndarray, first_height: float) -> bool:
    """Whether the last finite `heights` along a ray that began at `first_height` fall too slowly to be integrable."""
    if len(heights) < FEWEST_HEIGHTS:
        return False
    earlier_rise, last_rise = np.diff(heights[-3:])
    # A ray that overflows while it climbs ever more slowly, still far below where it began, was crossing a ridge.
    has_overflowed = len(heights) < len(DISTANCES)
    was_crossing = has_overflowed and SLOWEST_FALL < last_rise < earlier_rise and heights[-1] < first_height - NO_MASS
    return bool(min(earlier_rise, last_rise) > -SLOWEST_FALL and not was_crossing)


def reaches_cut_off(log_density: LogDensity, point: np.ndarray, coordinate: int) -> list[Escape]:
    """The rays along one axis on which the density is still high where it is suddenly cut off to zero.

    Some likelihoods are set to zero where a parameter is too large to compute with. That must not pass for a real fall.
    """
    is_moved = np.arange(len(point)) == coordinate
    found = []
    for sign in (1, -1):
        ray = point + FINE_DISTANCES[:, None] * np.where(is_moved, sign, 0)
        heights = log_density(ray)
        # This is the last point before the cut-off. It is −1 if there is no cut-off, or no point before it.
        last = int(np.argmin(np.isfinite(heights))) - 1
        if last < 0:
            continue
        is_huge = abs(ray[last, coordinate]) > HUGE_LOG
        is_still_high = heights[last] > heights[: last + 1].max() - FALL_BEFORE_CUT_OFF
        if is_huge and is_still_high:
            found.append(Escape(coordinate, near=np.where(is_moved, 0, point), far=ray[last]))
    return found


def first_replicate(
    target: Target, point: np.ndarray, coordinate: int, start: int, stop: int
) -> tuple[int, bool] | None:
    """The first step of the data that rules out zero noise, and whether an exact tie comes before it.

    A step is one row or one group of rows, and `coordinate` is the index of a parameter that may be the log of a noise
    scale. The result is None unless such a step is found from step `start` on, and before step `stop`.

    Where group effects are integrated out, only a second row of some group, a replicate, tells the noise from the
    effects. Until then the noise may be zero, so the predictive density of that row has infinite Fisher information.
    If a replicate exactly repeats the earlier row, the likelihood grows without bound as the noise goes to zero, and
    the posterior is improper until a row comes that differs.
    """
    is_moved = np.arange(len(point)) == coordinate
    for sign in (-1, 1):  # Zero noise lies downwards for a standard deviation, and upwards for a precision.
        ladder = point + sign * RUNG * np.outer(LADDER, is_moved)
        log_likelihoods = target.increments(ladder, 0, stop)  # (rungs, steps)
        prior_falls = -np.diff(target.log_density(ladder, Position(0)))  # The posterior after no steps is the prior.
        # At each rung, `gains` is how much each step's log likelihood has risen since the rung before.
        for at_rung, gains, prior_fall in zip(log_likelihoods[1:], np.diff(log_likelihoods, axis=0), prior_falls):
            step = int(((at_rung < ABSURD) & np.isfinite(at_rung)).argmax())  # This is 0 if no step is absurd.
            # The step must also have lost much at this very rung, which shows that less noise is what makes it absurd.
            if step < max(start, 1) or not gains[step] < ABSURD / 2:
                continue
            earlier_gain = gains[:step].sum()
            if earlier_gain > -LEVEL:  # The earlier steps have nothing against less noise.
                # A tie gains half a rung if the parameter is a log variance, and a whole one if it is a log σ, so a
                # quarter tells it from no gain. That gain matters only if the prior does not fall faster.
                follows_a_tie = bool(earlier_gain > max(prior_fall - LEVEL, RUNG / 4))
                return step, follows_a_tie
    return None
