"""Look for a lower minimum of the total score than the one that a local search has found.

The total score is the loss that a fit minimises, a sum of *terms* over the observations. It may have several local
minima, as for a mixture or an unknown frequency. The *basin* of a minimum is the region from which going downhill leads
to it. We evaluate the score at random points, and go downhill from those that seem to lie in another basin.

`theta` is the vector of all parameters, with the bounded ones on a log or logit scale. `losses` has an entry for each
scored variable, with its data. K is the Hessian of the total score. The score's *size* is the sum of the absolute
values of its terms.
"""

from collections.abc import Iterator

import numpy as np
from scipy import optimize

from pymc_scores.estimation.losses import Loss, cost_of_a_pass
from pymc_scores.estimation.optimiser import Objective, SearchResult, inverse_root, score_size
from pymc_scores.graph.parameters import Parameters, SmoothFunction

# Each random point costs one pass over the data, and each descent a few dozen. Long data get fewer of both.
MOST_POINTS = 192
FEWEST_POINTS = 12
SCREENING_BUDGET = 10**6  # The budget for the number of points times the number of density values in one pass.
POINTS_PER_DESCENT = 24
PASSES_PER_DESCENT = 40
PASSES_PER_LINE_SEARCH = 10
# Scattered points are drawn between these distances from the minimum. The unit is the distance at which a quadratic
# score has risen by half its size.
NEAREST = 0.3
FURTHEST = 30.0
LOG_REACH = 2.0  # The furthest that a parameter on a log or logit scale is moved. Further out, many scores are flat.
LOG_SHRINKAGE = 2.0  # A guess at a scale is below the data's standard deviation by up to this much, on the log scale.
MOVED_SHARE = 0.5  # The chance that each coordinate is moved.
FIRST_GUESSES = 4  # The number of starting points that `first_guesses` offers.
ROUNDING = 1e-9  # Two totals that differ by less than this share are equal.
QUANTILE_SAMPLE = 10**4  # Longer data are thinned to about this many values before their quantiles are taken.
# A fit has collapsed if the effective number of terms that pull its score down is under this share of another fit's.
COLLAPSED = 0.2


def first_guesses(objective: Objective, parameters: Parameters, losses: list[Loss]) -> Iterator[np.ndarray]:
    """Starting points on the scale of the data, lowest score first, for when searches from elsewhere have failed."""
    rng = np.random.default_rng(0)
    points = [_near_the_data(parameters, losses, rng) for _ in range(_number_of_points(losses))]
    with np.errstate(all="ignore"):
        totals = [objective.total_and_gradient(point)[0] for point in points]
    lowest_first = np.argsort(np.nan_to_num(totals, nan=np.inf, neginf=np.inf))  # A total of NaN or −inf ranks last.
    for k in lowest_first[:FIRST_GUESSES]:
        yield points[k]


def lower_points(
    objective: Objective, parameters: Parameters, losses: list[Loss], found: SearchResult
) -> Iterator[np.ndarray]:
    """Points at which the score is below the minimum that was `found`.

    A third of the random points are on the scale of the data, and the rest are scattered about the minimum. If the
    score has one basin, it slopes back towards the minimum from all of them, and nothing more is done. Otherwise we go
    downhill from the lowest of the points at which it does not.
    """
    rng = np.random.default_rng(0)
    size = score_size(objective, found.theta) or 1.0
    # A move along any one of these columns raises the score by half its size, if the score is quadratic.
    axes = inverse_root(found.hessian) * np.sqrt(size)
    count = _number_of_points(losses)

    elsewhere = []  # The points that seem to lie in another basin, each with its total score.
    for k in range(count):
        if k % 3 == 0:
            point = _near_the_data(parameters, losses, rng)
        else:
            point = _scattered(found.theta, axes, parameters, rng)
        with np.errstate(all="ignore"):
            total, gradient = objective.total_and_gradient(point)
            slopes_back = gradient @ (point - found.theta) >= 0 and total >= found.total
        if np.isfinite([total, *gradient]).all() and not slopes_back:
            elsewhere.append((float(total), point))

    elsewhere.sort(key=lambda pair: pair[0])
    n_descents = max(1, count // POINTS_PER_DESCENT)
    for _, point in elsewhere[:n_descents]:
        end, total_at_end = _descend(objective, point, axes, size)
        if _is_below(total_at_end, found.total) and not has_collapsed(objective, end, beside=found.theta):
            yield end


def is_better(objective: SmoothFunction, minimum: SearchResult, than: SearchResult) -> bool:
    """Whether one minimum is lower than another, both as it stands and after a penalty for overfitting.

    In a small sample, a scale that shrinks onto a chance cluster can make a minimum far below the sensible one. That
    gain rests on few terms, and the penalty is there to outweigh it.
    """
    if not _is_below(minimum.total, than.total):
        return False
    ours = penalised(objective, minimum.theta, inverse_root(minimum.hessian))
    theirs = penalised(objective, than.theta, inverse_root(than.hessian))
    return ours < theirs


def _is_below(total: float, other: float) -> bool:
    return total < other - ROUNDING * abs(other)


def penalised(objective: SmoothFunction, theta: np.ndarray, root: np.ndarray) -> float:
    """The total score plus ½ tr(K⁻¹J) log n, which is the counterpart of BIC's penalty.

    Here n is the number of terms, and J is the sum of the outer products of their gradients. `root` is a matrix R with
    RRᵀ = K⁻¹, so the trace is the sum of the terms' squared slopes along the columns of R.

    `pms.select` ranks models that have a `ScorePotential` by the same formula, but with a row, a group or a block of
    the data in place of each term.
    """
    trace = 0.0
    for direction in root.T:
        for slopes in objective.slopes(theta, direction):
            trace += (slopes**2).sum()
    terms_by_variable = objective.values(theta)
    total = sum(terms.sum() for terms in terms_by_variable)
    n_terms = sum(terms.size for terms in terms_by_variable)
    return float(total + trace * np.log(n_terms) / 2)


def has_collapsed(objective: Objective, theta: np.ndarray, beside: np.ndarray) -> bool:
    """Whether the fit at `theta` owes its low score to far fewer observations than the fit at `beside` does.

    A scale that shrinks onto a few close observations can lower a score without limit, and such a fit means nothing.
    """
    return _gaining_terms(objective, theta) < COLLAPSED * _gaining_terms(objective, beside)


def _gaining_terms(objective: Objective, theta: np.ndarray) -> float:
    """The effective number of terms that pull the score down, by lying below the median term.

    It is (Σg)²/Σg², for the gaps g below the median. An outlier pushes the score up, and so does not count.
    """
    terms = np.concatenate([own.ravel() for own in objective.values(theta)])
    gains = np.maximum(np.median(terms) - terms, 0)
    with np.errstate(all="ignore"):
        return float(gains.sum() ** 2 / (gains @ gains))


def _number_of_points(losses: list[Loss]) -> int:
    """How many random points to try, given the cost of evaluating the score at one."""
    return int(np.clip(SCREENING_BUDGET // cost_of_a_pass(losses), FEWEST_POINTS, MOST_POINTS))


def _scattered(theta: np.ndarray, axes: np.ndarray, parameters: Parameters, rng: np.random.Generator) -> np.ndarray:
    """A point in a random direction from `theta`, at a distance whose log is uniform, in units of the `axes`."""
    direction = rng.normal(size=theta.size)
    shortest_step = axes @ direction / np.linalg.norm(direction) * NEAREST
    step = shortest_step * (FURTHEST / NEAREST) ** rng.uniform()
    on_log_scale = parameters.transformed & ~parameters.circular
    step = np.where(on_log_scale, step.clip(-LOG_REACH, LOG_REACH), step)
    # Some coordinates keep their fitted values, so that part of the model still fits the data. At least one moves.
    is_moved = rng.uniform(size=theta.size) < MOVED_SHARE
    is_moved[rng.integers(theta.size)] = True
    return theta + np.where(is_moved, step, 0)


def _near_the_data(parameters: Parameters, losses: list[Loss], rng: np.random.Generator) -> np.ndarray:
    """A random point on the scale of the data.

    An angle or a parameter without bounds may be a location, and gets a quantile of the data. A positive one gets a
    power of their standard deviation, after that is shrunk by a random factor. Any other bounded one gets a standard
    Normal draw on its unconstrained scale.
    """
    n_parameters = parameters.start.size
    data = losses[rng.integers(len(losses))].data.ravel()
    thinned = data[:: 1 + data.size // QUANTILE_SAMPLE]
    locations = np.quantile(thinned, rng.uniform(size=n_parameters))
    log_spread = np.log(data.std() or 1.0) - rng.uniform(0, LOG_SHRINKAGE)
    # A positive parameter may be a standard deviation, a variance, a rate, a precision, or have no units.
    power = rng.choice([1, 2, -1, -2, 0], p=[0.6, 0.1, 0.1, 0.1, 0.1])
    bounded = np.where(parameters.logged, power * log_spread, rng.normal(size=n_parameters))
    return np.where(parameters.transformed & ~parameters.circular, bounded, locations)


def _descend(objective: Objective, origin: np.ndarray, axes: np.ndarray, size: float) -> tuple[np.ndarray, float]:
    """Go downhill from `origin` for a few steps of L-BFGS. Returns the point reached, and the total score there."""
    # The first step has length 1 in these coordinates, and must not leap over the basin in which the point lies.
    basis = axes * NEAREST

    def value_and_slope(x: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = objective.total_and_gradient(origin + basis @ x)
        if not np.isfinite([total, *gradient]).all():
            return np.inf, np.zeros_like(x)
        return total / size, basis.T @ gradient / size

    options = {"maxfun": PASSES_PER_DESCENT, "maxls": PASSES_PER_LINE_SEARCH}
    with np.errstate(all="ignore"):
        found = optimize.minimize(value_and_slope, np.zeros(origin.size), jac=True, method="L-BFGS-B", options=options)
    return origin + basis @ found.x, float(found.fun * size)
