"""Finding a strict minimum of a score whose units, and whose parameters' units, are arbitrary."""

from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np
from scipy import optimize

SINGULAR = 1e-12  # the smallest eigenvalue of a Hessian with a unit diagonal that rounding leaves usable
_ROUNDS = 25
_STEPS_PER_ROUND = 8
_NEWTON_STEPS = 6
TINY = 1e-150  # the square of a smaller scale would underflow
HUGE = 1e100  # stands in for an infinite score, which SciPy's optimisers cannot take
NO_CURVATURE = 1e-9  # an eigenvalue of the equilibrated Hessian that marks a direction as at fault
ROUNDING = 1e-6  # a negative eigenvalue that is smaller in size is taken for zero


class Objective(Protocol):
    def values(self, theta: np.ndarray) -> list[np.ndarray]: ...
    def total_and_gradient(self, theta: np.ndarray) -> list[np.ndarray]: ...
    def hessian(self, theta: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class SearchResult:
    """Where a search ended. If it failed, `involved` marks the parameters to blame."""

    status: Literal["minimum", "singular", "no minimum", "not finite"]
    theta: np.ndarray
    total: float
    hessian: np.ndarray
    involved: np.ndarray
    path: tuple[np.ndarray, ...] = ()  # the start, and the point after each step


def minimise(objective: Objective, start: np.ndarray, transformed: np.ndarray) -> SearchResult:
    """Alternate trust-region steps with a change to coordinates in which the Hessian is the identity."""
    path = [start]
    theta = start
    everything = np.ones(start.size, bool)
    total, gradient = objective.total_and_gradient(theta)
    if not (np.isfinite(total) and np.isfinite(gradient).all()):
        return SearchResult("not finite", theta, np.inf, np.empty(0), everything)
    hessian = objective.hessian(theta)
    previous = theta
    for _ in range(_ROUNDS):
        if not np.isfinite(hessian).all():
            break
        previous = theta
        before = total
        size = sum(np.abs(terms).sum() for terms in objective.values(theta)) or 1.0
        theta, settled = _descend(objective, theta, hessian, size, transformed, path)
        total = objective.total_and_gradient(theta)[0]
        hessian = objective.hessian(theta)
        stalled = not before - total > 1e-13 * size
        if settled or stalled:
            search = _polish(objective, theta, hessian, size)
            if search.status == "minimum" or stalled:
                return replace(search, path=tuple(path))
    travelled = np.abs(theta - previous) / (1e-300 + np.where(transformed, 1, np.abs(theta)))
    return SearchResult("no minimum", theta, float(total), hessian, travelled >= 0.1 * travelled.max(), tuple(path))


def equilibrated(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scales that give a Hessian a unit diagonal, and its eigenvalues and vectors after that."""
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale = np.where(scale > TINY, scale, 1.0)
    return scale, *np.linalg.eigh(hessian / np.outer(scale, scale))


def inverse_root(hessian: np.ndarray) -> np.ndarray:
    """A matrix R with R Rᵀ the inverse of a positive definite Hessian."""
    scale, values, vectors = equilibrated(hessian)
    return vectors / np.sqrt(values) / scale[:, None]


def loaded_on(directions: np.ndarray) -> np.ndarray:
    """Which coordinates take a real part in any of the columns."""
    return (np.abs(directions) >= 0.05 * np.abs(directions).max(axis=0)).any(axis=1)


def _descend(
    objective: Objective, origin: np.ndarray, hessian: np.ndarray, size: float, transformed: np.ndarray, path: list
) -> tuple[np.ndarray, bool]:
    """A few steps, whose points are added to the `path`. Returns the last, and whether the search has settled."""
    scale, values, vectors = equilibrated(hessian)
    curvature = (vectors * np.maximum(np.abs(values), 10 * SINGULAR)) @ vectors.T * np.outer(scale, scale)
    # A parameter on a log or logit scale must not leap: far out, many scores are flat.
    scale, values, vectors = equilibrated(curvature / size + np.diag(transformed / 4))
    basis = vectors / np.sqrt(np.maximum(values, SINGULAR)) / scale[:, None]
    at_origin = objective.total_and_gradient(origin)[0]

    def value_and_slope(x: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = objective.total_and_gradient(origin + basis @ x)
        value = (total - at_origin) / size
        slope = basis.T @ gradient / size
        return (value, slope) if np.abs([value, *slope]).max() < HUGE else (HUGE, np.ones_like(x))

    def bend(x: np.ndarray) -> np.ndarray:
        matrix = basis.T @ (objective.hessian(origin + basis @ x) if x.any() else hessian) @ basis / size
        return matrix if np.abs(matrix).max() < HUGE else np.eye(x.size)

    options = {"maxiter": _STEPS_PER_ROUND, "gtol": 1e-7}
    for method in ("trust-exact", "trust-ncg"):
        # Smaller regions follow, should the first contain no lower point.
        for radius in (1.0, 1e-4, 1e-8):
            try:
                with np.errstate(all="ignore"):
                    found = optimize.minimize(
                        value_and_slope,
                        np.zeros(origin.size),
                        jac=True,
                        hess=bend,
                        method=method,
                        callback=lambda x: path.append(origin + basis @ x),
                        options=options | {"initial_trust_radius": radius},
                    )
            except (ValueError, UnboundLocalError, np.linalg.LinAlgError):  # a degenerate subproblem
                break
            if found.x.any() or found.status != 1:
                return origin + basis @ found.x, found.status != 1
    return origin, True


def _polish(objective: Objective, theta: np.ndarray, hessian: np.ndarray, size: float) -> SearchResult:
    """Take Newton steps. At a minimum they vanish; where a slope only flattens, the Hessian drifts."""
    origin = theta
    involved = np.ones(theta.size, bool)
    at_origin, gradient = objective.total_and_gradient(theta)
    for _ in range(_NEWTON_STEPS):
        if not np.isfinite(hessian).all():
            break
        values, vectors = equilibrated(hessian)[1:]
        if values[0] < SINGULAR:
            blamed = loaded_on(vectors[:, values < NO_CURVATURE])
            if values[0] > -ROUNDING:
                return SearchResult("singular", origin, float(at_origin), hessian, blamed)
            return SearchResult("no minimum", origin, float(at_origin), hessian, blamed)
        root = inverse_root(hessian)
        whitened = root.T @ gradient
        step = root @ whitened
        involved = loaded_on((step * np.sqrt(np.diag(hessian)))[:, None])
        theta = theta - step
        total, gradient = objective.total_and_gradient(theta)
        if not total <= at_origin + 1e-9 * size:
            break
        hessian = objective.hessian(theta)
        change = root.T @ hessian @ root - np.eye(theta.size)
        if not np.isfinite(change).all():
            break
        rounding = 1e-14 / values[0]
        if np.abs(change).max() < 1e-6 + rounding and whitened @ whitened < 1e-12 * size:
            return SearchResult("minimum", theta, float(total), hessian, np.zeros(theta.size, bool))
        drift, directions = np.linalg.eigh(change)
        involved = loaded_on(
            (root * np.sqrt(np.abs(np.diag(hessian)))[:, None] @ directions)[:, [np.abs(drift).argmax()]]
        )
    return SearchResult("no minimum", origin, float(at_origin), hessian, involved)
