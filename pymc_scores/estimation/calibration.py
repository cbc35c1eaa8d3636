"""A score posterior whose spread is that of the estimate's sampling error."""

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

_REACH = 6.0  # standard errors beyond the posterior's bulk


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
        potential = copies[piece].sum(tuple(range(len(loss.dims) or loss.density.batch_ndim, piece.ndim)))
        pm.Potential(loss.name, potential, model=new, dims=loss.dims[: potential.ndim] or None)
        potential.tag.score_potential = CALIBRATED
    pm.Potential("calibrated_tails", copies[tails], model=new)
    for rv, value in parameters.values(fit.minimum.theta).items():
        new.set_initval(copies[rv], np.array(value, rv.dtype))
    return new


def calibrated_terms(fit: Sandwich) -> tuple[list[TensorVariable], TensorVariable]:
    """The log density's terms for each loss, and for the tails, as graphs of the model's variables."""
    if fit.obstacle is not None:
        raise ScoreError(f"There is no variance to calibrate to: {fit.obstacle}")
    names = fit.degenerate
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
        offset = pt.where(parameters.circular, pt.arctan2(pt.sin(offset), pt.cos(offset)), offset)
    # Far out a score may level off or overflow, and either traps a chain that starts there.
    limit = (np.sqrt(estimate.size) + _REACH) ** 2
    distance = pt.maximum(pt.sum((standardiser @ offset) ** 2), limit)
    theta = parameters.theta.type.filter_variable(estimate + linear_map @ offset * pt.sqrt(limit / distance))
    losses = graph_replace(fit.minimum.objective.arrays, {parameters.theta: theta}, strict=False)
    data = shared_inputs([loss.terms for loss in fit.losses], parameters.variables)
    tails = require_unchanged((limit - distance) / 2, [(var, var.get_value()) for var in data], "the calibration")
    return [-rate * loss for loss in losses], tails


def _adjustment(fit: Sandwich) -> tuple[float, np.ndarray, np.ndarray]:
    """The rate w, the map C, and a matrix that turns θ − θ̂ into standard errors."""
    values, vectors = np.linalg.eigh(fit.moves.T @ fit.moves)
    rate = 1 / values.mean()
    # Of all the maps that give the right curvature, this one does not depend on the parameters' units.
    standardiser = (vectors / np.sqrt(values)) @ vectors.T @ (fit.root.T @ fit.minimum.hessian)
    return float(rate), fit.root @ standardiser / np.sqrt(rate), standardiser
