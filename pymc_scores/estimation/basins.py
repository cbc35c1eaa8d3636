"""Look for a lower minimum than the one that was found, as a mixture or a frequency may have."""

from collections.abc import Iterator

import numpy as np
from scipy import optimize

from pymc_scores.estimation.losses import Loss, cost_of_a_pass
from pymc_scores.estimation.optimiser import Objective, SearchResult, inverse_root
from pymc_scores.graph.parameters import Parameters, SmoothFunction

# Each point costs one pass over the data, and each descent a few dozen. Long data get fewer of both.
MOST_POINTS = 192
FEWEST_POINTS = 12
SCREENING_BUDGET = 10**6  # the most that the points times the cost of a pass may come to
POINTS_PER_DESCENT = 24
PASSES_PER_DESCENT = 40
# Points lie at these distances from the minimum, in units of the move that would double the size of the score.
NEAREST = 0.3
FURTHEST = 30.0
LOG_REACH = 2.0  # how far a parameter on a log or logit scale is moved, since further out many scores are flat
FIRST_GUESSES = 4
ROUNDING = 1e-9  # two totals that differ by less than this share are equal
QUANTILE_SAMPLE = 10**4  # values, from which the quantiles of longer data are taken
# A scale that collapses onto a few close observations lowers a local score without limit, and means nothing. It shows
# as a score that is pulled down by under this share of the terms that pull it down elsewhere.
COLLAPSED = 0.2
MOVED_SHARE = 0.5  # of the coordinates, on average


def first_guesses(objective: Objective, parameters: Parameters, losses: list[Loss]) -> Iterator[np.ndarray]:
    """Points on the scale of the data, for when no search from near the initial values finds a minimum."""
    rng = np.random.default_rng(0)
    points = [_near_the_data(parameters, losses, rng) for _ in range(_number_of_points(losses))]
    with np.errstate(all="ignore"):
        totals = np.nan_to_num([objective.total_and_gradient(point)[0] for point in points], nan=np.inf, neginf=np.inf)
    for k in np.argsort(totals)[:FIRST_GUESSES]:
        yield points[k]


def lower_points(
    objective: Objective, parameters: Parameters, losses: list[Loss], found: SearchResult
) -> Iterator[np.ndarray]:
    """Points at which the score is below the minimum that was `found`.

    Points are scattered about it. Where the score has one basin, it slopes back towards the minimum from all of them,
    and nothing more is done. From the lowest of those where it does not, the slope is followed downhill.
    """
    rng = np.random.default_rng(0)
    size = sum(np.abs(terms).sum() for terms in objective.values(found.theta)) or 1.0
    axes = inverse_root(found.hessian) * np.sqrt(size)
    count = _number_of_points(losses)

    elsewhere = []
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
    for _, point in elsewhere[: max(1, count // POINTS_PER_DESCENT)]:
        end, total_at_end = _descend(objective, point, axes, size)
        if _is_below(total_at_end, found.total) and not has_collapsed(objective, end, beside=found.theta):
            yield end


def is_better(objective: SmoothFunction, minimum: SearchResult, than: SearchResult) -> bool:
    """Whether a minimum is lower than another, both as it stands and after `select`'s penalty for its parameters.

    In a small sample, a scale that shrinks onto a chance cluster can make a minimum far below the sensible one. That
    gain rests on few terms, so its penalty is larger still.
    """
    if not _is_below(minimum.total, than.total):
        return False
    ours, theirs = (penalised(objective, own.theta, inverse_root(own.hessian)) for own in (minimum, than))
    return ours < theirs


def _is_below(total: float, other: float) -> bool:
    return total < other - ROUNDING * abs(other)


def penalised(objective: SmoothFunction, theta: np.ndarray, root: np.ndarray) -> float:
    """ΣS + ½ tr(K⁻¹J) log n, with each term taken as a unit. `root` is R, with RRᵀ = K⁻¹."""
    terms = objective.values(theta)
    trace = sum((slopes**2).sum() for direction in root.T for slopes in objective.slopes(theta, direction))
    return float(sum(own.sum() for own in terms) + trace * np.log(sum(own.size for own in terms)) / 2)


def has_collapsed(objective: Objective, theta: np.ndarray, beside: np.ndarray) -> bool:
    return _gaining_terms(objective, theta) < COLLAPSED * _gaining_terms(objective, beside)


def _gaining_terms(objective: Objective, theta: np.ndarray) -> float:
    """The effective number of terms that pull the score down. An outlier pushes it up, and so does not count."""
    terms = np.concatenate([own.ravel() for own in objective.values(theta)])
    gains = np.maximum(np.median(terms) - terms, 0)
    with np.errstate(all="ignore"):
        return float(gains.sum() ** 2 / (gains @ gains))


def _number_of_points(losses: list[Loss]) -> int:
    return int(np.clip(SCREENING_BUDGET // cost_of_a_pass(losses), FEWEST_POINTS, MOST_POINTS))


def _scattered(theta: np.ndarray, axes: np.ndarray, parameters: Parameters, rng: np.random.Generator) -> np.ndarray:
    """A point in a random direction from `theta`. Some coordinates stay, so that the others still fit the data."""
    direction = rng.normal(size=theta.size)
    step = axes @ direction / np.linalg.norm(direction) * NEAREST * (FURTHEST / NEAREST) ** rng.uniform()
    step = np.where(parameters.transformed & ~parameters.circular, step.clip(-LOG_REACH, LOG_REACH), step)
    moves = rng.uniform(size=theta.size) < MOVED_SHARE
    moves[rng.integers(theta.size)] = True
    return theta + np.where(moves, step, 0)


def _near_the_data(parameters: Parameters, losses: list[Loss], rng: np.random.Generator) -> np.ndarray:
    """A point whose locations are quantiles of the data, and whose scales are a power of their spread."""
    data = losses[rng.integers(len(losses))].data.ravel()
    locations = np.quantile(data[:: 1 + data.size // QUANTILE_SAMPLE], rng.uniform(size=parameters.start.size))
    log_spread = np.log(data.std() or 1.0) - rng.uniform(0, LOG_REACH)
    # A positive parameter may be a standard deviation, a variance, a rate, a precision, or have no units.
    log_scales = rng.choice([1, 2, -1, -2, 0], p=[0.6, 0.1, 0.1, 0.1, 0.1]) * log_spread
    others = np.where(parameters.logged, log_scales, rng.normal(size=parameters.start.size))
    return np.where(parameters.transformed & ~parameters.circular, others, locations)


def _descend(objective: Objective, origin: np.ndarray, axes: np.ndarray, size: float) -> tuple[np.ndarray, float]:
    """A short search that needs no Hessian. Returns where it ends, and the score there."""
    # The first step has length 1 in these coordinates, and must not leap over the basin in which the point lies.
    basis = axes * NEAREST

    def value_and_slope(x: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = objective.total_and_gradient(origin + basis @ x)
        if not np.isfinite([total, *gradient]).all():
            return np.inf, np.zeros_like(x)
        return total / size, basis.T @ gradient / size

    options = {"maxfun": PASSES_PER_DESCENT, "maxls": 10}
    with np.errstate(all="ignore"):
        found = optimize.minimize(value_and_slope, np.zeros(origin.size), jac=True, method="L-BFGS-B", options=options)
    return origin + basis @ found.x, float(found.fun * size)
