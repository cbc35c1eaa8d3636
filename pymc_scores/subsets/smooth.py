"""Variable selection for any smooth likelihood, by maximising it numerically for a batch of sub-models at a time.

A term is a set of coefficients that a sub-model may fix at zero. The smallest model has no terms, only the parameters
that are always kept, and the full model has all of them. A batch of sub-models is given by `masks`, a boolean matrix
with shape (sub-models, terms). Each gets a Bayes factor from its gain in deviance over the smallest model, under the
g-prior of Zellner and Siow: see Held, Sabanés Bové and Gravestock (2015).

The smallest and the full model are fitted first, with care. We then take a matrix X whose XᵀX is the full model's
information, and treat it like a design matrix. It gives each sub-model coordinates z in which its information is about
the identity, and a start: its nearest point to the full model's estimate. A height is a value of the log likelihood.

A likelihood may level off without a peak, and we call such a direction a plateau. If the terms' coefficients run to
infinity along it, as when a predictor splits binary responses perfectly, the sub-model is called separated.
"""

from dataclasses import dataclass, field

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.exact.zellner import over_g
from pymc_scores.subsets.ascent import Ascent, LikelihoodSurface, climb, curvatures
from pymc_scores.subsets.design import Coordinates, SearchDesign, design_of
from pymc_scores.subsets.family import Ending, Estimates, Family, Fits
from pymc_scores.subsets.summit import NEGLIGIBLE, highest_summit, information_frame

# The variance of a coordinate is about 1 at the smallest model. If the terms' variances add up to more than this at the
# end of a fit, the likelihood has levelled off, and the sub-model is separated.
FADED = 1e4
INVOLVED = 0.1  # A plateau shows separation if more than this share of its direction lies beyond the kept parameters.
DIFFERENCE_STEP = 0.01  # The step for the curvature at an estimate, in standard errors.
# This is added to the curvature in the kept parameters, which is about 1, so that a parameter on a plateau does not
# spoil the variances of the others.
RIDGE = 1e-3


@dataclass(frozen=True, eq=False)
class Smooth(Family):
    """The sub-models of a smooth likelihood. The parameters of each are `origin` + z @ its axes.

    The `origin` is the smallest model's estimate. A start is held as X(θ − origin), so that projecting it on the
    columns of a sub-model gives that sub-model's nearest point.

    `design` holds X in two parts: `kept`, which has `n_kept` orthonormal columns for the kept parameters, and
    `columns`, the terms' columns as residuals from those. A sub-model's *basis* combines its own `columns` into
    orthonormal ones, and its *rank* is their number. Its *axes* are the change in the parameters for each coordinate
    of z. The first `n_kept` coordinates are the kept ones, and the rest belong to the terms.

    `n` is the number of observations in the prior of g, and `over_g` integrates over that prior.
    """

    surface: LikelihoodSurface  # It gives the height and its gradient at a batch of points.
    floor: float  # The smallest model's greatest log likelihood, which every sub-model should reach.
    # The full model's estimate, then the smallest model's, then any other modes. If `may_be_separated`, the smallest
    # model's estimate takes the first place too.
    starts: list[np.ndarray]
    tries_every_start: bool  # If not, the further starts are used only where a fit has failed.
    has_several_modes: bool  # Whether the smallest or the full model has other local maxima, called its `rivals`.
    may_be_separated: bool  # Whether the full model is separated, or has no maximum.
    is_on_plateau: np.ndarray  # For each parameter, whether it lies on a plateau that is not due to the terms.
    most_directions: int  # A sub-model with more free parameters than this, the number of data values, has no maximum.
    # A further start, by mask, for each sub-model that was found to fit worse than one with a term fewer.
    restarts: dict[bytes, np.ndarray] = field(default_factory=dict)
    most_listed = 2**12  # With more sub-models than this, they are sampled.
    averaged = 400  # The number of draws of a sub-model over which the coefficients are averaged.

    @property
    def has_no_estimate(self) -> np.ndarray:
        """For each parameter, whether it is aliased with other kept parameters, or lies on a plateau."""
        return self.design.is_unidentified | self.is_on_plateau

    def fit(self, masks: np.ndarray) -> Fits:
        """The log Bayes factor of each sub-model, which is −inf if it has no maximum."""
        bases = self.design.bases(masks)
        top, outcomes = self._maximised(masks, bases)
        _, gains = self._weighed(bases, top, outcomes)
        log_bf, _, _ = over_g(self.n, self.design.ranks(masks), gains)
        return Fits(np.where(outcomes == Ending.NO_MAXIMUM, -np.inf, log_bf), outcomes, top.heights)

    def estimates(self, masks: np.ndarray) -> Estimates:
        """The estimate of each sub-model's coordinates, with the inverse of the curvature there as its covariance."""
        bases = self.design.bases(masks)
        axes = self.design.axes(bases)
        top, outcomes = self._maximised(masks, bases)
        z, gains = self._weighed(bases, top, outcomes)
        ranks = self.design.ranks(masks)
        # Averaging over the prior of g gives the posterior mean and variance of the shrinkage factor g/(1 + g).
        _, shrinkage, shrinkage_variance = over_g(self.n, ranks, gains)

        curvature = curvatures(self.surface, self.origin, axes, z, DIFFERENCE_STEP)
        is_term = np.arange(z.shape[1]) >= self.design.n_kept
        is_separated = outcomes == Ending.SEPARATED
        of_prior = np.where(is_separated, self._prior_precision(z, ranks), 0)
        # Axes of zeros pad the smaller sub-models. A curvature of 1 there keeps the matrix invertible.
        of_padding = np.where(axes.any(axis=2), 0, 1)
        added = np.where(is_term, of_prior[:, None], RIDGE) + of_padding
        covariance = np.linalg.pinv((curvature + curvature.mT) / 2 + added[:, None] * np.eye(z.shape[1]))
        # The mode of a separated sub-model has been shrunk by the prior already.
        shrinkage = np.where(is_separated, 1, shrinkage)
        return Estimates(axes, z, covariance, shrinkage, np.where(is_separated, 0, shrinkage_variance))

    def restart(self, masks: np.ndarray, inner: np.ndarray) -> None:
        """In later fits, start each of these sub-models also from the estimate of the matching row of `inner`.

        `inner` holds masks too: for each of these sub-models, one that is nested in it.
        """
        bases = self.design.bases(inner)
        top, _ = self._maximised(inner, bases)
        kept, terms = np.split(top.z, [self.design.n_kept], axis=1)
        # Each estimate is turned from its own coordinates z into X(θ − origin), the form in which starts are held.
        points = kept @ self.design.kept.T + (terms[:, None] @ bases)[:, 0] @ self.design.columns.T
        self.restarts.update(zip((mask.tobytes() for mask in masks), points))

    def _maximised(self, masks: np.ndarray, bases: np.ndarray) -> tuple[Ascent, np.ndarray]:
        """The highest point that is found for each sub-model, and the `Ending` of its fit.

        `bases` makes the columns of each sub-model orthonormal, as from `design.bases(masks)`.
        """
        axes = self.design.axes(bases)
        starts = [self.design.projected(bases, start) for start in self.starts]
        if not self.tries_every_start:
            # Far from the full model its information misleads, and the smallest model's estimate is the better start.
            is_poor = self.surface.along(self.origin, axes, starts[0])[0] < self.floor
            poor_starts = starts[0][is_poor]
            starts[0][is_poor] = starts[1][is_poor]
            starts[1][is_poor] = poor_starts
        best = climb(self.surface, self.origin, axes, starts[0])

        def try_again(places: np.ndarray, start: np.ndarray) -> None:
            """Fit the sub-models at these places from another start, and overwrite `best` where that does better."""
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
            own_starts = [self.design.projected(bases[[k]], self.restarts[masks[k].tobytes()])[0] for k in places]
            try_again(places, np.array(own_starts))

        outcomes = np.full(len(masks), Ending.MAXIMUM)
        if self.may_be_separated:
            # `variances` is the diagonal of the inverse curvature that the optimiser, BFGS, holds at the end.
            variance_of_terms = best.variances[:, self.design.n_kept :].sum(axis=1)
            outcomes[variance_of_terms > FADED] = Ending.SEPARATED
        is_too_large = self.design.n_kept + self.design.ranks(masks) > self.most_directions
        outcomes[~best.has_converged | is_too_large] = Ending.NO_MAXIMUM
        return best, outcomes

    def _weighed(self, bases: np.ndarray, top: Ascent, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The point at which each sub-model is judged, and its gain in deviance over the smallest model there.

        That point is its maximum. A separated sub-model has none, so we use its posterior mode under Zellner and Siow's
        prior. For k coefficients z in these coordinates, that prior is the Cauchy density (1 + z′z/n)^(−(k + 1)/2).
        """
        z = top.z.copy()
        heights = np.where(outcomes == Ending.NO_MAXIMUM, self.floor, top.heights)
        separated = np.flatnonzero(outcomes == Ending.SEPARATED)
        if separated.size:
            axes = self.design.axes(bases[separated])
            ranks = np.count_nonzero(bases[separated].any(axis=2), axis=1)

            def log_prior(z: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                """The log of that density and its gradient, for the separated sub-models at these places."""
                terms = np.where(np.arange(z.shape[1]) >= self.design.n_kept, z, 0)
                heights = -(ranks[places] + 1) / 2 * np.log1p(np.vecdot(terms, terms) / self.n)
                return heights, -self._prior_precision(z, ranks[places])[:, None] * terms

            z[separated] = climb(self.surface, self.origin, axes, np.zeros_like(z[separated]), log_prior).z
            heights[separated] = self.surface.along(self.origin, axes, z[separated])[0]
        return z, 2 * (heights - self.floor)

    def _prior_precision(self, z: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The prior precision of the terms' coordinates, 1/g, as its mean given their values in z."""
        terms = z[:, self.design.n_kept :]
        return (ranks + 1) / (self.n + np.vecdot(terms, terms))


def smooth_model(
    surface: LikelihoodSurface, initial: np.ndarray, coordinates: Coordinates, n: int, n_values: int
) -> Smooth:
    """Fit the smallest and the full model, and from those prepare the coordinates and starts for all the sub-models.

    `initial` is the model's initial parameter vector, and `coordinates` says which of its entries belong to each term.
    `n` is the number of observations in the prior of g, and `n_values` is the number of values in the data.
    """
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
    # A fit's `inner` point is its estimate, moved back to the edge of any plateau so that the slope there is not zero.
    every_direction = np.eye(len(start))
    full = highest_summit(surface, smallest.inner, every_direction, n)

    # Under separation the information at the full model's estimate fades to nothing. So we first take it at the
    # smallest model's estimate, and move on only if there is no sign of separation. `frame.images.T` is the matrix X.
    frame = information_frame(surface, smallest.inner, every_direction)
    design = design_of(frame.images.T, coordinates)
    separating = _share_of_terms(full.plateaus @ frame.images, design) > INVOLVED
    may_be_separated = bool(separating.any()) or not full.has_maximum
    modes = [smallest.inner, *smallest.rivals, *full.rivals]
    if not may_be_separated:
        frame = information_frame(surface, full.inner, every_direction)
        design = design_of(frame.images.T, coordinates)
    first_start = smallest.inner if may_be_separated else full.inner

    plateaus = np.vstack([smallest.plateaus, full.plateaus[~separating]])
    # A parameter has no estimate if going along a plateau changes it by more than its standard error. Each row
    # of `frame.axes` is a step of about one standard error, so the norms of its columns are the parameters' own.
    is_on_plateau = (np.abs(plateaus) > np.linalg.norm(frame.axes, axis=0)).any(axis=0)
    has_several_modes = bool(smallest.rivals or full.rivals)
    return Smooth(
        design=design,
        origin=smallest.inner,
        n=n,
        method="from each sub-model's gain in deviance, under Zellner and Siow's prior",
        surface=surface,
        floor=smallest.height,
        starts=[(point - smallest.inner) @ frame.images for point in (first_start, *modes)],
        tries_every_start=has_several_modes or (len(plateaus) > 0 and not may_be_separated),
        has_several_modes=has_several_modes,
        may_be_separated=may_be_separated,
        is_on_plateau=is_on_plateau,
        most_directions=n_values,
    )


def _share_of_terms(directions: np.ndarray, design: SearchDesign) -> np.ndarray:
    """The share of each direction's length that lies outside the span of the kept columns. Each is given as Xθ."""
    beyond = directions - directions @ design.kept @ design.kept.T
    return np.linalg.norm(beyond, axis=1) / np.linalg.norm(directions, axis=1)
