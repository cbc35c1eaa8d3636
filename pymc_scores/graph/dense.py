"""Multivariate Normal and Student t densities, from one Cholesky factor."""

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
    """The variable with `dense` as its distribution."""
    dense = replace(dense, mean=simplified(dense.mean), scale=simplified(dense.scale))
    terms = _conditionals(dense, observed.value, observed.value)
    rows, value = observed.new_rows()
    marginal = Marginal(rows, value, dense_conditionals(dense, observed.data, value, rows), needs_history=True)
    return replace(observed, dense=dense, logp=terms.sum(), marginal=marginal)


def dense_conditionals(dense: DenseNormal, data: np.ndarray, value: Variable, rows: Variable) -> Variable:
    """log p(value[t] | data[rows[:t]]) for each t."""
    slicer = Slicer(rows, len(data))
    part = replace(dense, mean=slicer.take(dense.mean), scale=slicer.take(slicer.take(dense.scale), axis=1))
    return _conditionals(part, value, pt.constant(data)[rows])


def _conditionals(dense: DenseNormal, value: Variable, history: Variable) -> Variable:
    log_jacobian = 0.0
    if dense.logged:
        value, history, log_jacobian = pt.log(value), pt.log(history), -pt.log(value)
    factor = cholesky(dense.scale, lower=True)
    innovations = solve_triangular(factor, history - dense.mean, lower=True, b_ndim=1)
    width = pt.diagonal(factor)
    standardised = innovations + (value - history) / width
    if dense.nu is None:
        return -0.5 * standardised**2 - (pt.log(width) + 0.5 * np.log(2 * np.pi) - log_jacobian)
    nu = dense.nu + pt.arange(value.shape[0])
    inflation = pt.sqrt((dense.nu + pt.cumsum(innovations**2) - innovations**2) / nu)
    return pm.logp(pm.StudentT.dist(nu, sigma=inflation), standardised) - pt.log(width) + log_jacobian


def dense_curvature(dense: DenseNormal, value: Variable, length: int) -> Variable:
    """The diagonal of the log density's Hessian in `value`, whose last axis has this length."""
    whitener = solve_triangular(cholesky(dense.scale, lower=True), np.eye(length), lower=True, b_ndim=2)
    innovations = pt.matvec(whitener, (pt.log(value) if dense.logged else value) - dense.mean)
    pull = pt.vecmat(innovations, whitener)
    curvature = -(whitener**2).sum(axis=-2)
    if dense.logged:
        return (curvature + pull + 1) / value**2
    if dense.nu is None:
        return pt.broadcast_to(curvature, value.shape)
    nu = dense.nu[..., None]
    spread = nu + (innovations**2).sum(axis=-1, keepdims=True)
    return (nu + length) / spread * (curvature + 2 * pull**2 / spread)
