"""Sub-models of any smooth likelihood, fitted a batch at a time on one compiled function.

The smallest and the full model are fitted first, with care: see `summit.py`. The full model's information then gives
the coordinates, and each sub-model starts from its own nearest point to the full model's estimate.
"""

from dataclasses import dataclass, field

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.exact.zellner import over_g
from pymc_scores.subsets.ascent import Ascent, LikelihoodSurface, climb, curvatures
from pymc_scores.subsets.design import Coordinates, SearchDesign, design_of
from pymc_scores.subsets.family import Ending, Estimates, Family, Fits
from pymc_scores.subsets.summit import NEGLIGIBLE, highest_summit, information_frame

FADED = 1e4  # a variance that has grown this much since the smallest model shows a likelihood that only levels off
INVOLVED = 0.1  # the least share of a plateau's direction by which the terms take part in it
DIFFERENCE_STEP = 0.01  # standard errors, for the curvature at an estimate
# Added to the curvature in the kept parameters, of about 1, so that one on a plateau spoils no other's variance.
RIDGE = 1e-3


@dataclass(frozen=True, eq=False)
class Smooth(Family):
    """The `origin` is at the smallest model's estimate."""

    surface: LikelihoodSurface
    floor: float  # the smallest model's greatest log likelihood
    starts: list[np.ndarray]  # the full model's estimate, then the smallest's, then other modes; with the rows of X
    tries_every_start: bool
    has_several_modes: bool
    may_be_separated: bool
    is_on_plateau: np.ndarray  # for each coordinate
    most_directions: int  # that a model can have, and still have a maximum
    # For a sub-model that was found to fit worse than one inside it: the estimate of that one.
    restarts: dict[bytes, np.ndarray] = field(default_factory=dict)
    most_listed = 2**12
    averaged = 400

    @property
    def has_no_estimate(self) -> np.ndarray:
        return self.design.is_unidentified | self.is_on_plateau

    def fit(self, masks: np.ndarray) -> Fits:
        bases = self.design.bases(masks)
        top, outcomes = self._maximised(masks, bases)
        _, gains = self._weighed(bases, top, outcomes)
        log_bf, _, _ = over_g(self.n, self.design.ranks(masks), gains)
        return Fits(np.where(outcomes == Ending.NO_MAXIMUM, -np.inf, log_bf), outcomes, top.heights)

    def estimates(self, masks: np.ndarray) -> Estimates:
        bases = self.design.bases(masks)
        axes = self.design.axes(bases)
        top, outcomes = self._maximised(masks, bases)
        z, gains = self._weighed(bases, top, outcomes)
        ranks = self.design.ranks(masks)
        _, shrinkage, shrinkage_variance = over_g(self.n, ranks, gains)

        curvature = curvatures(self.surface, self.origin, axes, z, DIFFERENCE_STEP)
        is_term = np.arange(z.shape[1]) >= self.design.n_kept
        is_separated = outcomes == Ending.SEPARATED
        of_prior = np.where(is_separated, self._prior_precision(z, ranks), 0)
        added = np.where(is_term, of_prior[:, None], RIDGE) + ~axes.any(axis=2)
        covariance = np.linalg.pinv((curvature + curvature.mT) / 2 + added[:, None] * np.eye(z.shape[1]))
        # The mode of a separated sub-model has been shrunk by the prior already.
        shrinkage = np.where(is_separated, 1, shrinkage)
        return Estimates(axes, z, covariance, shrinkage, np.where(is_separated, 0, shrinkage_variance))

    def restart(self, masks: np.ndarray, inner: np.ndarray) -> None:
        """From now on, start each of these sub-models from the estimate of an `inner` one too."""
        bases = self.design.bases(inner)
        top, _ = self._maximised(inner, bases)
        kept, terms = np.split(top.z, [self.design.n_kept], axis=1)
        points = kept @ self.design.kept.T + (terms[:, None] @ bases)[:, 0] @ self.design.columns.T
        self.restarts.update(zip((mask.tobytes() for mask in masks), points))

    def _maximised(self, masks: np.ndarray, bases: np.ndarray) -> tuple[Ascent, np.ndarray]:
        """Each sub-model's highest point, and its `Ending`."""
        axes = self.design.axes(bases)
        starts = [self.design.projected(bases, start) for start in self.starts]
        if not self.tries_every_start:
            # Far from the full model its information misleads, and the smallest model's estimate is the better start.
            is_poor = self.surface.along(self.origin, axes, starts[0])[0] < self.floor
            starts[0][is_poor], starts[1][is_poor] = starts[1][is_poor], starts[0][is_poor]
        best = climb(self.surface, self.origin, axes, starts[0])

        def try_again(places: np.ndarray, start: np.ndarray) -> None:
            if not places.size:
                return
            other = climb(self.surface, self.origin, axes[places], start)
            is_better = other.has_converged & (~best.has_converged[places] | (other.heights > best.heights[places]))
            for name, values in vars(best).items():
                values[places[is_better]] = getattr(other, name)[is_better]

        for start in starts[1:]:
            has_failed = ~best.has_converged | (best.heights < self.floor - NEGLIGIBLE)
            places = np.flatnonzero(has_failed | self.tries_every_start)
            try_again(places, start[places])
        if self.restarts:
            places = np.flatnonzero([mask.tobytes() in self.restarts for mask in masks])
            own = [self.design.projected(bases[[k]], self.restarts[masks[k].tobytes()])[0] for k in places]
            try_again(places, np.array(own))

        outcomes = np.full(len(masks), Ending.MAXIMUM)
        if self.may_be_separated:
            outcomes[best.variances[:, self.design.n_kept :].sum(axis=1) > FADED] = Ending.SEPARATED
        is_too_large = self.design.n_kept + self.design.ranks(masks) > self.most_directions
        outcomes[~best.has_converged | is_too_large] = Ending.NO_MAXIMUM
        return best, outcomes

    def _weighed(self, bases: np.ndarray, top: Ascent, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The point at which each sub-model is weighed, and its gain in deviance there.

        That is its maximum. A separated one has none, and is weighed at its mode under Zellner and Siow's prior. For k
        coefficients z in these coordinates, that prior is the Cauchy density (1 + z′z/n)^(−(k + 1)/2).
        """
        z = top.z.copy()
        heights = np.where(outcomes == Ending.NO_MAXIMUM, self.floor, top.heights)
        separated = np.flatnonzero(outcomes == Ending.SEPARATED)
        if separated.size:
            axes = self.design.axes(bases[separated])
            ranks = bases[separated].any(axis=2).sum(axis=1)

            def log_prior(z: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                terms = np.where(np.arange(z.shape[1]) >= self.design.n_kept, z, 0)
                heights = -(ranks[places] + 1) / 2 * np.log1p(np.vecdot(terms, terms) / self.n)
                return heights, -self._prior_precision(z, ranks[places])[:, None] * terms

            z[separated] = climb(self.surface, self.origin, axes, np.zeros_like(z[separated]), log_prior).z
            heights[separated] = self.surface.along(self.origin, axes, z[separated])[0]
        return z, 2 * (heights - self.floor)

    def _prior_precision(self, z: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The mean of 1/g, given the terms' coefficients."""
        terms = z[:, self.design.n_kept :]
        return (ranks + 1) / (self.n + np.vecdot(terms, terms))


def smooth_model(
    surface: LikelihoodSurface, initial: np.ndarray, coordinates: Coordinates, n: int, n_values: int
) -> Smooth:
    start = initial.copy()
    start[coordinates.searched] = 0
    if not np.isfinite(surface.heights(start[None])).all():
        raise ScoreError(
            "Without its terms, the likelihood is zero at the initial point. Keep an intercept, or set initval=."
        )
    smallest = highest_summit(surface, start, coordinates.kept, n)
    if not smallest.has_maximum:
        raise ScoreError(
            "Even without its terms the likelihood has no maximum that could be found, so nothing is left to explain. "
            "Keep fewer terms, or set initval=."
        )
    every_direction = np.eye(len(start))
    full = highest_summit(surface, smallest.inner, every_direction, n)

    # Under separation the full model's information fades to nothing, so the smallest model's takes its place.
    frame = information_frame(surface, smallest.inner, every_direction)
    design = design_of(frame.images.T, coordinates)
    separating = _share_of_terms(full.plateaus @ frame.images, design) > INVOLVED
    may_be_separated = bool(separating.any()) or not full.has_maximum
    modes = [smallest.inner, *smallest.rivals, *full.rivals]
    if not may_be_separated:
        frame = information_frame(surface, full.inner, every_direction)
        design = design_of(frame.images.T, coordinates)
    first = smallest.inner if may_be_separated else full.inner

    plateaus = np.vstack([smallest.plateaus, full.plateaus[~separating]])
    # A parameter has no estimate if going along a plateau changes it by more than its standard error.
    is_on_plateau = (np.abs(plateaus) > np.linalg.norm(frame.axes, axis=0)).any(axis=0)
    has_several_modes = bool(smallest.rivals or full.rivals)
    return Smooth(
        design=design,
        origin=smallest.inner,
        n=n,
        method="from each sub-model's gain in deviance, under Zellner and Siow's prior",
        surface=surface,
        floor=smallest.height,
        starts=[(point - smallest.inner) @ frame.images for point in (first, *modes)],
        tries_every_start=has_several_modes or (bool(len(plateaus)) and not may_be_separated),
        has_several_modes=has_several_modes,
        may_be_separated=may_be_separated,
        is_on_plateau=is_on_plateau,
        most_directions=n_values,
    )


def _share_of_terms(directions: np.ndarray, design: SearchDesign) -> np.ndarray:
    """How much of each direction, given with the rows of X, the kept parameters cannot follow."""
    beyond = directions - directions @ design.kept @ design.kept.T
    return np.linalg.norm(beyond, axis=1) / np.linalg.norm(directions, axis=1)
