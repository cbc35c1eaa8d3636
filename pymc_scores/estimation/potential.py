"""The public functions that put a scoring rule to work in PyMC, where a likelihood would stand.

A scoring rule S(y, Q) is a loss for the distribution Q when y is observed. Some rules do not need the normalising
constant of Q, so they can fit models whose likelihood cannot be computed.

- `score` gives the graph of S, as ``pm.logp`` gives that of the log density.
- `ScorePotential` adds −S to a model's log density, as an observed variable adds its log likelihood.
- `replace_likelihood` copies an existing model, with such Potentials for its observed variables.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace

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
    _require_learning_rate(name, learning_rate)
    weights = checked_weight(name, weight)
    # `concrete` evaluates a graph of constants and data, and gives None for any other.
    given = concrete(observed) if isinstance(observed, Variable) else observed
    if given is None:
        raise ScoreError(
            f"The observed values of '{name}' depend on a random variable or a minibatch. Pass an array or a "
            "pm.Data, and move the parameters into the density."
        )
    with model:
        built = symbolic_score(name, dist, observed, rule, transform, support)
    # The distribution's parameters may have broadcast the data to a larger shape, which is refused. If that broadcast
    # reads a free variable, the density's `data` are None, and its `probe` has made-up data that show the shape.
    shape = built.density.probe.data.shape if built.density.data is None else built.density.data.shape
    if shape != np.shape(given):
        raise wrong_shape(name, shape, np.shape(given))
    _require_weight_shape(name, weights.shape, shape, built)
    if dims is not None:
        dims = (dims,) if isinstance(dims, str) else tuple(dims)
    _register_dims(model, name, dims, shape, built.density.batch_ndim)
    if groups is not None and block_size is not None:
        raise ScoreError("Pass groups= or block_size=, not both. To block within clusters, label the blocks.")
    # The labels are copied, so that a later change to the user's array does not reach the model.
    groups = groups.name if isinstance(groups, Variable) else copy(groups)
    # `scoring` holds the score's settings, which stay with the Potential for the calibration and for `minimum_score`.
    built = replace(built, scoring=replace(built.scoring, groups=groups, block_size=block_size))
    warn(built.scoring.warnings)
    weight = pt.as_tensor(weight if isinstance(weight, Variable) else weights).astype("float64")
    potential = register_score(model, built, weight, learning_rate, dims)
    if learning_rate == "auto":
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
    # This is the PyMC model behind `model`. For Bambi it is a copy whose "Intercept" is the one that Bambi reports.
    model = with_own_intercepts(model)
    observed = {rv.name: rv for rv in model.observed_RVs}
    var_names = [var_names] if isinstance(var_names, str) else var_names
    names = list(dict.fromkeys(observed if var_names is None else var_names))
    for name, rv in observed.items():
        # PyMC renames "y" to "y_observed" if it has missing values. Under either name, this raises the error for those.
        if name in names or name.removesuffix("_observed") in names:
            observed_data(model, rv)
    if not names or set(names) - set(observed):
        raise ScoreError(f"There is no observed variable to replace among {names}. The model's are {list(observed)}.")
    options = {"rule": rule, "transform": transform, "support": support}
    for option, given in options.items():
        require_known(given, option, names)

    # `copies` maps each variable of the old graph to its copy, including those that the new model does not list.
    new, copies = copy_without(model, [observed[name] for name in names])
    for name in names:
        ScorePotential(
            name,
            dist=copies[observed[name]],
            observed=copies[observed_data(model, observed[name])],
            rule=rule.get(name, "auto") if isinstance(rule, Mapping) else rule,
            transform=for_variable(transform, name, default="auto"),
            support=for_variable(support, name, default=None),
            learning_rate=learning_rate,
            groups=groups,
            block_size=block_size,
            dims=model.named_vars_to_dims.get(name),
            model=new,
        )
    return new


def _require_learning_rate(name: str, learning_rate: float | str) -> None:
    """Refuse a learning rate that is neither "auto" nor a finite positive number."""
    is_number = isinstance(learning_rate, int | float | np.number) and not isinstance(learning_rate, bool)
    is_auto = isinstance(learning_rate, str) and learning_rate == "auto"
    if not (is_auto or (is_number and 0 < float(learning_rate) < np.inf)):
        raise ScoreError(
            f"The learning_rate of '{name}' must be \"auto\" or a positive number, and is {learning_rate!r}."
        )


def _require_weight_shape(name: str, weight_shape: tuple, data_shape: tuple, built: SymbolicScore) -> None:
    """Refuse a weight that broadcasts neither to the observations nor, if it has more axes, to the score's terms.

    The first `batch_ndim` axes of the data run over observations. The terms have the further axes too if the rule
    scores each coordinate.
    """
    batch_ndim = built.density.batch_ndim
    target = data_shape[:batch_ndim] if len(weight_shape) <= batch_ndim else data_shape[: built.terms.ndim]
    lengths_fit = all(length in (1, wanted) for length, wanted in zip(reversed(weight_shape), reversed(target)))
    if len(weight_shape) > len(target) or not lengths_fit:
        raise ScoreError(
            f"The weight of '{name}' has shape {weight_shape}. Give one number, or an array that broadcasts to "
            f"{target}."
        )


def _register_dims(model: BaseModel, name: str, dims: tuple | None, shape: tuple, batch_ndim: int) -> None:
    """Check `dims` against the shape of the data, and add to the model any dimension that it lacks.

    They may name all the axes, or only the first `batch_ndim`, which run over observations.
    """
    if dims is None:
        return
    if len(dims) not in (len(shape), batch_ndim):
        raise ScoreError(f"'{name}' has data of shape {shape} and dims={dims}. Name one dimension for each axis.")
    for dim, length in zip(dims, shape):
        if dim is None:
            continue
        if dim not in model.dim_lengths:
            model.add_coord(dim, length=length)
            continue
        expected = concrete(model.dim_lengths[dim])
        if expected is not None and expected != length:
            raise ScoreError(f"'{name}' has {length} values along '{dim}', which has length {expected}. Check dims=.")
