"""Find the parameters at which a model's total score is least, or explain to the user why there are none.

The total score takes the place of −log likelihood. Each scored variable has one `Loss`, which holds an array of
*terms*, and the total is the sum of all those terms. `theta` is the vector of all the parameters, on their
unconstrained scale, and ``parameters.in_theta`` rewrites graphs of the model's variables as graphs of `theta`.

We search from one starting point after another until a minimum is found, and then look for a lower one. The least score
may instead lie at an *edge*: a limit in which the score levels off, as when a negative binomial becomes a Poisson.
Finally the densities are checked at the solution, since earlier checks saw only trial values of the parameters.
"""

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

FEWEST_IN_TAIL = 5  # Hill's estimate of the shape of a tail is used only if this many values lie above its cut-off.
NO_VARIANCE = 0.5  # A Pareto tail with a larger shape has no variance.

# Along a step, the derivatives of a smooth score must account for its change, up to this share of that change.
UNEXPLAINED = 0.03
ROUNDING = 1e-11  # This share of the total score is allowed as well, for rounding error.
NODE_COUNTS = (3, 12, 96)  # The derivatives are integrated on ever more nodes, until they account for the change.


@dataclass(frozen=True)
class Minimum:
    """The point at which the total score is least, with the Hessian K of the score there."""

    theta: np.ndarray
    hessian: np.ndarray
    root: np.ndarray  # A matrix R with RᵀKR = I. At an edge, it lacks a column for each direction without a minimum.
    objective: SmoothFunction  # The terms of the score as a function of theta, with their derivatives.
    warnings: tuple[str, ...]
    parameters: int  # The number of parameters that affect the score.
    at_edge: np.ndarray  # A mask of the coordinates that have no finite or no unique estimate.

    @property
    def typical_term(self) -> float:
        """The mean absolute value of a term, averaged over the scored variables."""
        return float(np.mean([np.abs(terms).mean() for terms in self.objective.values(self.theta)]))


def find_minimum(parameters: Parameters, losses: list[Loss], *, may_end_at_edge: bool) -> Minimum:
    """The lowest minimum of the total score that can be found. Raises a ScoreError if there is none.

    If the score is least at an edge, that point is returned if `may_end_at_edge`, and is an error otherwise.
    """
    objective = SmoothFunction(parameters.theta, parameters.in_theta([loss.terms for loss in losses]))

    def ending_at(theta: np.ndarray, hessian: np.ndarray, root: np.ndarray, count: int, at_edge: np.ndarray) -> Minimum:
        warnings = _check_densities(parameters, losses, theta)
        return Minimum(theta, hessian, root, objective, tuple(warnings), parameters=count, at_edge=at_edge)

    size = parameters.start.size
    none_at_edge = np.zeros(size, bool)
    if size == 0:
        return ending_at(parameters.start, np.empty((0, 0)), np.empty((0, 0)), size, none_at_edge)
    searches = _search(objective, parameters, losses)
    # An edge is returned only if no search found a better minimum. Its `held` is the mask that `Minimum.at_edge` keeps.
    edge = lowest_edge(objective, parameters, searches)
    if edge and may_end_at_edge:
        return ending_at(edge.theta, objective.hessian(edge.theta), edge.root, edge.parameters, edge.held)
    last = searches[-1]
    if last.status == "minimum" and not edge:
        return ending_at(last.theta, last.hessian, inverse_root(last.hessian), size, none_at_edge)

    failures = [search for search in searches if search.status != "minimum"]
    lowest_failure = min(failures, key=lambda search: search.total)
    if edge:  # The message then names the parameters that run off to the edge.
        lowest_failure = replace(lowest_failure, involved=edge.held)
    if lowest_failure.status != "not finite":
        # A fault in a density, such as a kink, is the likelier cause. If there is one, this raises an error about it.
        _check_densities(parameters, losses, lowest_failure.theta)
    raise _failure(lowest_failure, parameters, losses)


def _search(objective: SmoothFunction, parameters: Parameters, losses: list[Loss]) -> list[SearchResult]:
    """The results of searching from each starting point in turn, up to the first that leads to a minimum."""
    searches: list[SearchResult] = []
    for start in starts(objective, parameters, losses):
        search = minimise(objective, start, parameters.transformed)
        if search.status == "minimum":
            return [*searches, _lowest_minimum(search, objective, parameters, losses)]
        searches.append(search)
    return searches


def _lowest_minimum(
    first: SearchResult, objective: SmoothFunction, parameters: Parameters, losses: list[Loss]
) -> SearchResult:
    """The best of the `first` minimum and of those that are reached from points which promise a lower one."""
    lowest = first
    without_outliers = rival_starts(parameters, losses, first.theta)
    for start in chain(without_outliers, lower_points(objective, parameters, losses, first)):
        other = minimise(objective, start, parameters.transformed)
        if other.status == "minimum" and is_better(objective, other, than=lowest):
            lowest = other
    return lowest


def require_smooth(minimum: Minimum, step: np.ndarray, parameters: Parameters, losses: list[Loss]) -> None:
    """Refuse a score that has a jump or a kink between the estimate and the estimate plus `step`.

    For a smooth score, the first derivative along the step integrates to the change in the score, and the second to the
    change in the first. A jump breaks the one equation, and a kink the other.
    """
    objective = minimum.objective
    theta = minimum.theta
    level_before, slope_before = _level_and_slope(objective, theta, step)
    level_after, slope_after = _level_and_slope(objective, theta + step, step)
    level_change = level_after - level_before
    slope_change = slope_after - slope_before
    largest_change = max(step @ minimum.hessian @ step, abs(level_change), abs(slope_change))
    allowed = UNEXPLAINED * largest_change + ROUNDING * abs(level_before)
    for count in NODE_COUNTS:
        nodes, weights = np.polynomial.legendre.leggauss(count)
        points = theta + np.outer(nodes + 1, step) / 2
        slopes = [_level_and_slope(objective, point, step)[1] for point in points]
        curvatures = [objective.hessian_times(point, step)[0] @ step for point in points]
        unexplained = max(abs(level_change - weights @ slopes / 2), abs(slope_change - weights @ curvatures / 2))
        # A step that leaves the region of valid parameters gives NaN. That shows no break, so it passes too.
        if not unexplained > allowed:
            return
    raise ScoreError(
        f"The score of {_listed(losses)} has jumps or kinks in {parameters.names(step != 0)}, so its "
        "derivatives give neither the estimate nor its variance. Use a density with a continuous second "
        "derivative: for a Laplace or a Huber density, a Logistic or a StudentT."
    )


def _level_and_slope(objective: SmoothFunction, theta: np.ndarray, step: np.ndarray) -> tuple[float, float]:
    """The total score at `theta`, and its derivative along `step`. Both are NaN where the score is not finite."""
    total, gradient = objective.total_and_gradient(theta)
    return (float(total), float(gradient @ step)) if np.isfinite(total) else (np.nan, np.nan)


def _listed(losses: list[Loss]) -> str:
    return ", ".join(f"'{loss.name}'" for loss in losses)


def _check_densities(parameters: Parameters, losses: list[Loss], theta: np.ndarray) -> list[str]:
    """Check each density at the parameters `theta`. Raises an error for a fault, and returns any warnings.

    A loss's `scoring` says how its variable is scored. It is `conditional` if each coordinate is scored given the rest,
    and `hand_written` if the density is not one of PyMC's own. It has `colours` if the Hessian in the data was found to
    be sparse: a label for each coordinate, which is shared only by coordinates that do not interact.
    """
    warnings: list[str] = []
    for loss in losses:
        scoring = loss.scoring
        warnings += scoring.warnings
        if isinstance(scoring.rule, Tsallis) and not scoring.conditional:
            warnings += _unbounded_density(parameters, loss, scoring.rule, theta)
        if scoring.hand_written or scoring.colours is not None or isinstance(scoring.rule, Weighted):
            warnings += _check_numerically(parameters, loss, theta)
    return warnings


def _check_numerically(parameters: Parameters, loss: Loss, theta: np.ndarray) -> Iterator[str]:
    """Repeat at `theta` the numerical checks that were made when the score was built, and yield any warnings."""
    density = loss.density
    scoring = loss.scoring
    # The probe holds the values at which the checks evaluate the density's symbolic inputs.
    inputs = unknowns([density.log_density], [density.value])
    point = compile_function([parameters.theta], parameters.in_theta(inputs))(theta)
    density.probe = Probe(density.value, loss.data, inputs, [point])
    # The score's second derivatives were built on the finding that coordinates of the same "colour" do not interact.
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
    is_plain_function = not scoring.normalised  # Unlike a PyMC distribution, it need not have a finite integral.
    if is_plain_function and grows_without_bound(density, weight):
        yield (
            f"At the estimate, the density of '{loss.name}' grows without bound, so it is no "
            "distribution: for a Gaussian, the precision is outside the positive definite region. The "
            "model may not suit the data, or the data may be too few."
        )


def _unbounded_density(parameters: Parameters, loss: Loss, rule: Tsallis, theta: np.ndarray) -> Iterator[str]:
    """A warning if the terms q(y)^α of a Tsallis score seem to have no variance, as when q is infinite at a bound.

    Here q is the fitted density, and α is the rule's `power`. Hill's estimate of the shape of the terms' upper tail is
    the mean excess of the logs of the largest terms over a cut-off.
    """
    (log_q,) = compile_function([parameters.theta], parameters.in_theta([loss.density.log_density]))(theta)
    n_in_tail = int(min(3 * np.sqrt(log_q.size), log_q.size / 3))
    largest = np.sort(log_q.ravel())[-n_in_tail - 1 :]  # The first of these is the cut-off.
    if len(largest) > FEWEST_IN_TAIL and rule.power * (largest[1:] - largest[0]).mean() > NO_VARIANCE:
        yield (
            f"The density of '{loss.name}' is so steep near the edge of its support that a few observations carry the "
            f"{type(rule).__name__} score. The estimate may be far off, whatever its standard error. Use a smaller "
            'power, or rule="log".'
        )


def _failure(search: SearchResult, parameters: Parameters, losses: list[Loss]) -> ScoreError:
    """The error that tells the user why a search failed, and in which parameters.

    A failed search has the `status` "not finite", "singular" or "no minimum". Its mask `involved` marks the parameters
    to blame.
    """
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
