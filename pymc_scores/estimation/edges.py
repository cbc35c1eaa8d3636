"""Score a model whose least score is reached only in a limit, which we call an *edge*.

A negative binomial that is fitted to Poisson counts is an example: its score keeps falling as its shape parameter
grows, but levels off. Such a model has no estimate, and the search for a minimum fails. It can still be compared with
other models, by its score at a point from which going further gains next to nothing. The directions in which the score
levels off are held at that point, and the other directions have a minimum as usual.

`theta` is the vector of unconstrained parameters. The total score is a sum of *terms*, its *size* is the sum of their
absolute values, and K is its Hessian. So that units do not matter, `equilibrated` divides the rows and columns of K by
a `scale` that gives it a unit diagonal. That matrix has the eigenvalues `curvatures`, in ascending order, and the
eigenvectors `directions`.
"""

from dataclasses import dataclass

import numpy as np

from pymc_scores.estimation.basins import has_collapsed, penalised
from pymc_scores.estimation.optimiser import SearchResult, equilibrated, inverse_root, loaded_on, score_size
from pymc_scores.graph.parameters import Parameters, SmoothFunction

# A point counts as being at the edge if it meets two limits, which are shares of the size of the score.
LEFT_TO_GAIN = 1e-6  # The limit on gᵀK⁻¹g for the gradient g, which is twice the gain that a Newton step promises.
NEAR_THE_END = 1e-4  # The limit on how far its score lies above that at the end of the failed search.
FLAT = 1e-9  # An eigenvalue this small, of a Hessian rescaled to have a unit diagonal, is taken for zero.
# Near a minimum, a Newton step leaves the curvature as it is. On the way to a limit, it takes off about two thirds. A
# direction has a minimum if its curvature changes by less than this share.
STEADY = 0.2
INDEPENDENT = 1e-7  # A smaller singular value, of a matrix whose columns have length 1, is taken for zero.


@dataclass(frozen=True)
class Edge:
    """A point at which the score has levelled off in some directions, and is least in the others."""

    theta: np.ndarray
    root: np.ndarray  # A matrix R with a column for each direction that has a minimum, such that RᵀKR = I.
    held: np.ndarray  # A mask of the coordinates that take part in the directions without a minimum.
    parameters: int  # The number of parameters that affect the score away from the edge.


def lowest_edge(objective: SmoothFunction, parameters: Parameters, searches: list[SearchResult]) -> Edge | None:
    """The lowest edge that one of the failed `searches` was heading for.

    The searches began at different points and stopped at the first success, so only the last may have found a minimum.
    Returns None if there is no edge, or if that minimum is better once both are penalised for their parameters. The
    penalty is the counterpart of BIC's: ½ tr(K⁻¹J) log n, where J sums the outer products of the n terms' gradients.
    """
    ends = sorted((search for search in searches if np.isfinite(search.total)), key=lambda search: search.total)
    for search in ends:
        if search.status == "minimum":
            continue
        # A scale that has shrunk onto a few observations is a false limit.
        if any(has_collapsed(objective, search.theta, beside=other.theta) for other in ends):
            continue
        edge = _edge_on_the_way(objective, parameters, search)
        if edge is None:
            continue
        last = searches[-1]
        if last.status != "minimum":
            return edge
        # The penalty sums over the columns of the root. Scaling them up charges each held parameter as much as the
        # average free one, as `pms.select` does.
        n_free = max(edge.root.shape[1], 1)
        edge_root = edge.root * np.sqrt(edge.parameters / n_free)
        at_minimum = penalised(objective, last.theta, inverse_root(last.hessian))
        at_edge = penalised(objective, edge.theta, edge_root)
        return edge if at_edge < at_minimum else None
    return None


def _edge_on_the_way(objective: SmoothFunction, parameters: Parameters, failed: SearchResult) -> Edge | None:
    """The edge that a failed search was heading for, or None if the score never levels off along its path.

    The search ends far out, where rounding error swamps the derivatives. So we take the first point on its path that is
    as good as the end.
    """
    size = score_size(objective, failed.theta)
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
    """Sort the directions at `theta` into those with a minimum and those that level off. None if none levels off.

    A direction levels off if it has no curvature, or if one Newton step changes its curvature markedly.
    """
    scale, curvatures, directions = equilibrated(hessian)
    is_curved = curvatures > FLAT
    root = directions[:, is_curved] / np.sqrt(curvatures[is_curved]) / scale[:, None]
    _, gradient = objective.total_and_gradient(theta)
    theta = theta - root @ (root.T @ gradient)  # This is a Newton step within the curved directions.
    # Before the step this matrix was the identity, so its eigenvalues are the ratios of new curvatures to old.
    after_the_step = root.T @ objective.hessian(theta) @ root
    if not np.isfinite(after_the_step).all():
        return None
    ratios, axes = np.linalg.eigh(after_the_step)
    is_steady = np.abs(ratios - 1) < STEADY
    # Each column is a direction in the rescaled coordinates, where the sizes of its elements can be compared.
    levelling_off = np.column_stack([directions[:, ~is_curved], scale[:, None] * (root @ axes[:, ~is_steady])])
    if levelling_off.size == 0:
        return None
    held = loaded_on(levelling_off)  # This marks the coordinates that have a sizeable part in any column.
    root = root @ axes[:, is_steady] / np.sqrt(ratios[is_steady])
    # A held parameter has no effect at the edge, so it is put back at its initial value before parameters are counted.
    n_effective = _rank(objective, np.where(held, parameters.start, theta))
    return Edge(theta, root, held, parameters=max(n_effective, root.shape[1]))


def _rank(objective: SmoothFunction, theta: np.ndarray) -> int:
    """The number of independent directions in which the terms of the score change: the rank of their Jacobian."""
    columns = []
    with np.errstate(all="ignore"):
        for direction in np.eye(theta.size):
            columns.append(np.concatenate([slopes.ravel() for slopes in objective.slopes(theta, direction)]))
    jacobian = np.nan_to_num(np.column_stack(columns), posinf=0, neginf=0)
    lengths = np.linalg.norm(jacobian, axis=0)
    return int(np.linalg.matrix_rank(jacobian / np.where(lengths > 0, lengths, 1), tol=INDEPENDENT))
