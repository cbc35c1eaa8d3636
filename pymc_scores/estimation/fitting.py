"""From a model to the minimum of its total score, or to the reason that there is none."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from pymc_scores.backend.compiled import compile_function
from pymc_scores.checks.weights import Weight
from pymc_scores.errors import ScoreError
from pymc_scores.estimation.basins import is_better, lower_points
from pymc_scores.estimation.edges import lowest_edge
from pymc_scores.estimation.growth import grows_without_bound
from pymc_scores.estimation.losses import Loss
from pymc_scores.estimation.optimiser import SearchResult, inverse_root, minimise
from pymc_scores.estimation.scoring import check_scoring
from pymc_scores.estimation.starts import rival_starts, starts
from pymc_scores.graph.parameters import Parameters, SmoothFunction
from pymc_scores.graph.probing import Probe, unknowns
from pymc_scores.rules import Tsallis, Weighted

FEWEST_IN_TAIL = 5  # values, below which Hill's estimate says nothing
NO_VARIANCE = 0.5  # the shape of a Pareto tail from which it has no variance


@dataclass(frozen=True)
class Minimum:
    """`root` is R, with RᵀKR the identity for the Hessian K. At an edge it has fewer columns than rows."""

    theta: np.ndarray
    hessian: np.ndarray
    root: np.ndarray
    objective: SmoothFunction
    warnings: tuple[str, ...]
    parameters: int  # the number that bear on the score
    at_edge: np.ndarray  # which coordinates have no finite or no unique estimate

    @property
    def typical_term(self) -> float:
        return float(np.mean([np.abs(terms).mean() for terms in self.objective.values(self.theta)]))


def find_minimum(parameters: Parameters, losses: list[Loss], may_end_at_edge: bool) -> Minimum:
    """Solve Σᵢ ∂S(yᵢ, P_θ)/∂θ = 0, and check the densities again at the solution."""
    objective = SmoothFunction(parameters.theta, parameters.in_theta([loss.terms for loss in losses]))

    def ending_at(theta: np.ndarray, hessian: np.ndarray, root: np.ndarray, size: int, at_edge: np.ndarray) -> Minimum:
        return Minimum(theta, hessian, root, objective, tuple(_inspect(parameters, losses, theta)), size, at_edge)

    size = parameters.start.size
    if size == 0:
        return ending_at(parameters.start, np.empty((0, 0)), np.empty((0, 0)), size, np.empty(0, bool))
    searches: list[SearchResult] = []
    for start in starts(objective, parameters, losses):
        searches.append(minimise(objective, start, parameters.transformed))
        if searches[-1].status == "minimum":
            searches[-1] = _lowest_minimum(searches[-1], objective, parameters, losses)
            break
    edge = lowest_edge(objective, parameters, searches)
    if edge and may_end_at_edge:
        return ending_at(edge.theta, objective.hessian(edge.theta), edge.root, edge.parameters, edge.held)
    found = searches[-1]
    if found.status == "minimum" and not edge:
        return ending_at(found.theta, found.hessian, inverse_root(found.hessian), size, np.zeros(size, bool))
    best = min((search for search in searches if search.status != "minimum"), key=lambda search: search.total)
    if edge:
        best = replace(best, involved=edge.held)
    if best.status != "not finite":
        list(_inspect(parameters, losses, best.theta))  # a kink is the likelier cause, if there is one
    raise _failure(best, parameters, losses)


def _lowest_minimum(
    first: SearchResult, objective: SmoothFunction, parameters: Parameters, losses: list[Loss]
) -> SearchResult:
    lowest = first
    for start in chain(
        rival_starts(parameters, losses, first.theta), lower_points(objective, parameters, losses, first)
    ):
        other = minimise(objective, start, parameters.transformed)
        if other.status == "minimum" and is_better(objective, other, than=lowest):
            lowest = other
    return lowest


def require_smooth(minimum: Minimum, step: np.ndarray, parameters: Parameters, losses: list[Loss]) -> None:
    """Refuse a score that breaks near the estimate, where its derivatives miss part of its change."""
    objective = minimum.objective
    theta = minimum.theta
    ends = np.array([_level_and_slope(objective, theta + t * step, step) for t in (0, 1)])
    total, gradient = ends[1] - ends[0]
    rounding = 1e-11 * abs(ends[0, 0])
    allowed = 0.03 * max(step @ minimum.hessian @ step, abs(total), abs(gradient)) + rounding
    for count in (3, 12, 96):
        nodes, weights = np.polynomial.legendre.leggauss(count)
        points = theta + np.outer(nodes + 1, step) / 2
        slope = weights @ [_level_and_slope(objective, point, step)[1] for point in points] / 2
        bend = weights @ [objective.hessian_times(point, step)[0] @ step for point in points] / 2
        # A step that leaves the valid region gives NaN, and shows nothing.
        if not max(abs(total - slope), abs(gradient - bend)) > allowed:
            return
    raise ScoreError(
        f"The score of {_listed(losses)} has jumps or kinks in {parameters.names(step != 0)}, so its "
        "derivatives give neither the estimate nor its variance. Use a density with a continuous second "
        "derivative: for a Laplace or a Huber density, a Logistic or a StudentT."
    )


def _level_and_slope(objective: SmoothFunction, theta: np.ndarray, step: np.ndarray) -> tuple[float, float]:
    total, gradient = objective.total_and_gradient(theta)
    return (float(total), float(gradient @ step)) if np.isfinite(total) else (np.nan, np.nan)


def _listed(losses: list[Loss]) -> str:
    return ", ".join(f"'{loss.name}'" for loss in losses)


def _inspect(parameters: Parameters, losses: list[Loss], theta: np.ndarray) -> Iterator[str]:
    """The checks made when the model was built saw only typical parameters; these are the real ones."""
    for loss in losses:
        density = loss.density
        scoring = loss.scoring
        yield from scoring.warnings
        if isinstance(scoring.rule, Tsallis) and not scoring.conditional:
            yield from _unbounded_density(parameters, loss, scoring.rule, theta)
        if not scoring.hand_written and scoring.colours is None and not isinstance(scoring.rule, Weighted):
            continue
        inputs = unknowns([density.log_density], [density.value])
        point = compile_function([parameters.theta], parameters.in_theta(inputs))(theta)
        density.probe = Probe(density.value, loss.data, inputs, [point])
        if scoring.colours is not None and not density.separates(scoring.colours):
            raise ScoreError(
                f"At the estimate, coordinates of '{loss.name}' interact that did not near the initial "
                "values, so its score is wrong. Give the parameters an initval of realistic size, and build "
                "the model again."
            )
        check_scoring(density, scoring, [point])
        weight = None
        if isinstance(scoring.rule, Weighted):
            weight = Weight(loss.name, scoring.rule, loss.data, scoring.support)
            yield from weight.doubts(density.probe.compile([density.gradient]))
        if not scoring.normalised and grows_without_bound(density, weight):
            yield (
                f"At the estimate, the density of '{loss.name}' grows without bound, so it is no "
                "distribution: for a Gaussian, the precision is outside the positive definite region. The "
                "model may not suit the data, or the data may be too few."
            )


def _unbounded_density(parameters: Parameters, loss: Loss, rule: Tsallis, theta: np.ndarray) -> Iterator[str]:
    """The terms q(y)^α have no variance if q rises steeply enough towards an edge. Hill's estimate shows that."""
    (log_q,) = compile_function([parameters.theta], parameters.in_theta([loss.density.log_density]))(theta)
    largest = np.sort(log_q.ravel())[-int(min(3 * np.sqrt(log_q.size), log_q.size / 3)) - 1 :]
    if len(largest) > FEWEST_IN_TAIL and rule.power * (largest[1:] - largest[0]).mean() > NO_VARIANCE:
        yield (
            f"The density of '{loss.name}' is so steep near the edge of its support that a few observations carry the "
            f"{type(rule).__name__} score. The estimate may be far off, whatever its standard error. Use a smaller "
            'power, or rule="log".'
        )


def _failure(search: SearchResult, parameters: Parameters, losses: list[Loss]) -> ScoreError:
    names = parameters.names(search.involved)
    scored = _listed(losses)
    if search.status == "not finite":
        return ScoreError(
            f"The score of {scored} or its gradient is not finite at or near the initial values of {names}. "
            "Check the predictors for missing values, and give the parameters an initval where it is finite."
        )
    if search.status == "singular":
        return ScoreError(
            f"The score of {scored} has a singular Hessian, so it has no unique minimum in {names}. Priors "
            "play no part, and a local rule ignores any parameter that only scales the density. Remove "
            "redundant parameters and random effects, centre collinear predictors, or check for a bound or "
            "a kink."
        )
    return ScoreError(
        f"The score of {scored} has no minimum that could be found in {names}: it keeps falling, or is "
        "least at a kink or at the edge of the valid region (a prior's bound, a positive definite matrix). "
        "Check the density's signs and support=, look for separated data, or try another initval."
    )
