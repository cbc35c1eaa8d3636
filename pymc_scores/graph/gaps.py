"""Integrate the missing coordinates out of a matrix whose rows are multivariate Normal or Student t.

The coordinates that a row does have follow the same family, with the missing rows and columns of the scale matrix left
out. Those matrices would differ in size from row to row. So each is kept at full size, and a missing coordinate gets
the row and column of an identity matrix and a residual of zero. That changes neither the determinant nor the quadratic
form, and lets all the rows be computed at once.

PyMC holds the values that are present as one flat vector. So the result has a term for each such value: an equal share
of the log density of its row of the matrix.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.linalg import cholesky, solve_triangular

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.factors import Marginal, Observed
from pymc_scores.graph.families import parameters
from pymc_scores.graph.slicing import Slicer


def with_gaps(observed: Observed) -> Observed:
    """The partly missing (n, k) matrix `observed`, with the likelihood of the values that are present.

    That likelihood is a `Marginal`: a graph of any m of those values. Its term for a value is the share of that value's
    row at the data, plus the change in the row's whole log density when that value alone moves away from the data. So
    the terms add up to the log likelihood, and each has the right derivatives in its own value.

    `observed.data` is the flat vector of those values, and `observed.positions` their places in the flattened matrix.
    """
    *nu, mean, scale = map(simplified, parameters(observed.dist))  # `nu` is an empty list for a Normal.
    n, k = observed.layout.shape
    is_present = np.zeros((n, k))
    is_present.flat[observed.positions] = 1
    filled = np.zeros((n, k))
    filled.flat[observed.positions] = observed.data

    # The inputs are the indices of m values in the flat vector, and those values. Each lies at a row and a column.
    chosen, value = observed.new_rows()
    row = pt.constant(observed.positions // k)[chosen]
    column = pt.constant(observed.positions % k)[chosen]
    slicer = Slicer(row, n)  # It takes these m rows out of any graph that has an entry for each of the n.
    mean = _in_rows(mean, slicer, core_ndim=1)
    scale = _in_rows(scale, slicer, core_ndim=2)
    nu = [_in_rows(v, slicer, core_ndim=0) for v in nu]
    mask = pt.constant(is_present)[row]  # (m, k)
    own_column = pt.constant(np.eye(k))[column]  # (m, k), with a 1 in the column of each value
    n_present = mask.sum(axis=1)

    # If all the rows have one scale matrix, a Cholesky factor for each pattern of gaps is enough.
    if scale.type.broadcastable[0]:
        patterns, pattern_of_row = np.unique(is_present, axis=0, return_inverse=True)
        masks = pt.constant(patterns)
        which_factor = pt.constant(pattern_of_row.ravel())[row]
    else:
        masks = mask
        which_factor = pt.arange(chosen.shape[0])
    padded_scale = scale * masks[:, :, None] * masks[:, None] + np.eye(k) * (1 - masks[:, None])
    factor = cholesky(padded_scale, lower=True)
    inverse_factor = solve_triangular(factor, np.eye(k), lower=True, b_ndim=2)[which_factor]  # (m, k, k)
    half_log_det = pt.log(pt.diagonal(factor, axis1=-2, axis2=-1)).sum(axis=-1)[which_factor]

    # These are the standardised residuals of each value's row: at the data, and with that one value moved.
    residuals = mask * (pt.constant(filled)[row] - mean)
    at_data = (inverse_factor * residuals[:, None]).sum(axis=-1)
    shift = value - pt.constant(observed.data)[chosen]
    moved = at_data + (inverse_factor * own_column[:, None]).sum(axis=-1) * shift[:, None]

    def row_log_density(standardised: Variable) -> Variable:
        squares = (standardised**2).sum(axis=-1)
        if not nu:
            return -(squares + n_present * np.log(2 * np.pi)) / 2 - half_log_det
        (df,) = nu
        constant = pt.gammaln((df + n_present) / 2) - pt.gammaln(df / 2) - n_present / 2 * pt.log(np.pi * df)
        return constant - (df + n_present) / 2 * pt.log1p(squares / df) - half_log_det

    row_logp = row_log_density(at_data)
    share = row_logp / n_present
    logp = share + row_log_density(moved) - row_logp

    # This is the distribution of each value on its own, without the rest of its row.
    own_mean = (mean * own_column).sum(axis=-1)
    own_sd = pt.sqrt((scale * own_column[:, None] * own_column[..., None]).sum(axis=(-2, -1)))
    alone = pm.StudentT.dist(nu[0], mu=own_mean, sigma=own_sd) if nu else pm.Normal.dist(own_mean, own_sd)

    # `total` is a cheaper graph for the weighted sum of the terms, which holds while the values are those of the data.
    weights = pt.dvector()
    marginal = Marginal(chosen, value, logp, weights=weights, total=pt.dot(share, weights), alone=pm.logp(alone, value))
    return observed.with_marginal(marginal)


def _in_rows(parameter: Variable, slicer: Slicer, core_ndim: int) -> Variable:
    """A parameter for the slicer's rows, on a leading axis. That axis has length 1 if all the rows share the parameter.

    `core_ndim` is the number of axes that the parameter has for one row.
    """
    parameter = pt.atleast_Nd(parameter, n=core_ndim + 1)
    return parameter if parameter.type.broadcastable[0] else slicer.take(parameter)
