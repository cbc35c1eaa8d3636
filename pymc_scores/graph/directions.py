"""The directions in which variables move the rows' log densities, which show what the likelihood can tell apart."""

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
    """The rows' log densities at the point, and for each variable their derivatives, with a column for each element.

    In place of the rows, the derivatives have `count` random combinations of them, which keeps all ranks up to that
    number. The combinations are the same in every call. It is None if the derivatives are not defined.
    """
    log_densities = pt.concatenate([pt.atleast_1d(o.logp).ravel() for o in observed])
    weights = pt.dvector()
    try:
        gradients = pt.grad(weights @ log_densities, [p.value for p in variables], disconnected_inputs="ignore")
    except NO_DERIVATIVE:
        return None
    function = compile_function([weights, *point], gradients, stable=True)
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        (values,) = compile_function(list(point), [log_densities], stable=True)(*point.values())
        rows = [function(rng.normal(size=len(values)), *point.values()) for _ in range(count)]
    blocks = [np.array([np.ravel(part) for part in own]) for own in zip(*rows)]
    return (values, blocks) if all(np.isfinite(block).all() for block in blocks) else None


def rank_of(blocks: Sequence[np.ndarray], tolerance: float) -> int:
    """The rank of the blocks side by side.

    Among columns of length 1, a singular value under `tolerance` is rounding.
    """
    if not blocks:
        return 0
    columns = np.hstack(blocks)
    lengths = np.linalg.norm(columns, axis=0)
    if not lengths.any():
        return 0
    return int(np.linalg.matrix_rank(columns[:, lengths > 0] / lengths[lengths > 0], tol=tolerance))
