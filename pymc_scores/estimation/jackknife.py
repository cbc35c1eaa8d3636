"""The jackknife: how far an estimate moves when each independent unit of the data is left out.

The estimate minimises a total score, whose Hessian is K. A *unit* is a row of the data, or a block or group of rows.
The sandwich covariance takes the move without a unit to be K⁻¹g, for that unit's gradient g. This ignores the unit's
own share of the curvature K, and so is too small in small samples. Here the score is minimised again without the unit,
which we call a *refit*. The outer products of these moves sum to the covariance known as HC3 for the rows of a
regression, and as CV3 for its clusters.

Gradients and moves are *whitened*: they are given in coordinates in which K is the identity, so that the sandwich's
move is g itself. Multiplying a move by `minimum.root` turns it back into a change of the parameters, whose estimate is
`minimum.theta`.

MacKinnon and White (1985). Some heteroskedasticity-consistent covariance matrix estimators with improved finite sample
properties. Journal of Econometrics 29, 305–325.
"""

import numpy as np

from pymc_scores.estimation.clusters import Clusters
from pymc_scores.estimation.fitting import Minimum

# Each refit takes a few passes over the data. So their number grows with the parameters, as the cost of the fit does,
# and is cut for long data, where single units matter little.
REFITS = 128
REFITS_PER_PARAMETER = 3
FEWEST_REFITS = 16
MOST_REFITS = 512
REFITTING_BUDGET = 2 * 10**6  # The budget for the number of refits times the number of density values in one pass.
TOLERANCE = 1e-4  # A refit ends when a step is no longer than this share of the whole move.
MOST_STEPS = 25  # A refit that has not ended by then stops where it is.
# Without some unit, the score may have no minimum at all. Its move then stops at this multiple of the sandwich's, which
# is where a row of a regression with a leverage of 0.9 would end.
LONGEST_MOVE = 10


def jackknife_moves(minimum: Minimum, clusters: Clusters, whitened: np.ndarray, cost_of_a_pass: int) -> np.ndarray:
    """The whitened move of the estimate without each unit, of shape (units, parameters).

    `whitened` holds the units' whitened gradients, in the same shape. `clusters` says which unit each term of the score
    belongs to. `cost_of_a_pass` is the number of density values that one evaluation of the score takes.

    If there are too many units to refit, three quarters of the refits go to those with the longest gradients, and a
    quarter to an evenly spaced sample of the others. The rest get their gradients as moves, lengthened by the factor
    that was found in that sample.
    """
    count, size = whitened.shape
    wanted = min(REFITS + REFITS_PER_PARAMETER * size, REFITTING_BUDGET // cost_of_a_pass)
    refits = int(np.clip(wanted, FEWEST_REFITS, MOST_REFITS))
    by_influence = np.argsort(-np.linalg.norm(whitened, axis=1), kind="stable")
    n_leading = count if count <= refits else 3 * refits // 4
    leading, others = np.split(by_influence, [n_leading])

    moves = whitened.copy()
    for unit in leading:
        moves[unit] = _move_without(unit, minimum, clusters, whitened[unit])
    if len(others):
        sample = others[np.linspace(0, len(others) - 1, refits // 4, endpoint=False).astype(int)]
        refitted = np.array([_move_without(unit, minimum, clusters, whitened[unit]) for unit in sample])
        if whitened[sample].any():
            moves[others] *= np.linalg.norm(refitted) / np.linalg.norm(whitened[sample])
        moves[sample] = refitted
    return moves


def _move_without(unit: int, minimum: Minimum, clusters: Clusters, gradient: np.ndarray) -> np.ndarray:
    """The whitened move to the minimum of the score without one unit, whose whitened `gradient` is given.

    It takes secant steps from the estimate: each uses a single curvature for all directions, from the change of slope
    along the step before.
    """
    # The score has an array of terms for each scored variable, and each array needs its own mask.
    is_kept = [index != unit for index in clusters.index]
    longest = LONGEST_MOVE * np.linalg.norm(gradient)
    move = np.zeros_like(gradient)
    slope = -gradient  # The gradients of all the units sum to zero at the estimate.
    curvature = 1.0
    for _ in range(MOST_STEPS):
        step = -slope / curvature
        length = np.linalg.norm(move + step)
        if length > longest:
            return (move + step) * longest / length
        if np.linalg.norm(step) <= TOLERANCE * length:
            return move + step
        with np.errstate(all="ignore"):
            theta = minimum.theta + minimum.root @ (move + step)
            (gradient_of_kept,) = minimum.objective.gradient_of_some(theta, *is_kept)
            new_slope = minimum.root.T @ gradient_of_kept
            curvature = (new_slope - slope) @ step / (step @ step)
        move = move + step
        slope = new_slope
        # The move has left the region where the score is finite and convex, so it can be followed no further.
        if not 0 < curvature < np.inf:
            break
    return move
