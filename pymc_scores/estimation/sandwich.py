"""The covariance of a minimum-score estimate, and when not to trust it."""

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

FEW_UNITS = 20
_FALSE_ALARMS = 5e-4  # how often independent rows are taken for correlated ones


@dataclass(frozen=True)
class Sandwich:
    """A fit. With R Rᵀ = K⁻¹ and each unit's gradient g, `whitened` has the rows Rᵀg."""

    parameters: Parameters
    losses: list[Loss]
    minimum: Minimum
    clusters: Clusters
    whitened: np.ndarray
    obstacle: str | None  # why there is no variance

    @property
    def root(self) -> np.ndarray:
        return self.minimum.root

    @cached_property
    def moves(self) -> np.ndarray:
        """For each unit, R⁻¹ times the estimate's move without it. The covariance is R·movesᵀmoves·Rᵀ."""
        if self.obstacle is not None or not self.whitened.size:
            return self.whitened
        return jackknife_moves(self.minimum, self.clusters, self.whitened, cost_of_a_pass(self.losses))

    @property
    def degrees_of_freedom(self) -> int:
        """For t intervals: n − p if each unit is one row, and one fewer than the groups or blocks otherwise."""
        count, size = self.whitened.shape
        rows = max(len(np.atleast_1d(index)) for index in self.clusters.index)
        return count - 1 if self.clusters.chosen and count != rows else count - size

    @property
    def degenerate(self) -> str:
        """The parameters along which the gradient does not vary between units, if there are any."""
        values, vectors = np.linalg.eigh(self.whitened.T @ self.whitened)
        flat = values <= 1e-13 * values.max(initial=0)
        directions = np.sqrt(np.abs(np.diag(self.minimum.hessian)))[:, None] * (self.root @ vectors[:, flat])
        return self.parameters.names(loaded_on(directions)) if flat.any() else ""

    def warnings(self) -> Iterator[str]:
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
        for loss in self.losses:  # sorting independent rows by the response correlates them harmlessly
            steps = np.diff(loss.data.reshape(len(np.atleast_1d(loss.data)), -1), axis=0)
            if steps.size and ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).any():
                return False
        return serially_correlated(self.whitened)


def serially_correlated(gradients: np.ndarray) -> bool:
    """Whether any column's neighbouring entries are correlated beyond chance, and enough to matter."""
    products = gradients[1:] * gradients[:-1]
    squares = gradients**2
    # Each product is judged against the rows around it, or a few large ones would hide the rest.
    nearby = convolve1d(squares, np.r_[np.ones(5), 0, 0, np.ones(5)] / 10, axis=0)[:-1]
    weights = 1 / (nearby + 0.01 * squares.mean(axis=0) + np.finfo(float).tiny)
    total = np.abs((weights * products).sum(axis=0))
    chance = -ndtri(_FALSE_ALARMS / 2 / total.size) * np.sqrt(((weights * products) ** 2).sum(axis=0))
    return bool((total > np.maximum(chance, 0.1 * (weights * squares[1:]).sum(axis=0))).any())


def fit_sandwich(
    model: Model,
    groups: ByName[Groups] = None,
    block_size: ByName[BlockSize] | None = None,
    *,
    may_end_at_edge: bool = False,
) -> Sandwich:
    """Check the model, minimise its score, and take the gradient of each unit.

    A model needs no estimate to be compared with others. So if it `may_end_at_edge`, it may have its least score at a
    limit, or have no parameters at all.
    """

    def labels(given: Groups) -> Groups:
        return named_column(model, given) if isinstance(given, str) else given

    pymc_model = with_own_intercepts(model)
    with inside_graph(v.name for v in (*pymc_model.observed_RVs, *pymc_model.potentials)):
        losses = read_losses(pymc_model)
        if not (pymc_model.free_RVs or may_end_at_edge):
            raise ScoreError("The model has no free variable to estimate. Use pms.score to evaluate its score.")
        require_fixed_parameters(pymc_model, losses)
        if groups is None and block_size is None:
            groups, block_size = own_units(losses)
        groups = {k: labels(v) for k, v in groups.items()} if isinstance(groups, Mapping) else labels(groups)
        return _fit(pymc_model, losses, find_clusters(losses, groups, block_size), may_end_at_edge)


def own_units(losses: list[Loss]) -> tuple[ByName[Groups], ByName[BlockSize] | None]:
    """The groups and the block size that were given to the ScorePotentials. If only one has them, they serve all."""

    def shared[T](by_name: dict[str, T | None]) -> ByName[T] | None:
        given = {name: value for name, value in by_name.items() if value is not None}
        return given if len(given) > 1 else next(iter(given.values()), None)

    groups = shared({loss.name: loss.scoring.groups for loss in losses})
    return groups, shared({loss.name: loss.scoring.block_size for loss in losses})


def _fit(pymc_model: BaseModel, losses: list[Loss], clusters: Clusters, may_end_at_edge: bool) -> Sandwich:
    parameters = Parameters(pymc_model)
    shapes = {rv: np.shape(value) for rv, value in parameters.values(parameters.start).items()}
    require_priors_only(pymc_model, shapes | {loss.source: loss.data.shape for loss in losses})

    minimum = find_minimum(parameters, losses, may_end_at_edge)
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
        slopes = (clusters.totals(minimum.objective.slopes(minimum.theta, e)) for e in np.eye(minimum.theta.size))
        whitened = np.column_stack(list(slopes)) @ minimum.root
    # Two steps from the estimate: one that raises the score by a few typical terms, and one standard error.
    rng = np.random.default_rng(0)
    steps = [rng.choice([-3, 3], size) * np.sqrt(minimum.typical_term)]
    steps += [whitened.T @ rng.normal(size=clusters.count)] if obstacle is None else []
    for step in steps if size else ():
        require_smooth(minimum, minimum.root @ step / np.sqrt(size), parameters, losses)
    return Sandwich(parameters, losses, minimum, clusters, whitened, obstacle)
