"""Scores as graphs, and as terms of a model."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError, warn
from pymc_scores.estimation.conditionals import wrong_shape
from pymc_scores.estimation.losses import checked_weight, observed_data, register_score
from pymc_scores.estimation.scoring import Dist, SymbolicScore, symbolic_score
from pymc_scores.graph.copies import copy_without
from pymc_scores.graph.intercepts import with_own_intercepts
from pymc_scores.graph.model import Model, as_pymc_model
from pymc_scores.graph.probing import concrete
from pymc_scores.rules import Rule
from pymc_scores.rules.choice import RuleLike
from pymc_scores.spaces.choice import SupportLike
from pymc_scores.spaces.scales import ScaleLike, on_scale
from pymc_scores.validation import ByName, for_variable, require_known

_ORDINARY_SPREAD = (0.02, 20.0)  # beyond this, a learning rate of 1 is out by a factor of hundreds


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
        is Brier for binary and categorical data, and otherwise Hyvärinen.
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
    learning_rate: float = 1.0,
    dims: str | Sequence[str | None] | None = None,
    model: pm.Model | None = None,
) -> TensorVariable:
    """Add −learning_rate × weight × Σᵢ S(yᵢ, P_θ) to a model's log density, in place of a likelihood.

    Several of them add up to a composite score. The posterior that results is not on the scale of the
    sampling error: pass the model through `calibrate` before reading intervals from it.

    Parameters
    ----------
    name : str
    dist, rule, transform, support
        As in `score`.
    observed : array-like or pm.Data
    weight : float, array-like or pm.Data
        This piece's weight in a composite score; an array has one for each observation.
    learning_rate : float
        Scales the score in the posterior only. It has the units of y² under the Hyvärinen rule.
    dims : str or tuple of str, optional
        The dimensions of `observed`, or of its observations.
    model : pm.Model, optional

    Returns
    -------
    TensorVariable
        The Potential.

    Examples
    --------
    >>> import pymc as pm, pymc_scores as pms
    >>> with pm.Model() as model:
    ...     a = pm.HalfFlat("a")
    ...     y = pms.ScorePotential("y", lambda v: -a * v**4, observed=[-0.9, 0.2, 1.1])
    """
    model = as_pymc_model(model)
    if (
        isinstance(learning_rate, bool)
        or not isinstance(learning_rate, int | float | np.number)
        or not 0 < learning_rate < np.inf
    ):
        raise ScoreError(f"The learning_rate of '{name}' must be a positive number, and is {learning_rate!r}.")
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
    warn([*built.scoring.warnings, *_unit_warnings(built, learning_rate)])
    weight = pt.as_tensor(weight if isinstance(weight, Variable) else weights).astype("float64")
    return register_score(model, built, weight, learning_rate, dims)


def replace_likelihood(
    model: Model,
    *,
    var_names: str | Sequence[str] | None = None,
    rule: ByName[RuleLike] = "auto",
    transform: ByName[ScaleLike] = "auto",
    support: ByName[SupportLike | None] = None,
    learning_rate: float = 1.0,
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
    learning_rate : float

    Examples
    --------
    >>> import pymc as pm, pymc_scores as pms
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", pm.Flat("mu"), 1.0, observed=[-0.9, 0.2, 1.1])
    >>> pms.replace_likelihood(model, rule="logcosh").potentials
    [y]
    """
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
        dist, data = copies[observed[name]], copies[observed_data(model, observed[name])]
        dims = model.named_vars_to_dims.get(name)
        ScorePotential(name, dist, data, learning_rate=learning_rate, dims=dims, model=new, **own)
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


def _unit_warnings(built: SymbolicScore, learning_rate: float) -> Iterator[str]:
    if learning_rate == 1 and built.scoring.rule.differentiates and built.density.data is not None:
        spread = np.std(on_scale(built.density.data, built.scoring.transform))
        if spread > 0 and not _ORDINARY_SPREAD[0] < spread < _ORDINARY_SPREAD[1]:
            effect = "little more than the prior" if spread > 1 else "far too narrow"
            yield (
                f"'{built.scoring.name}' has a standard deviation of {spread:.3g}, and learning_rate has "
                f"the units of its square, so at 1.0 the posterior is {effect}. Sample pms.calibrate(model) "
                "instead. pms.minimum_score is not affected, and any other learning_rate silences this."
            )
