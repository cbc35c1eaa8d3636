"""`minimum_score`, which estimates a model's parameters by minimising a score, as maximum likelihood does −log L.

`fit_sandwich` does the fitting, and returns a `Sandwich`: the minimum, on the parameters' unconstrained scale, with
what its covariance needs. This file turns that into the `ScoreEstimate` that the user sees, on the parameters' own
scale.

A `Loss` is the score of one variable, an array of *terms*. A *unit* is a part of the data that is independent of the
rest: by default, one row. A parameter is *at an edge* if the score is least in a limit of it, so that it has no
estimate. `minimum_score` refuses a model with such a parameter, or with no parameters at all. `pms.select` accepts
both, and passes its own fits to `estimate_of`, which must therefore handle them.
"""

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

    The covariance is the jackknife's, Σ (θ̂₋ᵢ − θ̂)(θ̂₋ᵢ − θ̂)′ over the independent units i. In large samples it is
    the sandwich K⁻¹JK⁻¹, with K the Hessian of the total score and J the sum of the outer products of the units'
    gradients. ΣS + tr(K⁻¹J) estimates the score on new data. If the score has several minima, the lowest found is kept.

    Parameters
    ----------
    model : pm.Model or bambi.Model, optional
        Its `ScorePotential` terms count with their weights, and its observed variables with the log score.
    groups : array-like, str or dict, optional
        A label for each row or term; terms with the same label may be dependent. A string names a
        ``pm.Data``, a coordinate or a Bambi column, and a dict gives labels by variable name.
    block_size : int, tuple of int or dict, optional
        The length of blocks of consecutive rows, or the sides of the tiles of a lattice. One series or one
        lattice has no standard errors without this or `groups`. Both default to those given to `ScorePotential`.

    Returns
    -------
    ScoreEstimate

    References
    ----------
    Hyvärinen (2005). Estimation of non-normalized statistical models by score matching. Journal of Machine Learning
    Research 6, 695–709. MacKinnon and White (1985). Some heteroskedasticity-consistent covariance matrix estimators
    with improved finite sample properties. Journal of Econometrics 29, 305–325.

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
    estimate = estimate_of(fit_sandwich(model, groups, block_size))
    warn(estimate.warnings)
    return estimate


def estimate_of(fit: Sandwich) -> ScoreEstimate:
    """A fit as the result for the user, with labelled estimates, standard errors and warnings."""
    parameters = fit.parameters
    theta = fit.minimum.theta
    values = parameters.own_scale.values(theta) if theta.size else []
    covariance = _covariance(fit) if theta.size else np.empty((0, 0))
    # The covariance runs over the elements of all the variables, so its diagonal is cut into one piece for each.
    all_errors = np.sqrt(np.maximum(np.diag(covariance), 0))
    ends = np.cumsum([np.size(value) for value in values], dtype=int)
    errors = [piece.reshape(np.shape(value)) for piece, value in zip(np.split(all_errors, ends), values)]
    datasets = {
        "estimate": parameters.labelled(values),
        "se": parameters.labelled(errors),
        "covariance": xr.Dataset({"covariance": (("row", "column"), covariance)}),
        "units": _by_unit(fit),
    }
    for position, (loss, index) in enumerate(zip(fit.losses, fit.clusters.index)):
        datasets[f"data_{position}"] = _scored_data(loss, index)
    notes = [note for loss in fit.losses for note in loss.scoring.notes]
    if fit.minimum.at_edge.any():
        notes.append(
            f"The score is least at an edge of the range of {parameters.names(fit.minimum.at_edge)}, or does not "
            "change along it. The model is scored there, and those values have no standard errors."
        )
    attrs = {
        "pieces": [_description(loss) for loss in fit.losses],
        "degrees_of_freedom": fit.degrees_of_freedom,
        "warnings": list(fit.warnings()),
        "notes": notes,
    }
    return ScoreEstimate(datasets, attrs)


def _covariance(fit: Sandwich) -> np.ndarray:
    """The covariance of the estimate on the parameters' own scale, by the delta method.

    It is NaN in the rows and columns of the values that depend on a parameter at an edge.
    """
    theta = fit.minimum.theta
    columns = []
    for direction in np.eye(theta.size):
        slopes = fit.parameters.own_scale.slopes(theta, direction)
        columns.append(np.concatenate([np.ravel(own) for own in slopes]))
    jacobian = np.column_stack(columns)
    # `root` is a matrix R with RRᵀ = K⁻¹. R times a row of `moves` is the change in the unconstrained estimate when one
    # unit is left out.
    to_own_scale = jacobian @ fit.root
    covariance = to_own_scale @ (fit.moves.T @ fit.moves) @ to_own_scale.T
    is_at_edge = jacobian[:, fit.minimum.at_edge].any(axis=1)
    return np.where(is_at_edge | is_at_edge[:, None], np.nan, covariance)


def _description(loss: Loss) -> dict[str, str | bool]:
    """How one variable was scored, as plain values that can be stored with the result."""
    return {
        "name": loss.name,
        "rule": loss.scoring.rule_name,
        "space": _space(loss),
        "is_elementwise": not loss.density.event_axes,
    }


def _by_unit(fit: Sandwich) -> xr.Dataset:
    """Each unit's total score, and its share of the information criterion's penalty tr(K⁻¹J)."""
    scores = fit.clusters.totals(fit.minimum.objective.values(fit.minimum.theta))
    # A row of `whitened` is Rᵀg for one unit's gradient g, with RRᵀ = K⁻¹. So its squared length is gᵀK⁻¹g.
    return xr.Dataset({"score": ("unit", scores), "penalty": ("unit", (fit.whitened**2).sum(axis=1))})


def _scored_data(loss: Loss, index: np.ndarray) -> xr.Dataset:
    """What two fits must share to be compared: each data value on the scale scored, with its weight and its unit.

    `index` gives the unit of each term of the loss.
    """

    def for_each_value(array: np.ndarray, ndim: int) -> np.ndarray:
        """An array that broadcasts over the first `ndim` axes of the data, repeated for every value, and flattened."""
        padded = array.reshape(array.shape + (1,) * (loss.data.ndim - ndim))
        return np.broadcast_to(padded, loss.data.shape).ravel()

    # A weight belongs to each observation (the first `batch_ndim` axes) or, if it has more axes, to each coordinate.
    weight_ndim = loss.density.batch_ndim if loss.weight.ndim <= loss.density.batch_ndim else loss.data.ndim
    return xr.Dataset(
        {
            "data": ("value", on_scale(loss.data, loss.scoring.transform).ravel()),
            "weight": ("value", for_each_value(loss.weight, weight_ndim)),
            "unit": ("value", for_each_value(index, index.ndim)),
        }
    )


def _space(loss: Loss) -> str:
    """A label for the sample space, with only as much detail as affects the score. Fits are compared by it.

    A rule for counts (a `RatioRule`) drops terms at the bounds of the support, so its label gives those bounds. A
    `Surface`, which is a simplex or a sphere, matters only to a rule that differentiates the density.
    """
    support = loss.scoring.support
    if isinstance(loss.scoring.rule, RatioRule):
        return str(support)
    if isinstance(support, Surface) and loss.scoring.rule.differentiates:
        return support.kind
    return "discrete" if support.discrete else "continuous"
