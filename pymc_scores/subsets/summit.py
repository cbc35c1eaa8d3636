"""Find the maximum of one log likelihood from a poor start, whatever the units of its parameters.

Steps and tolerances mean nothing in raw units. So we build a frame: a set of about uncorrelated axes, each scaled so
that the second derivative along it is about −1. An axis is then about one standard error long. We climb in that frame
by BFGS, and build a new frame where we arrive. A height is a value of the log likelihood. The search stays in the span
of some given `directions`, which are the rows of a matrix with a column for each parameter.

``climb(surface, origin, axes, starts)`` runs a batch of climbs over the points origin + z @ axes, one from each row z
of `starts`, and gives the final z and height of each. `curvatures` gives minus the Hessian in z, by finite differences.
Both take a set of axes for each member of their batch. ``surface.along`` gives the heights and the gradients in z.

A likelihood may level off without a peak, as it does when a variance goes to zero on a log scale, or when a predictor
separates binary responses. We call such a direction a plateau. A later fit that starts on a plateau sees no slope and
stays there. So beside the greatest height we return an inner point, which lies at the edge of the plateau.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pymc_scores.smc.laplace import coordinate_scales
from pymc_scores.subsets.ascent import LikelihoodSurface, climb, curvatures
from pymc_scores.subsets.design import ALIASED_WITH_KEPT

FRAME_ROUNDS = 6  # The most rounds of scaling and rotating a frame. Each removes several digits of collinearity.
UNCORRELATED = 0.1  # A frame will do once the least curvature in any direction is above this.
NO_SLOPE = 1e-8  # The likelihood ignores an axis along which it does not bend and has less slope than this.
CLIMBS = 12  # If the height is still rising after this many climbs, there is taken to be no maximum.
NEGLIGIBLE = 0.05  # Two maxima whose heights differ by less than this count as equally high.
NO_GAIN = NEGLIGIBLE / 10  # A move that gains less height than this is no progress.
LOCAL_STEP = 0.1  # The curvature at a point is measured over this share of an axis.
PLATEAU = 0.03  # A direction with less curvature than this is a plateau.
PLATEAU_SCAN = np.linspace(-1.5, 1.5, 129)  # Where a plateau is inspected, in lengths of an axis.
EDGE_OF_PLATEAU = 0.5  # The fall in height that marks the edge of a plateau, or a valley between two peaks.
MOST_PLATEAUS = 6  # The most plateaus that we try to leave. Many more are a sign of separation, which no start cures.
# How far each random start lies from the estimate, in units of the uncertainty that one observation would leave. Only
# the far ones can find a distant cluster under a likelihood with heavy tails.
OTHER_STARTS = np.r_[np.ones(8), np.geomspace(2, 64, 10)]
MOST_RIVALS = 3  # The most other local maxima that are kept, and the most rounds of random starts.


@dataclass(frozen=True, eq=False)
class Frame:
    """A set of scaled axes, and the original directions in terms of them."""

    axes: np.ndarray  # (axes, parameters): the change in the parameters along each axis.
    images: np.ndarray  # (directions, axes): the coordinates on those axes of each of the given directions.


@dataclass(frozen=True, eq=False)
class Summit:
    """The result of maximising a log likelihood."""

    height: float
    has_maximum: bool  # It is false if the likelihood seems to have no upper bound.
    plateaus: np.ndarray  # Its rows are the directions in which the likelihood levels off at the top.
    # The parameters at the top, or at a point a little below it that is on no plateau. With no maximum it is the start.
    inner: np.ndarray
    rivals: list[np.ndarray] = field(default_factory=list)  # The parameters at other local maxima.


def highest_summit(surface: LikelihoodSurface, start: np.ndarray, directions: np.ndarray, n: int) -> Summit:
    """The highest maximum that is found from `start` and from random points, for a likelihood of n observations.

    We climb from random points around the best maximum so far, and repeat if one of them ends higher.
    """
    best = _summit_from(surface, start, directions)
    rng = np.random.default_rng(0)
    for _ in range(MOST_RIVALS):
        axes = information_frame(surface, best.inner, directions).axes
        if not (best.has_maximum and len(axes)):
            break
        # One observation would leave √n standard errors, and a standard Normal vector is about √len(axes) long.
        starts = OTHER_STARTS[:, None] * rng.normal(size=(len(OTHER_STARTS), len(axes))) * np.sqrt(n / len(axes))
        ends = climb(surface, best.inner, np.broadcast_to(axes, (len(starts), *axes.shape)), starts)
        highest_first = [k for k in np.argsort(-ends.heights) if ends.has_converged[k]]
        peaks = [best.inner + ends.z[k] @ axes for k in highest_first]
        winner = best
        if peaks and ends.heights[highest_first[0]] > best.height + NEGLIGIBLE:
            challenger = _summit_from(surface, peaks[0], directions)
            if challenger.has_maximum:
                winner = challenger
            else:  # That climb was on its way to infinity, so its end is no peak.
                peaks = peaks[1:]
        has_improved = winner is not best
        rivals = _distinct_peaks(surface, winner.inner, [*peaks, best.inner, *best.rivals])
        best = replace(winner, rivals=rivals)
        if not has_improved:
            break
    return best


def information_frame(surface: LikelihoodSurface, point: np.ndarray, directions: np.ndarray) -> Frame:
    """A frame in which the observed information at the point is the identity.

    An eigenvalue of the information that is negative is taken by its size, and a small one is raised to UNCORRELATED.
    """
    frame = _frame(surface, point, directions)
    values, vectors = _local_curvature(surface, point, frame.axes)
    roots = np.sqrt(np.abs(values).clip(UNCORRELATED))
    return Frame((vectors / roots).T @ frame.axes, frame.images @ (vectors * roots))


def _frame(surface: LikelihoodSurface, point: np.ndarray, directions: np.ndarray) -> Frame:
    """A frame at the point: scale the axes, rotate them to the principal axes of the curvature, and repeat.

    An axis along which the likelihood neither bends nor slopes is aliased, which means that the data say nothing about
    it. It is dropped.
    """
    axes = directions
    images = np.eye(len(axes))
    # Each axis in terms of the axes after their first scaling. One that has been stretched enormously since then bends
    # only through rounding errors, and is aliased too. A relative size below ALIASED_WITH_KEPT is rounding.
    in_first_axes = np.eye(len(axes))
    for turn in range(FRAME_ROUNDS):
        lengths = _bending_lengths(surface, point, axes)
        if turn > 0:
            in_first_axes = in_first_axes * lengths[:, None]
        is_identified = (lengths > 0) & (np.linalg.norm(in_first_axes, axis=1) < 1 / ALIASED_WITH_KEPT)
        axes = axes[is_identified] * lengths[is_identified, None]
        images = images[:, is_identified] / lengths[is_identified]
        in_first_axes = in_first_axes[is_identified]
        if not len(axes) or turn == FRAME_ROUNDS - 1:
            break
        # Over a whole axis even a plateau shows some curvature, so that only aliased directions have none.
        (curvature,) = curvatures(surface, point, axes[None], np.zeros((1, len(axes))), step=1)
        _, values, rotation = np.linalg.svd(curvature)
        if values[-1] > UNCORRELATED:
            break
        axes = rotation @ axes
        images = images @ rotation.T
        in_first_axes = rotation @ in_first_axes
    return Frame(axes, images)


def _bending_lengths(surface: LikelihoodSurface, point: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """For each axis, the multiple of it over which the log likelihood bends by about 1.

    If it never bends, the result is 1 for an axis along which it slopes, and 0 for one that it ignores.
    """
    if not len(axes):
        return np.empty(0)
    origin = np.zeros(len(axes))
    lengths = coordinate_scales(lambda z: surface.heights(point + z @ axes), origin, if_straight=np.nan)
    _, (slopes,) = surface.along(point, axes, origin[None])
    if_straight = np.where(np.abs(slopes) > NO_SLOPE, 1, 0)
    return np.where(np.isnan(lengths), if_straight, lengths)


def _local_curvature(surface: LikelihoodSurface, point: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of minus the Hessian at the point, in the coordinates of these axes."""
    if not len(axes):
        return np.empty(0), np.empty((0, 0))
    (curvature,) = curvatures(surface, point, axes[None], np.zeros((1, len(axes))), LOCAL_STEP)
    return np.linalg.eigh((curvature + curvature.T) / 2)


def _plateaus(surface: LikelihoodSurface, point: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The directions in which the likelihood hardly bends at the point, with shape (plateaus, parameters)."""
    values, vectors = _local_curvature(surface, point, axes)
    return vectors[:, values < PLATEAU].T @ axes


def _summit_from(surface: LikelihoodSurface, start: np.ndarray, directions: np.ndarray) -> Summit:
    """The local maximum that is reached from `start`, by climbing in a new frame until a climb gains nothing."""
    point = start
    (height,) = surface.heights(point[None])
    plateaus = directions[:0]
    for _ in range(CLIMBS):
        axes = _frame(surface, point, directions).axes
        if not len(axes):
            return Summit(height, has_maximum=True, plateaus=axes, inner=point)
        plateaus = _plateaus(surface, point, axes)
        # A plateau may hide a higher point beyond its edge.
        lines = [point + PLATEAU_SCAN[:, None] * plateau for plateau in plateaus[:MOST_PLATEAUS]]
        scanned = np.vstack([point, *lines])
        gains = surface.heights(scanned) - height
        origin = scanned[gains.argmax()] if gains.max() > NO_GAIN else point
        end = climb(surface, origin, axes[None], np.zeros((1, len(axes))))
        gain = end.heights[0] - height
        point = origin + end.z[0] @ axes
        height = end.heights[0]
        if end.has_converged[0] and gain < NO_GAIN:
            inner = _off_plateaus(surface, point, directions, plateaus)
            return Summit(height, has_maximum=True, plateaus=plateaus, inner=inner)
    return Summit(height, has_maximum=False, plateaus=plateaus, inner=start)


def _off_plateaus(
    surface: LikelihoodSurface, point: np.ndarray, directions: np.ndarray, plateaus: np.ndarray
) -> np.ndarray:
    """The point, moved along each plateau in turn to the nearest place where the likelihood has clearly fallen."""
    nearest_first = PLATEAU_SCAN[np.argsort(np.abs(PLATEAU_SCAN))]
    for _ in range(min(len(plateaus), MOST_PLATEAUS)):
        scanned = point + nearest_first[:, None] * plateaus[0]
        heights = surface.heights(scanned)
        is_past_the_edge = np.isfinite(heights) & (heights < heights[0] - EDGE_OF_PLATEAU)
        point = scanned[is_past_the_edge.argmax()]  # If there is no edge, this is the point itself.
        plateaus = _plateaus(surface, point, _frame(surface, point, directions).axes)
        if not len(plateaus):
            break
    return point


def _distinct_peaks(surface: LikelihoodSurface, top: np.ndarray, peaks: list[np.ndarray]) -> list[np.ndarray]:
    """The first few `peaks` that are separate from the `top` and from each other.

    Two peaks are separate if the likelihood halfway between them is clearly lower than at both.
    """
    found = [top]
    for peak in peaks:
        heights = surface.heights(np.array([peak, *found]))
        lower_end = np.minimum(heights[0], heights[1:])
        halfway = surface.heights((peak + np.array(found)) / 2)
        if len(found) <= MOST_RIVALS and (halfway < lower_end - EDGE_OF_PLATEAU).all():
            found.append(peak)
    return found[1:]
