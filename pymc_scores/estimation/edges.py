"""A score whose least value is a limit, as that of a negative binomial is where it becomes a Poisson.

Such a model has no estimate, but it has a score: the one at a point from which going further gains next to nothing. The
directions in which the score levels off are held there, and the others have a minimum as usual.
"""

from dataclasses import dataclass

import numpy as np

from pymc_scores.estimation.basins import has_collapsed, penalised
from pymc_scores.estimation.optimiser import SearchResult, equilibrated, inverse_root, loaded_on
from pymc_scores.graph.parameters import Parameters, SmoothFunction

# These two are shares of the size of the score. The search goes on until it finds only rounding error, which is large
# far out. So we go back to its first point from which under the first share is left to gain. That point must also be
# within the second share of where the search ended.
LEFT_TO_GAIN = 1e-6
NEAR_THE_END = 1e-4
FLAT = 1e-9  # an eigenvalue this small, of a Hessian with a unit diagonal, is rounding
# Near a minimum a Newton step leaves the curvature as it is. On the way to a limit it takes off about two thirds.
STEADY = 0.2
INDEPENDENT = 1e-7  # the least singular value, among columns of length 1, that is not rounding


@dataclass(frozen=True)
class Edge:
    theta: np.ndarray
    root: np.ndarray  # R, with a column for each direction that has a minimum, and RᵀKR the identity
    held: np.ndarray  # which coordinates take part in the other directions
    parameters: int  # how many the model has away from the edge, without any that never bear on the score


def lowest_edge(objective: SmoothFunction, parameters: Parameters, searches: list[SearchResult]) -> Edge | None:
    """The lowest edge at which a search failed. None if there is none, or if the last search found a better minimum."""
    ends = sorted((search for search in searches if np.isfinite(search.total)), key=lambda search: search.total)
    for search in (search for search in ends if search.status != "minimum"):
        if any(has_collapsed(objective, search.theta, beside=other.theta) for other in ends):
            continue
        edge = _edge_on_the_way(objective, parameters, search)
        if edge is None:
            continue
        last = searches[-1]
        if last.status != "minimum":
            return edge
        # A parameter at the edge costs what the others do, as it does in `select`.
        edge_root = edge.root * np.sqrt(edge.parameters / max(edge.root.shape[1], 1))
        at_minimum = penalised(objective, last.theta, inverse_root(last.hessian))
        return edge if penalised(objective, edge.theta, edge_root) < at_minimum else None
    return None


def _edge_on_the_way(objective: SmoothFunction, parameters: Parameters, failed: SearchResult) -> Edge | None:
    """The edge towards which a search went before it failed. None if the score never levels off."""
    size = sum(np.abs(terms).sum() for terms in objective.values(failed.theta))
    for theta in failed.path:
        total, gradient = objective.total_and_gradient(theta)
        if not total <= failed.total + NEAR_THE_END * size:
            continue
        hessian = objective.hessian(theta)
        if not np.isfinite(hessian).all():
            continue
        scale, curvatures, directions = equilibrated(hessian)
        left_to_gain = np.sum((directions.T @ (gradient / scale)) ** 2 / np.maximum(curvatures, FLAT))
        if curvatures[0] > -FLAT and left_to_gain < LEFT_TO_GAIN * size:
            return _edge_at(theta, hessian, objective, parameters)
    return None


def _edge_at(theta: np.ndarray, hessian: np.ndarray, objective: SmoothFunction, parameters: Parameters) -> Edge | None:
    scale, curvatures, directions = equilibrated(hessian)
    is_curved = curvatures > FLAT
    root = directions[:, is_curved] / np.sqrt(curvatures[is_curved]) / scale[:, None]
    theta = theta - root @ (root.T @ objective.total_and_gradient(theta)[1])
    after_the_step = root.T @ objective.hessian(theta) @ root
    if not np.isfinite(after_the_step).all():
        return None
    ratios, axes = np.linalg.eigh(after_the_step)
    is_steady = np.abs(ratios - 1) < STEADY
    level = np.column_stack([directions[:, ~is_curved], scale[:, None] * (root @ axes[:, ~is_steady])])
    if not level.size:
        return None
    held = loaded_on(level)
    root = root @ axes[:, is_steady] / np.sqrt(ratios[is_steady])
    size = _rank(objective, np.where(held, parameters.start, theta))
    return Edge(theta, root, held, parameters=max(size, root.shape[1]))


def _rank(objective: SmoothFunction, theta: np.ndarray) -> int:
    """The number of directions in which the terms of the score change."""
    with np.errstate(all="ignore"):
        slopes = [np.concatenate([s.ravel() for s in objective.slopes(theta, e)]) for e in np.eye(theta.size)]
    columns = np.nan_to_num(np.column_stack(slopes), posinf=0, neginf=0)
    lengths = np.linalg.norm(columns, axis=0)
    return int(np.linalg.matrix_rank(columns / np.where(lengths > 0, lengths, 1), tol=INDEPENDENT))
