"""Count how many combinations of a model's variables the likelihood can tell apart.

Differentiate the log density of every row of the data in every element of the variables. That gives a matrix with a
column for each element, which is the direction in which that element moves the log densities. Its rank is the number
of combinations that the data identify near that point. In a regression, for example, two copies of one predictor give
two equal columns, and add only 1 to the rank.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt

from pymc_scores.backend.compiled import compile_function
from pymc_scores.checks.base import NO_DERIVATIVE
from pymc_scores.graph.certificate import Assignment
from pymc_scores.graph.factors import Observed, Parameter


def directions_of(
    variables: Sequence[Parameter], observed: Sequence[Observed], point: Assignment, count: int
) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """The log densities of the rows at `point`, and a block of their derivatives for each of the `variables`.

    `point` maps the symbolic `value` of each parameter and of each observed variable to an array.

    A block has the shape (count, elements of the variable). It holds the gradients of `count` random weighted sums of
    the rows, in place of those of the rows themselves. That costs only `count` gradients, and leaves the rank of any
    set of columns unchanged if it is at most `count`. The weights are the same in every call, so blocks from two models
    of the same data can be compared.

    The result is None if a derivative is not defined or not finite.
    """
    log_densities = pt.concatenate([pt.atleast_1d(o.logp).ravel() for o in observed])
    weights = pt.dvector()
    try:
        gradients = pt.grad(weights @ log_densities, [p.value for p in variables], disconnected_inputs="ignore")
    except NO_DERIVATIVE:
        return None
    # With `stable=True` the graphs are compiled as they stand, without PyTensor's slow rewrites.
    gradients_at = compile_function([weights, *point], gradients, stable=True)
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        (values,) = compile_function(list(point), [log_densities], stable=True)(*point.values())
        by_sum = [gradients_at(rng.normal(size=len(values)), *point.values()) for _ in range(count)]
    blocks = []
    for of_one_variable in zip(*by_sum):
        blocks.append(np.array([np.ravel(gradient) for gradient in of_one_variable]))
    if not all(np.isfinite(block).all() for block in blocks):
        return None
    return values, blocks


def rank_of(blocks: Sequence[np.ndarray], tolerance: float) -> int:
    """The rank of the matrix that has the blocks side by side.

    Each column is scaled to length 1, so that the units of the variables do not matter. A singular value below
    `tolerance` then counts as zero.
    """
    if not blocks:
        return 0
    columns = np.hstack(blocks)
    lengths = np.linalg.norm(columns, axis=0)
    if not lengths.any():
        return 0
    is_nonzero = lengths > 0
    return int(np.linalg.matrix_rank(columns[:, is_nonzero] / lengths[is_nonzero], tol=tolerance))
