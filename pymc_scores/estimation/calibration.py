"""Rescale a score so that the posterior which it gives has honest intervals.

A score ΣS can stand in for a log likelihood, to give the posterior prior(θ)·exp(−w ΣS). The spread of that posterior is
set by the *learning rate* w and by the Hessian K of the score. For no fixed w need it match the sampling error of the
estimate θ̂. So we first minimise the score, and estimate the covariance V of θ̂. We then choose w, and stretch the
score linearly about θ̂, so that under a flat prior the posterior has the covariance V.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError, warn
from pymc_scores.estimation.clusters import BlockSize
from pymc_scores.estimation.conditionals import require_unchanged
from pymc_scores.estimation.losses import CALIBRATED
from pymc_scores.estimation.sandwich import Sandwich, fit_sandwich
from pymc_scores.graph.copies import copy_without, shared_inputs
from pymc_scores.graph.model import Model
from pymc_scores.protocol.timeline import Groups
from pymc_scores.validation import ByName

# With p parameters, the posterior's mass lies about √p standard errors from the estimate. This many standard errors
# further out, a Normal tail takes over from the score.
_REACH = 6.0


def calibrate(
    model: Model = None, *, groups: ByName[Groups] = None, block_size: ByName[BlockSize] | None = None
) -> pm.Model:
    """A copy of the model whose posterior intervals have their nominal coverage, whatever the data's units.

    A `ScorePotential` is calibrated in this way by default. Call this for a model with ordinary likelihoods or with a
    fixed `learning_rate`, or to get a plain PyMC model that can be frozen or transformed.

    With p parameters and the covariance V of `minimum_score`, the learning rate becomes w = p/tr(KV). The score, and
    not the prior, is then read at θ̂ + C(θ − θ̂) in unconstrained space, with Cᵀ(wK)C the inverse of V. More than
    √p + 6 standard errors from θ̂, the Potential "calibrated_tails" continues it as a Normal density.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        It is left as it was. In the copy, observed variables become Potentials of the same name, and
        the parameters' initial values are the estimate.
    groups, block_size
        As in `minimum_score`.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> y = np.random.default_rng(0).normal(size=200)
    >>> with pm.Model() as model:
    ...     mu = pm.Flat("mu")
    ...     _ = pms.ScorePotential("y", lambda v: -((v - mu) ** 2) / 2, observed=y)
    >>> calibrated = pms.calibrate(model)  # ready for pm.sample(model=calibrated)
    """
    fit = fit_sandwich(model, groups, block_size)
    pieces, tails = calibrated_terms(fit)
    parameters = fit.parameters
    new, copies = copy_without(parameters.model, [loss.source for loss in fit.losses], [*pieces, tails])
    for loss, piece in zip(fit.losses, pieces):
        # The Potential keeps the axes that have dims, or else those that run over observations.
        kept_ndim = len(loss.dims) or loss.density.batch_ndim
        potential = copies[piece].sum(axis=tuple(range(kept_ndim, piece.ndim)))
        pm.Potential(loss.name, potential, model=new, dims=loss.dims[: potential.ndim] or None)
        potential.tag.score_potential = CALIBRATED  # This marks the Potential as a score that is calibrated already.
    pm.Potential("calibrated_tails", copies[tails], model=new)
    for rv, value in parameters.values(fit.minimum.theta).items():
        new.set_initval(copies[rv], np.array(value, rv.dtype))
    return new


def calibrated_terms(fit: Sandwich) -> tuple[list[TensorVariable], TensorVariable]:
    """The calibrated log density, as graphs of the model's variables.

    `fit` is the model at its minimum score, with what is needed for the sandwich covariance V. Returns an array of
    terms for each scored variable, and one more term for the Normal tails, which is zero near θ̂.
    """
    if fit.obstacle is not None:
        raise ScoreError(f"There is no variance to calibrate to: {fit.obstacle}")
    names = fit.degenerate  # These are the parameters along which the gradient is the same in every row or group.
    if names:
        raise ScoreError(
            f"There is no variance to calibrate {names} to: a single unit determines some of their values. "
            "Pool rare levels, and fit no separate effect for each group."
        )
    warn(fit.warnings())

    parameters = fit.parameters
    estimate = fit.minimum.theta
    rate, linear_map, standardiser = _adjustment(fit)
    offset = parameters.unconstrained() - estimate
    if parameters.circular.any():
        # The difference of two angles is brought into the range from −π to π.
        offset = pt.where(parameters.circular, pt.arctan2(pt.sin(offset), pt.cos(offset)), offset)
    # Far out a score may level off or overflow, and either traps a chain that starts there. So a point beyond the limit
    # is pulled back to it before the score is read, and a Normal tail makes the density fall further.
    squared_limit = (np.sqrt(estimate.size) + _REACH) ** 2
    squared_distance = pt.maximum(pt.sum((standardiser @ offset) ** 2), squared_limit)
    shrinkage = pt.sqrt(squared_limit / squared_distance)
    theta = parameters.theta.type.filter_variable(estimate + linear_map @ offset * shrinkage)
    # The objective's arrays are the terms of the score, as graphs of the unconstrained vector `parameters.theta`.
    losses = graph_replace(fit.minimum.objective.arrays, {parameters.theta: theta}, strict=False)
    # The calibration holds only for the present data, so the tails also raise an error once pm.set_data changes them.
    data = shared_inputs([loss.terms for loss in fit.losses], parameters.variables)
    present_values = [(var, var.get_value()) for var in data]
    tails = require_unchanged((squared_limit - squared_distance) / 2, present_values, "the calibration")
    return [-rate * loss for loss in losses], tails


def _adjustment(fit: Sandwich) -> tuple[float, np.ndarray, np.ndarray]:
    """The rate w = p/tr(KV), a map C with Cᵀ(wK)C = V⁻¹, and a matrix that turns θ − θ̂ into standard errors."""
    # `fit.root` is a matrix R with RᵀKR = I. In the coordinates R⁻¹θ, the Hessian is the identity and V is this matrix.
    # Each row of `fit.moves` is the move of the estimate in those coordinates when one row or group is left out.
    covariance = fit.moves.T @ fit.moves
    variances, axes = np.linalg.eigh(covariance)
    rate = 1 / variances.mean()
    # Many maps give the right curvature. The symmetric root, in these coordinates, does not depend on the units of θ.
    inverse_of_root = fit.root.T @ fit.minimum.hessian
    standardiser = (axes / np.sqrt(variances)) @ axes.T @ inverse_of_root
    linear_map = fit.root @ standardiser / np.sqrt(rate)
    return float(rate), linear_map, standardiser
