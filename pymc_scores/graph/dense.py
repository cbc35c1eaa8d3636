"""Score one long multivariate Normal or Student t observation, such as a Gaussian process, a value at a time.

Prediction needs p(y[t] | y[:t]) for each t, and one Cholesky factor gives them all. Let the covariance be LLᵀ, and let
e = L⁻¹(y − mean) be the innovations. Given the earlier values, y[t] is Normal with the standard deviation L[t, t], and
e[t] is its standardised error. A Student t has the same conditional means. It gains a degree of freedom with each
value, and its scale follows the size of the earlier innovations.

The observation is called dense because its covariance is kept as a full matrix. A `DenseNormal` holds its `mean`, that
matrix as `scale`, and the degrees of freedom `nu`, which are None for a Normal. If it is `logged`, it is the
distribution of log y, and the densities here include the Jacobian that makes them densities of y. Only a Normal is ever
logged.
"""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.linalg import cholesky, solve_triangular

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.factors import DenseNormal, Marginal, Observed
from pymc_scores.graph.slicing import Slicer


def with_dense(observed: Observed, dense: DenseNormal) -> Observed:
    """The observed variable with `dense` as its distribution, and with its one-step conditionals as its `marginal`.

    A `Marginal` is a log density as a graph of two inputs: any choice of `rows`, and their `value`. It `needs_history`
    if each row is conditioned on those that come before it in `rows`.
    """
    dense = replace(dense, mean=simplified(dense.mean), scale=simplified(dense.scale))
    total = _conditionals(dense, observed.value, history=observed.value).sum()
    rows, value = observed.new_rows()
    conditionals = dense_conditionals(dense, observed.data, value, rows)
    return replace(observed, dense=dense, logp=total, marginal=Marginal(rows, value, conditionals, needs_history=True))


def dense_conditionals(dense: DenseNormal, data: np.ndarray, value: Variable, rows: Variable) -> Variable:
    """log p(value[t] | data[rows[:t]]) for each t, where `rows` picks any coordinates in any order."""
    slicer = Slicer(rows, len(data))
    mean = slicer.take(dense.mean)
    scale = slicer.take(slicer.take(dense.scale), axis=1)
    return _conditionals(replace(dense, mean=mean, scale=scale), value, history=pt.constant(data)[rows])


def _conditionals(dense: DenseNormal, value: Variable, history: Variable) -> Variable:
    """log p(value[t] | history[:t]) for each t.

    The two vectors are kept apart so that each term can be differentiated in its own value, with the past held fixed.
    """
    log_jacobian = 0.0
    if dense.logged:
        value = pt.log(value)
        history = pt.log(history)
        log_jacobian = -value
    factor = cholesky(dense.scale, lower=True)
    innovations = solve_triangular(factor, history - dense.mean, lower=True, b_ndim=1)
    conditional_sd = pt.diagonal(factor)
    # This is the innovation that there would be at t if history[t] were replaced by value[t].
    standardised = innovations + (value - history) / conditional_sd
    if dense.nu is None:
        return -0.5 * standardised**2 - (pt.log(conditional_sd) + 0.5 * np.log(2 * np.pi) - log_jacobian)
    nu = dense.nu + pt.arange(value.shape[0])
    # The sum of squares is that of the innovations before t.
    inflation = pt.sqrt((dense.nu + pt.cumsum(innovations**2) - innovations**2) / nu)
    return pm.logp(pm.StudentT.dist(nu, sigma=inflation), standardised) - pt.log(conditional_sd) + log_jacobian


def dense_curvature(dense: DenseNormal, value: Variable, length: int) -> Variable:
    """The diagonal of the Hessian of the joint log density in `value`, whose shape is (..., length).

    Let P be the inverse of the scale matrix, r = value − mean, and s = ν + rᵀPr. The diagonal is −Pᵢᵢ for a Normal, and
    (ν + length) / s · (−Pᵢᵢ + 2 (Pr)ᵢ² / s) for a Student t. For a logged Normal, r = log(value) − mean, and it is
    (−Pᵢᵢ + (Pr)ᵢ + 1) / valueᵢ². Any leading axes of `value` run over independent vectors.
    """
    inverse_factor = solve_triangular(cholesky(dense.scale, lower=True), np.eye(length), lower=True, b_ndim=2)
    residuals = (pt.log(value) if dense.logged else value) - dense.mean
    innovations = pt.matvec(inverse_factor, residuals)
    precision_times_residuals = pt.vecmat(innovations, inverse_factor)
    normal_curvature = -(inverse_factor**2).sum(axis=-2)
    if dense.logged:  # The chain rule for log y gives the second term, and the Jacobian gives the third.
        return (normal_curvature + precision_times_residuals + 1) / value**2
    if dense.nu is None:
        return pt.broadcast_to(normal_curvature, value.shape)
    nu = dense.nu[..., None]
    s = nu + (innovations**2).sum(axis=-1, keepdims=True)
    return (nu + length) / s * (normal_curvature + 2 * precision_times_residuals**2 / s)
