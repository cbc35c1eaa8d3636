"""Minimise a smooth function of a vector `theta`, and tell a strict minimum from a flat or endless slope.

The function is a total score: a sum of *terms* over the observations. The units of the score and of the parameters are
arbitrary, so no tolerance can be absolute. Changes in the score are measured against its *size*, the sum of the
absolute values of its terms. Steps are taken in coordinates in which the Hessian is near the identity.

The search runs in *rounds*. Each takes a few trust-region steps and then renews the coordinates. When a round converges
or gains nothing, plain Newton steps test whether the point is a strict minimum. If the search fails, it *blames* the
parameters along which the score is flat or still falling, so that a message can name them.
"""

from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np
from scipy import optimize

_ROUNDS = 25
_STEPS_PER_ROUND = 8
_NEWTON_STEPS = 6
TINY = 1e-150  # The square of a smaller scale would underflow.
HUGE = 1e100  # This stands in for an infinite score, which SciPy's optimisers cannot take.

# Limits on the eigenvalues of a Hessian that has been rescaled to have a unit diagonal.
SINGULAR = 1e-12  # With a smaller eigenvalue, the point is not a strict minimum.
NO_CURVATURE = 1e-9  # The directions with a smaller eigenvalue are then blamed.
ROUNDING = 1e-6  # A negative eigenvalue that is closer to zero than this is taken for zero.

# Limits on changes in the score, as shares of its size.
STALLED = 1e-13  # A round that gains no more than this has stalled.
ALLOWED_RISE = 1e-9  # A Newton step that ends higher by more than this has failed.
LEFT_TO_GAIN = 1e-12  # At a minimum, the squared length gᵀK⁻¹g of the gradient g, for the Hessian K, is below this.

STEADY_HESSIAN = 1e-6  # At a minimum, a Newton step changes the Hessian by less than this share, apart from rounding.
HESSIAN_ROUNDING = 1e-14  # That rounding is taken to be this, divided by the smallest rescaled eigenvalue.
FLAT_GRADIENT = 1e-7  # The trust-region steps have converged at a smaller gradient, in their own coordinates.
RADII = (1.0, 1e-4, 1e-8)  # The first radius of the trust region. The smaller are tried if no step is accepted.
OUT_OF_STEPS = 1  # SciPy's status for a search that has used all its iterations.
REAL_PART = 0.05  # A coordinate takes part in a direction if its entry is at least this share of the largest.
STILL_MOVING = 0.1  # If the rounds run out, a parameter is blamed if it moved at least this share of the most.


class Objective(Protocol):
    """The function to minimise."""

    def values(self, theta: np.ndarray) -> list[np.ndarray]:
        """The arrays of terms that add up to the total."""

    def total_and_gradient(self, theta: np.ndarray) -> list[np.ndarray]:
        """The total, and its gradient in `theta`."""

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        """The Hessian of the total."""


@dataclass(frozen=True)
class SearchResult:
    """Where a search ended. If it failed, `involved` marks the parameters to blame.

    The status is "singular" if the score has no curvature in some direction there, and "not finite" if the score or
    its gradient is not finite at the start. Any other failure is "no minimum".
    """

    status: Literal["minimum", "singular", "no minimum", "not finite"]
    theta: np.ndarray
    total: float
    hessian: np.ndarray
    involved: np.ndarray
    path: tuple[np.ndarray, ...] = ()  # The starting point, and the point after each trust-region step.


def minimise(objective: Objective, start: np.ndarray, transformed: np.ndarray) -> SearchResult:
    """Search for a strict local minimum from `start`. `transformed` marks the parameters on a log or logit scale."""
    path = [start]
    theta = start
    total, gradient = objective.total_and_gradient(theta)
    if not (np.isfinite(total) and np.isfinite(gradient).all()):
        return SearchResult("not finite", theta, np.inf, hessian=np.empty(0), involved=np.ones(start.size, bool))
    hessian = objective.hessian(theta)
    previous_theta = theta
    for _ in range(_ROUNDS):
        if not np.isfinite(hessian).all():
            break
        previous_theta = theta
        previous_total = total
        size = score_size(objective, theta) or 1.0
        theta, has_stopped = _descend(objective, theta, hessian, size, transformed, path)
        total = objective.total_and_gradient(theta)[0]
        hessian = objective.hessian(theta)
        gain = previous_total - total
        has_stalled = not gain > STALLED * size  # A gain of NaN counts as a stall too.
        if has_stopped or has_stalled:
            search = _polish(objective, theta, hessian, size)
            if search.status == "minimum" or has_stalled:
                return replace(search, path=tuple(path))
    # The last round's moves are compared as relative changes. On a log scale, a difference is one already.
    travelled = np.abs(theta - previous_theta) / (1e-300 + np.where(transformed, 1, np.abs(theta)))
    still_moving = travelled >= STILL_MOVING * travelled.max()
    return SearchResult("no minimum", theta, float(total), hessian, involved=still_moving, path=tuple(path))


def score_size(objective: Objective, theta: np.ndarray) -> float:
    """The sum of the absolute values of the terms. Unlike the total, it cannot be near zero by cancellation."""
    return sum(np.abs(terms).sum() for terms in objective.values(theta))


def equilibrated(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rescale a Hessian H to Hᵢⱼ/(sᵢsⱼ), which has a unit diagonal and so does not depend on the parameters' units.

    Returns the scales s, and that matrix's eigenvalues, in ascending order, and eigenvectors.
    """
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale = np.where(scale > TINY, scale, 1.0)
    return scale, *np.linalg.eigh(hessian / np.outer(scale, scale))


def inverse_root(hessian: np.ndarray) -> np.ndarray:
    """A matrix R with R Rᵀ the inverse of a positive definite Hessian."""
    scale, values, vectors = equilibrated(hessian)
    return vectors / np.sqrt(values) / scale[:, None]


def loaded_on(directions: np.ndarray) -> np.ndarray:
    """A mask of the coordinates that take a real part in any of the `directions`, which are the columns."""
    return (np.abs(directions) >= REAL_PART * np.abs(directions).max(axis=0)).any(axis=1)


def _search_basis(hessian: np.ndarray, size: float, transformed: np.ndarray) -> np.ndarray:
    """The axes, as columns, of coordinates in which the score divided by its size has a curvature of about 1."""
    # Far from a minimum the Hessian may not be positive definite, so its eigenvalues are made positive.
    scale, values, vectors = equilibrated(hessian)
    curvature = (vectors * np.maximum(np.abs(values), 10 * SINGULAR)) @ vectors.T * np.outer(scale, scale)
    # Far out on a log or logit scale many scores are flat. An added curvature of 1/4 keeps a step of length 1 from
    # moving such a parameter by more than 2.
    scale, values, vectors = equilibrated(curvature / size + np.diag(np.where(transformed, 1 / 4, 0.0)))
    return vectors / np.sqrt(np.maximum(values, SINGULAR)) / scale[:, None]


def _descend(
    objective: Objective, origin: np.ndarray, hessian: np.ndarray, size: float, transformed: np.ndarray, path: list
) -> tuple[np.ndarray, bool]:
    """One round of trust-region steps from `origin`, whose points are appended to `path`.

    Returns the last point, and whether the round stopped for another reason than running out of steps.
    """
    basis = _search_basis(hessian, size, transformed)
    at_origin = objective.total_and_gradient(origin)[0]

    def value_and_slope(x: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = objective.total_and_gradient(origin + basis @ x)
        value = (total - at_origin) / size
        slope = basis.T @ gradient / size
        if np.abs([value, *slope]).max() < HUGE:
            return value, slope
        # After an overflow or a NaN, a huge value makes SciPy reject the step. The slope is only a finite placeholder.
        return HUGE, np.ones_like(x)

    def curvature(x: np.ndarray) -> np.ndarray:
        hessian_at_x = objective.hessian(origin + basis @ x) if x.any() else hessian
        matrix = basis.T @ hessian_at_x @ basis / size
        return matrix if np.abs(matrix).max() < HUGE else np.eye(x.size)

    options = {"maxiter": _STEPS_PER_ROUND, "gtol": FLAT_GRADIENT}
    for method in ("trust-exact", "trust-ncg"):
        for radius in RADII:
            try:
                with np.errstate(all="ignore"):
                    found = optimize.minimize(
                        value_and_slope,
                        np.zeros(origin.size),
                        jac=True,
                        hess=curvature,
                        method=method,
                        callback=lambda x: path.append(origin + basis @ x),
                        options=options | {"initial_trust_radius": radius},
                    )
            except (ValueError, UnboundLocalError, np.linalg.LinAlgError):
                # SciPy raises these when it cannot solve for a step, so the other method is tried.
                break
            has_stopped = found.status != OUT_OF_STEPS
            if found.x.any() or has_stopped:
                return origin + basis @ found.x, has_stopped
    return origin, True


def _polish(objective: Objective, theta: np.ndarray, hessian: np.ndarray, size: float) -> SearchResult:
    """Take Newton steps from `theta`, to reach a strict minimum exactly or to show that there is none nearby.

    A small gradient is not enough, since a slope may only be flattening out, as exp(−θ) does. At a minimum the steps
    vanish, and the Hessian stops changing. On such a slope it changes by a fixed share at every step.
    """
    origin = theta
    involved = np.ones(theta.size, bool)
    at_origin, gradient = objective.total_and_gradient(theta)
    for _ in range(_NEWTON_STEPS):
        if not np.isfinite(hessian).all():
            break
        _, values, vectors = equilibrated(hessian)
        if values[0] < SINGULAR:
            blamed = loaded_on(vectors[:, values < NO_CURVATURE])
            if values[0] > -ROUNDING:
                return SearchResult("singular", origin, float(at_origin), hessian, blamed)
            return SearchResult("no minimum", origin, float(at_origin), hessian, blamed)
        root = inverse_root(hessian)
        whitened = root.T @ gradient
        step = root @ whitened
        # If this step fails, the parameters that it moves most are blamed.
        involved = loaded_on((step * np.sqrt(np.diag(hessian)))[:, None])
        theta = theta - step
        total, gradient = objective.total_and_gradient(theta)
        if not total <= at_origin + ALLOWED_RISE * size:
            break

        hessian = objective.hessian(theta)
        relative_change = root.T @ hessian @ root - np.eye(theta.size)
        if not np.isfinite(relative_change).all():
            break
        is_steady = np.abs(relative_change).max() < STEADY_HESSIAN + HESSIAN_ROUNDING / values[0]
        if is_steady and whitened @ whitened < LEFT_TO_GAIN * size:
            return SearchResult("minimum", theta, float(total), hessian, involved=np.zeros(theta.size, bool))
        # If the steps run out, the parameters along which the Hessian changes most are blamed.
        changes, directions = np.linalg.eigh(relative_change)
        scale = np.sqrt(np.abs(np.diag(hessian)))
        unit_free_directions = (root * scale[:, None]) @ directions
        involved = loaded_on(unit_free_directions[:, [np.abs(changes).argmax()]])
    return SearchResult("no minimum", origin, float(at_origin), hessian, involved)
