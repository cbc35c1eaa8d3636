"""The minimum-score estimate."""

import numpy as np
import xarray as xr

from pymc_scores.errors import warn
from pymc_scores.estimation.clusters import BlockSize
from pymc_scores.estimation.losses import Loss
from pymc_scores.estimation.sandwich import Sandwich, fit_sandwich
from pymc_scores.graph.model import Model
from pymc_scores.protocol.timeline import Groups
from pymc_scores.results.estimate import ScoreEstimate
from pymc_scores.rules import RatioRule
from pymc_scores.spaces.scales import on_scale
from pymc_scores.spaces.surface import Surface
from pymc_scores.validation import ByName


def minimum_score(
    model: Model = None, *, groups: ByName[Groups] = None, block_size: ByName[BlockSize] | None = None
) -> ScoreEstimate:
    """Estimate the parameters by minimising the total score Σᵢ S(yᵢ, P_θ). Priors play no part.

    The covariance is K⁻¹JK⁻¹, with K the Hessian of the total score and J the sum over independent units
    of the outer products of their gradients. ΣS + tr(K⁻¹J) estimates the score on new data.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        Its `ScorePotential` terms count with their weights, and its observed variables with the log score.
    groups : array-like, str or dict, optional
        A label for each row or term; terms with the same label may be dependent. A string names a
        ``pm.Data``, a coordinate or a Bambi column, and a dict gives labels by variable name.
    block_size : int, tuple of int or dict, optional
        The length of blocks of consecutive rows, or the sides of the tiles of a lattice. One series or one
        lattice has no standard errors without this or `groups`.

    Returns
    -------
    ScoreEstimate

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_scores as pms
    >>> y = np.random.default_rng(0).normal(size=200)
    >>> with pm.Model():
    ...     mu = pm.Flat("mu")
    ...     _ = pms.ScorePotential("y", lambda v: -((v - mu) ** 2) / 2, observed=y)
    ...     fit = pms.minimum_score()
    >>> bool(np.isclose(fit.estimate["mu"], y.mean()))
    True
    """
    fit = fit_sandwich(model, groups, block_size)
    parameters, theta = fit.parameters, fit.minimum.theta
    values = parameters.own_scale.values(theta)
    columns = [np.concatenate([np.ravel(s) for s in parameters.own_scale.slopes(theta, e)]) for e in np.eye(theta.size)]
    to_own_scale = np.column_stack(columns) @ fit.root
    covariance = to_own_scale @ fit.meat @ to_own_scale.T
    errors = np.split(np.sqrt(np.maximum(np.diag(covariance), 0)), np.cumsum([np.size(v) for v in values])[:-1])
    datasets = {
        "estimate": parameters.labelled(values),
        "se": parameters.labelled([e.reshape(np.shape(v)) for e, v in zip(errors, values)]),
        "covariance": xr.Dataset({"covariance": (("row", "column"), covariance)}),
        "units": _by_unit(fit),
    }
    for position, (loss, index) in enumerate(zip(fit.losses, fit.clusters.index)):
        datasets[f"data_{position}"] = _scored_data(loss, index)
    pieces = [{"name": loss.name, "rule": loss.scoring.rule_name, "space": _space(loss)} for loss in fit.losses]
    notes = [note for loss in fit.losses for note in loss.scoring.notes]
    estimate = ScoreEstimate(datasets, {"pieces": pieces, "warnings": list(fit.warnings()), "notes": notes})
    warn(estimate.warnings)
    return estimate


def _by_unit(fit: Sandwich) -> xr.Dataset:
    scores = fit.clusters.totals(fit.minimum.objective.values(fit.minimum.theta))
    return xr.Dataset({"score": ("unit", scores), "penalty": ("unit", (fit.whitened**2).sum(axis=1))})


def _scored_data(loss: Loss, index: np.ndarray) -> xr.Dataset:
    """What two fits must share to be compared: the data on the scale scored, their weights and units."""

    def for_each_value(array: np.ndarray, ndim: int) -> np.ndarray:
        return np.broadcast_to(array.reshape(array.shape + (1,) * (loss.data.ndim - ndim)), loss.data.shape).ravel()

    weight_ndim = loss.density.batch_ndim if loss.weight.ndim <= loss.density.batch_ndim else loss.data.ndim
    return xr.Dataset(
        {
            "data": ("value", on_scale(loss.data, loss.scoring.transform).ravel()),
            "weight": ("value", for_each_value(loss.weight, weight_ndim)),
            "unit": ("value", for_each_value(index, index.ndim)),
        }
    )


def _space(loss: Loss) -> str:
    """The sample space, as far as it changes the rule: one for counts drops terms at the ends."""
    support = loss.scoring.support
    if isinstance(loss.scoring.rule, RatioRule):
        return str(support)
    if isinstance(support, Surface) and loss.scoring.rule.differentiates:
        return support.kind
    return "discrete" if support.discrete else "continuous"
