"""Fit a model by minimising its total score, and find the covariance of the estimate and the reasons to doubt it.

A score is not a log likelihood, so the inverse of its Hessian K is not the covariance. The data are split into
independent *units*: by default rows, or else the user's blocks or groups. With J the sum of the outer products of the
units' gradients, the covariance in large samples is the sandwich K⁻¹JK⁻¹. We report the jackknife, which tends to the
same and is more accurate in small samples.

The work is done in *whitened* coordinates, in which K is the identity. With a matrix R such that RRᵀ = K⁻¹, a gradient
g becomes Rᵀg, and a whitened move m changes the parameters by Rm. A `Loss` is the score of one variable, and
has a *term* for each observation, or for each coordinate of one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pymc.model.core import BaseModel
from scipy.ndimage import convolve1d
from scipy.special import ndtri

from pymc_scores.errors import ScoreError, inside_graph
from pymc_scores.estimation.clusters import BlockSize, Clusters, find_clusters
from pymc_scores.estimation.fitting import Minimum, find_minimum, require_smooth
from pymc_scores.estimation.jackknife import jackknife_moves
from pymc_scores.estimation.losses import (
    Loss,
    cost_of_a_pass,
    read_losses,
    require_fixed_parameters,
    require_priors_only,
)
from pymc_scores.estimation.optimiser import loaded_on
from pymc_scores.graph.intercepts import with_own_intercepts
from pymc_scores.graph.model import Model, named_column
from pymc_scores.graph.parameters import Parameters
from pymc_scores.protocol.timeline import Groups
from pymc_scores.validation import ByName

FEW_UNITS = 20  # With fewer units, the standard errors come with a warning.
NO_VARIATION = 1e-13  # An eigenvalue of the whitened J that is this small a share of the largest is taken for zero.

# The test for correlation between neighbouring rows.
_FALSE_ALARMS = 5e-4  # The chance that independent rows are taken for correlated ones.
SMALLEST_CORRELATION = 0.1  # A weaker correlation is not reported, however sure it is.
NEIGHBOURS = 5  # The local variance is the mean square of this many rows on each side of a pair.
VARIANCE_FLOOR = 0.01  # This share of the overall variance is added to the local one, which may be near zero.

# Smoothness is tested over a whitened step of this length, in square roots of a typical term, which is the terms' mean
# absolute value at the minimum. Where the score is quadratic, that raises it by 3²/2 typical terms.
TESTED_STEP = 3


@dataclass(frozen=True)
class Sandwich:
    """A fitted model, with the gradients from which the covariance of its estimate is found."""

    parameters: Parameters
    losses: list[Loss]
    minimum: Minimum
    clusters: Clusters  # The unit of each term of the score. It is `chosen` if the user said what the units are.
    whitened: np.ndarray  # Each unit's whitened gradient at the minimum, of shape (units, parameters).
    obstacle: str | None  # Why no covariance can be found, or None if one can. With an obstacle, `whitened` is NaN.

    @property
    def root(self) -> np.ndarray:
        """The matrix R, with RRᵀ = K⁻¹."""
        return self.minimum.root

    @cached_property
    def moves(self) -> np.ndarray:
        """The whitened move of the estimate when each unit is left out, as rows. The covariance is R·movesᵀmoves·Rᵀ."""
        if self.obstacle is not None or not self.whitened.size:
            return self.whitened
        return jackknife_moves(self.minimum, self.clusters, self.whitened, cost_of_a_pass(self.losses))

    @property
    def degrees_of_freedom(self) -> int:
        """The degrees of freedom of t intervals: n − p for n rows and p parameters, or G − 1 for G groups or blocks."""
        count, size = self.whitened.shape
        # `clusters.index` has an array for each loss, in the shape of its terms.
        rows = max(len(np.atleast_1d(index)) for index in self.clusters.index)
        # Groups or blocks that are as many as the rows are counted as rows.
        is_grouped = self.clusters.chosen and count != rows
        return count - 1 if is_grouped else count - size

    @property
    def degenerate(self) -> str:
        """The names of the parameters along which the gradient does not vary between units, or "" if there are none."""
        values, vectors = np.linalg.eigh(self.whitened.T @ self.whitened)
        is_flat = values <= NO_VARIATION * values.max(initial=0)
        if not is_flat.any():
            return ""
        # Each parameter's part in a direction is scaled by its curvature, so that its units do not matter.
        scales = np.sqrt(np.abs(np.diag(self.minimum.hessian)))
        directions = scales[:, None] * (self.root @ vectors[:, is_flat])
        takes_part = loaded_on(directions)
        return self.parameters.names(takes_part)

    def warnings(self) -> Iterator[str]:
        """The reasons to doubt the estimate or its standard errors, as messages for the user."""
        yield from self.minimum.warnings
        if self.obstacle is not None:
            yield f"No standard errors or information criterion are available: {self.obstacle}"
            return
        count, size = self.whitened.shape
        if count < max(FEW_UNITS, 2 * size):
            yield (
                f"The standard errors rest on {count} independent units for {size} parameters, and are "
                "themselves uncertain. A unit is one row, block or group: use more of them if the dependence "
                "allows."
            )
        names = self.degenerate
        if names:
            yield (
                f"The standard errors of {names} are too small: a single unit determines some of their "
                "values, so nothing shows how they vary. Pool rare levels, and fit no separate effect for "
                "each group."
            )
        if size and not self.clusters.chosen and self._serially_correlated():
            yield (
                "The score's gradients are correlated between neighbouring rows, and the standard errors "
                "take the rows as independent. Pass block_size= or groups=; block_size=1 confirms "
                "independence."
            )

    def _serially_correlated(self) -> bool:
        """Whether neighbouring rows have correlated gradients, for another reason than that the data are sorted."""
        # Sorting independent rows by the response correlates their gradients, and does no harm.
        for loss in self.losses:
            table = loss.data.reshape(len(np.atleast_1d(loss.data)), -1)
            differences = np.diff(table, axis=0)
            is_sorted_column = (differences >= 0).all(axis=0) | (differences <= 0).all(axis=0)
            is_constant_column = (differences == 0).all(axis=0)
            if (is_sorted_column & ~is_constant_column).any():
                return False
        return serially_correlated(self.whitened)


def serially_correlated(gradients: np.ndarray) -> bool:
    """Whether any column has a lag-one autocorrelation that is beyond chance, and large enough to matter."""
    products = gradients[1:] * gradients[:-1]
    squares = gradients**2
    # Each product is divided by the variance of the rows around its pair, or a few large ones would hide the rest.
    window = np.r_[np.ones(NEIGHBOURS), 0, 0, np.ones(NEIGHBOURS)] / (2 * NEIGHBOURS)
    local_variance = convolve1d(squares, window, axis=0)[:-1]
    weights = 1 / (local_variance + VARIANCE_FLOOR * squares.mean(axis=0) + np.finfo(float).tiny)
    total = np.abs((weights * products).sum(axis=0))
    # The test is two-sided, with Bonferroni's correction for the number of columns.
    critical_value = -ndtri(_FALSE_ALARMS / 2 / total.size)
    by_chance = critical_value * np.sqrt(((weights * products) ** 2).sum(axis=0))
    too_weak = SMALLEST_CORRELATION * (weights * squares[1:]).sum(axis=0)
    return bool((total > np.maximum(by_chance, too_weak)).any())


def fit_sandwich(
    model: Model,
    groups: ByName[Groups] = None,
    block_size: ByName[BlockSize] | None = None,
    *,
    may_end_at_edge: bool = False,
) -> Sandwich:
    """Check the model, minimise its score, and take the gradient of each unit.

    `groups` and `block_size` define the units, as in `pms.minimum_score`. A model that is only to be compared with
    others needs no estimate. With `may_end_at_edge`, it may therefore have no parameters, or have its least score in a
    limit, as a negative binomial has when the counts are Poisson.
    """

    def labels(given: Groups) -> Groups:
        """The labels themselves, if a string names a column or a variable of the model that holds them."""
        return named_column(model, given) if isinstance(given, str) else given

    # A Bambi model is turned into a PyMC model with the intercepts that Bambi reports. Within `inside_graph`, a failure
    # to evaluate the model becomes a ScoreError that names its variables.
    pymc_model = with_own_intercepts(model)
    with inside_graph(v.name for v in (*pymc_model.observed_RVs, *pymc_model.potentials)):
        losses = read_losses(pymc_model)
        if not (pymc_model.free_RVs or may_end_at_edge):
            raise ScoreError("The model has no free variable to estimate. Use pms.score to evaluate its score.")
        require_fixed_parameters(pymc_model, losses)  # This refuses discrete parameters and random effects.
        if groups is None and block_size is None:
            groups, block_size = own_units(losses)
        if isinstance(groups, Mapping):
            groups = {name: labels(given) for name, given in groups.items()}
        else:
            groups = labels(groups)
        clusters = find_clusters(losses, groups, block_size)
        return _fit(pymc_model, losses, clusters, may_end_at_edge=may_end_at_edge)


def own_units(losses: list[Loss]) -> tuple[ByName[Groups], ByName[BlockSize] | None]:
    """The `groups` and the `block_size` that were given to the model's ScorePotentials.

    Each is None if no score has it, a single value for all scores if one has it, and a dict by name if several do.
    """

    def shared[T](by_name: dict[str, T | None]) -> ByName[T] | None:
        given = {name: value for name, value in by_name.items() if value is not None}
        return given if len(given) > 1 else next(iter(given.values()), None)

    groups = shared({loss.name: loss.scoring.groups for loss in losses})
    block_size = shared({loss.name: loss.scoring.block_size for loss in losses})
    return groups, block_size


def _fit(pymc_model: BaseModel, losses: list[Loss], clusters: Clusters, *, may_end_at_edge: bool) -> Sandwich:
    """Minimise the total of the losses, and take the whitened gradient of each unit at the minimum."""
    parameters = Parameters(pymc_model)
    shapes = {rv: np.shape(value) for rv, value in parameters.values(parameters.start).items()}
    # A plain Potential that may hold data is refused, since the fit would leave it out. The check needs the shapes of
    # the parameters and of the data. A loss's `source` is its ScorePotential or its observed variable.
    require_priors_only(pymc_model, shapes | {loss.source: loss.data.shape for loss in losses})

    minimum = find_minimum(parameters, losses, may_end_at_edge=may_end_at_edge)
    # If the least score lies in a limit, R lacks a column for each direction without a minimum. So `size` may be less
    # than the length of `minimum.theta`, the vector of all the parameters.
    size = minimum.root.shape[1]
    obstacle = clusters.obstacle
    if obstacle is None and clusters.count <= size:
        obstacle = (
            f"{clusters.count} independent units are too few for {size} parameters. A unit is one index of the "
            "leading axis, or one block or group: use smaller ones, or a tuple as block_size= to split rows."
        )
    if obstacle is not None or size == 0:
        whitened = np.full((clusters.count, size), np.nan)
    else:
        # Column j holds each unit's derivative in parameter j, which is the sum of the derivatives of its terms.
        directions = np.eye(minimum.theta.size)
        columns = [clusters.totals(minimum.objective.slopes(minimum.theta, direction)) for direction in directions]
        whitened = np.column_stack(columns) @ minimum.root
    fit = Sandwich(parameters, losses, minimum, clusters, whitened, obstacle)
    _require_smooth_nearby(fit)
    return fit


def _require_smooth_nearby(fit: Sandwich) -> None:
    """Refuse a score with a jump or a kink near the estimate, since the covariance rests on its derivatives.

    Two random steps are tested: one that raises the score by a few typical terms, and one of about a standard error.
    """
    count, size = fit.whitened.shape
    if size == 0:
        return
    rng = np.random.default_rng(0)
    whitened_steps = [rng.choice([-TESTED_STEP, TESTED_STEP], size) * np.sqrt(fit.minimum.typical_term)]
    if fit.obstacle is None:
        whitened_steps.append(fit.whitened.T @ rng.normal(size=count))
    for step in whitened_steps:
        require_smooth(fit.minimum, fit.root @ step / np.sqrt(size), fit.parameters, fit.losses)
