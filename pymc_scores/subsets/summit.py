"""Find the top of one likelihood from far away, whatever the units of its parameters, and the shape that it has there.

Steps and tolerances mean nothing in raw units. So the search builds a frame: axes along each of which the log
likelihood bends by about 1, and which are about uncorrelated. It climbs in that frame, and builds a new one where it
arrives.

A likelihood may only level off, as it does when a variance goes to zero or when data are separated. A fit that starts
on such a plateau sees no slope and stays. So beside the top, the search gives an inner point, at the plateau's edge.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pymc_scores.smc.laplace import coordinate_scales
from pymc_scores.subsets.ascent import LikelihoodSurface, climb, curvatures
from pymc_scores.subsets.design import ALIASED_WITH_KEPT

FRAME_ROUNDS = 6  # each removes several digits of collinearity
UNCORRELATED = 0.1  # a frame will do once its least curvature is this much
NO_SLOPE = 1e-8
CLIMBS = 12
NEGLIGIBLE = 0.05  # a gain in log likelihood
# The curvature at a point is taken over this share of an axis, and under this much the likelihood has levelled off.
LOCAL_STEP = 0.1
PLATEAU = 0.03
PLATEAU_SCAN = np.linspace(-1.5, 1.5, 129)  # lengths of an axis
EDGE_OF_PLATEAU = 0.5  # the fall in log likelihood that marks it
MOST_PLATEAUS = 6  # that are left, one at a time. Many more are a sign of separation, which no start can cure
# How far each other start lies from the estimate, in units of the uncertainty that one observation would leave. Only
# the far ones can find a distant cluster under a likelihood with heavy tails.
OTHER_STARTS = np.r_[np.ones(8), np.geomspace(2, 64, 10)]
MOST_RIVALS = 3


@dataclass(frozen=True, eq=False)
class Frame:
    axes: np.ndarray  # a row for each, in the parameters
    images: np.ndarray  # a row for each of the directions that were given, in the axes


@dataclass(frozen=True, eq=False)
class Summit:
    height: float
    has_maximum: bool  # false if the likelihood seems to have no bound
    plateaus: np.ndarray  # its rows are the directions in which the likelihood levels off at the top
    inner: np.ndarray  # the top, or a point a little below it that is on no plateau
    rivals: list[np.ndarray] = field(default_factory=list)  # other local maxima


def highest_summit(surface: LikelihoodSurface, start: np.ndarray, directions: np.ndarray, n: int) -> Summit:
    """The highest maximum that is found in the span of the `directions`, from `start` and from random points."""
    best = _summit_from(surface, start, directions)
    rng = np.random.default_rng(0)
    for _ in range(MOST_RIVALS):
        axes = information_frame(surface, best.inner, directions).axes
        if not (best.has_maximum and len(axes)):
            break
        starts = OTHER_STARTS[:, None] * rng.normal(size=(len(OTHER_STARTS), len(axes))) * np.sqrt(n / len(axes))
        ends = climb(surface, best.inner, np.broadcast_to(axes, (len(starts), *axes.shape)), starts)
        order = [k for k in np.argsort(-ends.heights) if ends.has_converged[k]]
        peaks = [best.inner + ends.z[k] @ axes for k in order]
        is_beaten = bool(order) and ends.heights[order[0]] > best.height + NEGLIGIBLE
        higher = _summit_from(surface, peaks[0], directions) if is_beaten else best
        if not higher.has_maximum:
            higher = best
            peaks = peaks[1:]
        rivals = _apart(surface, higher.inner, [*peaks, best.inner, *best.rivals])
        is_last = higher is best
        best = replace(higher, rivals=rivals)
        if is_last:
            break
    return best


def information_frame(surface: LikelihoodSurface, point: np.ndarray, directions: np.ndarray) -> Frame:
    """A frame in which the observed information at the point is the identity, as far as it is positive."""
    frame = _frame(surface, point, directions)
    values, vectors = _local_curvature(surface, point, frame.axes)
    roots = np.sqrt(np.abs(values).clip(UNCORRELATED))
    return Frame((vectors / roots).T @ frame.axes, frame.images @ (vectors * roots))


def _frame(surface: LikelihoodSurface, point: np.ndarray, directions: np.ndarray) -> Frame:
    """Scale the axes, turn them to those of the curvature, and repeat.

    An axis that never bends is aliased, and goes.
    """
    axes = directions
    images = np.eye(len(axes))
    in_first_axes = np.eye(len(axes))
    for turn in range(FRAME_ROUNDS):
        lengths = _bending_lengths(surface, point, axes)
        in_first_axes = in_first_axes * (lengths[:, None] if turn else 1)
        is_seen = (lengths > 0) & (np.linalg.norm(in_first_axes, axis=1) < 1 / ALIASED_WITH_KEPT)
        axes = axes[is_seen] * lengths[is_seen, None]
        images = images[:, is_seen] / lengths[is_seen]
        in_first_axes = in_first_axes[is_seen]
        if not len(axes) or turn == FRAME_ROUNDS - 1:
            break
        # Over a whole axis even a plateau shows some curvature, so that only aliased directions have none.
        _, values, turned = np.linalg.svd(curvatures(surface, point, axes[None], np.zeros((1, len(axes))), step=1)[0])
        if values[-1] > UNCORRELATED:
            break
        axes = turned @ axes
        images = images @ turned.T
        in_first_axes = turned @ in_first_axes
    return Frame(axes, images)


def _bending_lengths(surface: LikelihoodSurface, point: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """For each axis, the multiple over which the likelihood bends by 1. It is 0 if the likelihood ignores the axis."""
    if not len(axes):
        return np.empty(0)
    origin = np.zeros(len(axes))
    lengths = coordinate_scales(lambda z: surface.heights(point + z @ axes), origin, if_straight=np.nan)
    (slopes,) = surface.along(point, axes, origin[None])[1]
    return np.where(np.isnan(lengths), np.where(np.abs(slopes) > NO_SLOPE, 1, 0), lengths)


def _local_curvature(surface: LikelihoodSurface, point: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Its eigenvalues and eigenvectors, in these axes."""
    if not len(axes):
        return np.empty(0), np.empty((0, 0))
    (curvature,) = curvatures(surface, point, axes[None], np.zeros((1, len(axes))), LOCAL_STEP)
    return np.linalg.eigh((curvature + curvature.T) / 2)


def _plateaus(surface: LikelihoodSurface, point: np.ndarray, axes: np.ndarray) -> np.ndarray:
    values, vectors = _local_curvature(surface, point, axes)
    return vectors[:, values < PLATEAU].T @ axes


def _summit_from(surface: LikelihoodSurface, start: np.ndarray, directions: np.ndarray) -> Summit:
    point = start
    (height,) = surface.heights(point[None])
    plateaus = directions[:0]
    for _ in range(CLIMBS):
        axes = _frame(surface, point, directions).axes
        if not len(axes):
            return Summit(height, has_maximum=True, plateaus=axes, inner=point)
        plateaus = _plateaus(surface, point, axes)
        # A plateau may hide a higher point beyond its edge.
        scanned = np.vstack([point, *(point + PLATEAU_SCAN[:, None] * own for own in plateaus[:MOST_PLATEAUS])])
        gains = surface.heights(scanned) - height
        origin = scanned[gains.argmax()] if gains.max() > NEGLIGIBLE / 10 else point
        end = climb(surface, origin, axes[None], np.zeros((1, len(axes))))
        gain = end.heights[0] - height
        point = origin + end.z[0] @ axes
        height = end.heights[0]
        if end.has_converged[0] and gain < NEGLIGIBLE / 10:
            inner = _off_plateaus(surface, point, directions, plateaus)
            return Summit(height, has_maximum=True, plateaus=plateaus, inner=inner)
    return Summit(height, has_maximum=False, plateaus=plateaus, inner=start)


def _off_plateaus(
    surface: LikelihoodSurface, point: np.ndarray, directions: np.ndarray, plateaus: np.ndarray
) -> np.ndarray:
    """The nearest point at the edge of each plateau in turn."""
    nearest_first = PLATEAU_SCAN[np.argsort(np.abs(PLATEAU_SCAN))]
    for _ in range(min(len(plateaus), MOST_PLATEAUS)):
        scanned = point + nearest_first[:, None] * plateaus[0]
        heights = surface.heights(scanned)
        is_past_the_edge = np.isfinite(heights) & (heights < heights[0] - EDGE_OF_PLATEAU)
        point = scanned[is_past_the_edge.argmax()]
        plateaus = _plateaus(surface, point, _frame(surface, point, directions).axes)
        if not len(plateaus):
            break
    return point


def _apart(surface: LikelihoodSurface, top: np.ndarray, peaks: list[np.ndarray]) -> list[np.ndarray]:
    """The first few peaks that a valley parts from the top, and from each other."""
    found = [top]
    for peak in peaks:
        ends = surface.heights(np.array([peak, *found]))
        valleys = surface.heights((peak + np.array(found)) / 2)
        if len(found) <= MOST_RIVALS and (valleys < np.minimum(ends[0], ends[1:]) - EDGE_OF_PLATEAU).all():
            found.append(peak)
    return found[1:]
