"""Scores as graphs, and as terms of a model."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError, warn
from pymc_scores.estimation.clusters import BlockSize
from pymc_scores.estimation.conditionals import wrong_shape
from pymc_scores.estimation.losses import checked_weight, observed_data, register_score
from pymc_scores.estimation.sampling import calibrate_on_use
from pymc_scores.estimation.scoring import Dist, SymbolicScore, symbolic_score
from pymc_scores.graph.copies import copy_without
from pymc_scores.graph.intercepts import with_own_intercepts
from pymc_scores.graph.model import Model, as_pymc_model, named_column
from pymc_scores.graph.probing import concrete
from pymc_scores.protocol.timeline import Groups
from pymc_scores.rules import Rule
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike
from pymc_scores.validation import ByName, for_variable, require_known


def score(
    dist: Dist,
    value: ArrayLike | Variable,
    *,
    rule: str | Rule = "auto",
    transform: ByName[ScaleLike] = "auto",
    support: ByName[SupportLike | None] = None,
) -> TensorVariable:
    """The score S(y, Q) of each observation, as a graph: the counterpart of ``pm.logp``. Lower is better.

    The default for continuous data is the Hyvärinen score, Σᵢ [2 ∂²log q/∂yᵢ² + (∂log q/∂yᵢ)²], which does
    not change when q is multiplied by a constant.

    Parameters
    ----------
    dist : PyMC distribution or callable
        A ``.dist()``, or a function from a PyTensor value to its unnormalised log density. The function
        returns one entry for each independent observation. Trailing axes that it sums away are one
        observation's coordinates, and a scalar makes the whole array one observation.
    value : array-like or TensorVariable
    rule : str or Rule
        ``"hyvarinen"``, ``"logcosh"``, ``"brier"``, ``"log"`` or an instance from ``pms.rules``. ``"auto"``
        is Brier for binary and categorical data, the root rule for counts, and otherwise Hyvärinen.
    transform : {"auto", None, "log", "logit"} or PyMC transform
        The scale on which derivatives are taken. ``"auto"`` maps a bounded support onto the real line.
    support : optional
        The sample space, where `dist` does not say: ``"real"``, ``"positive"``, ``"unit"``, ``"circular"``,
        ``"simplex"`` (shares), ``"sphere"`` (unit vectors), ``"counts"``, a pair of bounds or a ``range``.

    Returns
    -------
    TensorVariable
        One score for each observation, differentiable in the parameters.

    Examples
    --------
    >>> import pymc_scores as pms
    >>> pms.score(lambda v: -(v**2) / 2, [-1.0, 0.5]).eval(mode="FAST_COMPILE")
    array([-1.  , -1.75])
    """
    built = symbolic_score(getattr(value, "name", None) or "value", dist, value, rule, transform, support)
    warn(built.scoring.warnings)
    return built.by_observation


def ScorePotential(
    name: str,
    dist: Dist,
    observed: ArrayLike | Variable,
    *,
    rule: str | Rule = "auto",
    transform: ByName[ScaleLike] = "auto",
    support: ByName[SupportLike | None] = None,
    weight: ArrayLike | Variable = 1.0,
    learning_rate: float | str = "auto",
    groups: Groups = None,
    block_size: BlockSize | None = None,
    dims: str | Sequence[str | None] | None = None,
    model: pm.Model | None = None,
) -> TensorVariable:
    """Add −learning_rate × weight × Σᵢ S(yᵢ, P_θ) to a model's log density, in place of a likelihood.

    Several of them add up to a composite score. By default the model is calibrated when it is sampled, as `calibrate`
    describes, so that the posterior has the spread of the sampling error in any units. That is done again after
    ``pm.set_data``. A model that cannot be calibrated can be built and given to `minimum_score`, but not sampled.

    Parameters
    ----------
    name : str
    dist, rule, transform, support
        As in `score`.
    observed : array-like or pm.Data
    weight : float, array-like or pm.Data
        This piece's weight in a composite score; an array has one for each observation.
    learning_rate : "auto" or float, default "auto"
        A number gives the plain potential, whose posterior has an arbitrary spread. It has the units of y² under the
        Hyvärinen rule.
    groups, block_size : optional
        The independent units, as in `minimum_score`. They serve the calibration, and are the default elsewhere.
    dims : str or tuple of str, optional
        The dimensions of `observed`, or of its observations.
    model : pm.Model, optional

    Returns
    -------
    TensorVariable
        The Potential.

    References
    ----------
    Hyvärinen (2005). Estimation of non-normalized statistical models by score matching. Journal of Machine Learning
    Research 6, 695–709.

    Examples
    --------
    >>> import pymc as pm, pymc_scores as pms
    >>> with pm.Model() as model:
    ...     a = pm.HalfFlat("a")
    ...     y = pms.ScorePotential("y", lambda v: -a * v**4, observed=[-0.9, 0.2, 1.1])
    """
    model = as_pymc_model(model)
    is_number = isinstance(learning_rate, int | float | np.number) and not isinstance(learning_rate, bool)
    is_auto = isinstance(learning_rate, str) and learning_rate == "auto"
    if not (is_auto or (is_number and 0 < float(learning_rate) < np.inf)):
        raise ScoreError(
            f"The learning_rate of '{name}' must be \"auto\" or a positive number, and is {learning_rate!r}."
        )
    weights = checked_weight(name, weight)
    given = concrete(observed) if isinstance(observed, Variable) else observed
    if given is None:
        raise ScoreError(
            f"The observed values of '{name}' depend on a random variable or a minibatch. Pass an array or a "
            "pm.Data, and move the parameters into the density."
        )
    with model:
        built = symbolic_score(name, dist, observed, rule, transform, support)
    shape = built.density.probe.data.shape if built.density.data is None else built.density.data.shape
    if shape != np.shape(given):
        raise wrong_shape(name, shape, np.shape(given))
    _require_weight_shape(name, weights.shape, shape, built)
    dims = None if dims is None else (dims,) if isinstance(dims, str) else tuple(dims)
    _require_dims(model, name, dims, shape, built.density.batch_ndim)
    if groups is not None and block_size is not None:
        raise ScoreError("Pass groups= or block_size=, not both. To block within clusters, label the blocks.")
    # The labels are copied, so that a later change to the user's array does not reach the model.
    groups = groups.name if isinstance(groups, Variable) else copy(groups)
    built = replace(built, scoring=replace(built.scoring, groups=groups, block_size=block_size))
    warn(built.scoring.warnings)
    weight = pt.as_tensor(weight if isinstance(weight, Variable) else weights).astype("float64")
    potential = register_score(model, built, weight, learning_rate, dims)
    if is_auto:
        calibrate_on_use(model)
    return potential


def replace_likelihood(
    model: Model,
    *,
    var_names: str | Sequence[str] | None = None,
    rule: ByName[RuleLike] = "auto",
    transform: ByName[ScaleLike] = "auto",
    support: ByName[SupportLike | None] = None,
    learning_rate: float | str = "auto",
    groups: Groups = None,
    block_size: BlockSize | None = None,
) -> pm.Model:
    """A copy of a model in which each observed variable's log likelihood is −learning_rate × Σᵢ S(yᵢ, P_θ).

    Parameters
    ----------
    model : pm.Model or bambi.Model
        It is left as it was.
    var_names : str or sequence of str, optional
        The observed variables to replace, by default all. Each becomes a `ScorePotential` of the same name.
    rule, transform, support
        As in `score`, or a dict of such values by variable name.
    learning_rate, groups, block_size
        As in `ScorePotential`.

    Examples
    --------
    >>> import pymc as pm, pymc_scores as pms
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", pm.Flat("mu"), 1.0, observed=[-0.9, 0.2, 1.1])
    >>> pms.replace_likelihood(model, rule="logcosh").potentials
    [y]
    """
    groups = named_column(model, groups) if isinstance(groups, str) else groups
    model = with_own_intercepts(model)
    observed = {rv.name: rv for rv in model.observed_RVs}
    var_names = [var_names] if isinstance(var_names, str) else var_names
    names = list(dict.fromkeys(observed if var_names is None else var_names))
    for name, rv in observed.items():
        if {name, name.removesuffix("_observed")} & set(names):
            observed_data(model, rv)  # refuses missing values
    if not names or set(names) - set(observed):
        raise ScoreError(f"There is no observed variable to replace among {names}. The model's are {list(observed)}.")
    options = {"rule": rule, "transform": transform, "support": support}
    for option, given in options.items():
        require_known(given, option, names)

    new, copies = copy_without(model, [observed[name] for name in names])
    for name in names:
        own: dict[str, Any] = {
            key: for_variable(given, name, None if key == "support" else "auto") for key, given in options.items()
        }
        dist = copies[observed[name]]
        data = copies[observed_data(model, observed[name])]
        dims = model.named_vars_to_dims.get(name)
        own |= {"learning_rate": learning_rate, "groups": groups, "block_size": block_size}
        ScorePotential(name, dist, data, dims=dims, model=new, **own)
    return new


def _require_weight_shape(name: str, weight: tuple, data: tuple, built: SymbolicScore) -> None:
    batch_ndim = built.density.batch_ndim
    target = data[:batch_ndim] if len(weight) <= batch_ndim else data[: built.terms.ndim]
    if len(weight) > len(target) or any(w not in (1, n) for w, n in zip(weight[::-1], target[::-1])):
        raise ScoreError(
            f"The weight of '{name}' has shape {weight}. Give one number, or an array that broadcasts to {target}."
        )


def _require_dims(model: BaseModel, name: str, dims: tuple | None, shape: tuple, batch_ndim: int) -> None:
    if dims is not None and len(dims) not in (len(shape), batch_ndim):
        raise ScoreError(f"'{name}' has data of shape {shape} and dims={dims}. Name one dimension for each axis.")
    for dim, length in zip(dims or (), shape):
        if dim is not None and dim not in model.dim_lengths:
            model.add_coord(dim, length=length)
        elif dim is not None and (expected := concrete(model.dim_lengths[dim])) not in (None, length):
            raise ScoreError(f"'{name}' has {length} values along '{dim}', which has length {expected}. Check dims=.")
