"""Rows of a multivariate Normal or Student t in which some coordinates are missing."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.linalg import cholesky, solve_triangular

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.factors import Marginal, Observed
from pymc_scores.graph.families import parameters
from pymc_scores.graph.slicing import Slicer


def with_gaps(o: Observed) -> Observed:
    """A missing coordinate is integrated out by giving it the row and column of an identity matrix."""
    *nu, mean, scale = map(simplified, parameters(o.dist))
    (n, k) = o.layout.shape
    (rows, value) = o.new_rows()
    present = np.zeros((n, k))
    filled = np.zeros((n, k))
    present.flat[o.positions], filled.flat[o.positions] = 1, o.data
    row, column = (pt.constant(a)[rows] for a in np.divmod(o.positions, k))
    slicer = Slicer(row, n)
    each = pt.arange(rows.shape[0])

    def taken(graph: Variable, core: int) -> Variable:
        graph = pt.atleast_Nd(graph, n=core + 1)
        return graph if graph.type.broadcastable[0] else slicer.take(graph)

    mask = pt.constant(present)[row]
    mean = taken(mean, 1)
    scale = taken(scale, 2)
    if scale.type.broadcastable[0]:  # one factor for each pattern of gaps
        patterns, which = np.unique(present, axis=0, return_inverse=True)
        masks = pt.constant(patterns)
        which = pt.constant(which.ravel())[row]
    else:
        masks = mask
        which = each
    factor = cholesky(scale * masks[:, :, None] * masks[:, None] + np.eye(k) * (1 - masks[:, None]), lower=True)
    whitener = solve_triangular(factor, np.eye(k), lower=True, b_ndim=2)[which]
    log_width = pt.log(pt.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)[which]
    own = pt.constant(np.eye(k))[column]
    white = (whitener * (mask * (pt.constant(filled)[row] - mean))[:, None]).sum(axis=-1)
    moved = white + (whitener * own[:, None]).sum(axis=-1) * (value - pt.constant(o.data)[rows])[:, None]
    size = mask.sum(axis=1)
    nu = [taken(v, 0) for v in nu]

    def log_density(residuals: Variable) -> Variable:
        squares = (residuals**2).sum(axis=-1)
        if not nu:
            return -(squares + size * np.log(2 * np.pi)) / 2 - log_width
        constant = pt.gammaln((nu[0] + size) / 2) - pt.gammaln(nu[0] / 2) - size / 2 * pt.log(np.pi * nu[0])
        return constant - (nu[0] + size) / 2 * pt.log1p(squares / nu[0]) - log_width

    centre = (mean * own).sum(axis=-1)
    width = pt.sqrt((scale * own[:, None] * own[..., None]).sum(axis=(-2, -1)))
    alone = pm.StudentT.dist(nu[0], mu=centre, sigma=width) if nu else pm.Normal.dist(centre, width)
    whole = log_density(white)
    weights = pt.dvector()
    logp = whole / size + log_density(moved) - whole
    return o.with_marginal(
        Marginal(rows, value, logp, weights=weights, total=pt.dot(whole / size, weights), alone=pm.logp(alone, value))
    )
