"""Store a score in a PyMC model as a Potential, and read a model's scores back in order to fit it.

`pms.ScorePotential` adds a score to a model in place of a likelihood, and `register_score` does the storing. Later,
`read_losses` gives a `Loss` for each such score, and for each ordinary observed variable, whose score is its negative
log likelihood. The ``require_`` functions refuse models that minimising these losses would fit wrongly.

A Potential is only a graph, so the parts that a fit needs (the data, the log density, the weight and the terms) are
marked by PyTensor tags. Tags follow the graph when PyMC copies a model, whereas a stored reference to a variable would
go stale.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.model.core import BaseModel
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.conditionals import SymbolicDensity
from pymc_scores.estimation.data import require_scorable
from pymc_scores.estimation.scoring import ScoreSettings, SymbolicScore, symbolic_score
from pymc_scores.graph.potentials import may_hold_data
from pymc_scores.graph.probing import concrete
from pymc_scores.validation import as_numbers

# A score's Potential has a tag `score_potential`, which holds its ScoreSettings. In the copy of a model that
# pms.calibrate makes for sampling, the tag holds this string instead.
CALIBRATED = "calibrated"
TAGGED_PARTS = 4  # The number of parts that `register_score` tags. If one is missing, the graph has been rewritten.


class NeedsCalibration(Op):
    """An Op that wraps a score until its learning rate, the factor that sets the posterior's spread, is known.

    When the model builds its log density, `sampling.CalibrateOnUse` puts the calibrated score in its place. Should that
    not happen, as in a copy of the model, the Op raises an error when it is asked for a value or a gradient.
    """

    __props__ = ()

    def make_node(self, score: TensorVariable) -> Apply:
        return Apply(self, [score], [score.type()])

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list) -> None:
        raise self._refusal()

    def pullback(self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]) -> list:
        raise self._refusal()

    @staticmethod
    def _refusal() -> ScoreError:
        return ScoreError(
            "This ScorePotential is calibrated by the model in which it was made, and is now used outside it, as in a "
            "copy from freeze_dims_and_data or pm.do. Make the copy from pms.calibrate(model) instead. For the value "
            "of the score itself, use pms.score."
        )


def needs_calibration(var: Variable) -> bool:
    """Whether `var` is a score that is wrapped in `NeedsCalibration`."""
    return var.owner is not None and isinstance(var.owner.op, NeedsCalibration)


def has_scores(model: BaseModel) -> bool:
    """Whether any of the model's Potentials is a score."""
    return any(getattr(p.tag, "score_potential", None) or needs_calibration(p) for p in model.potentials)


@dataclass(frozen=True)
class Loss:
    """The score of one variable. A fit minimises the sum of the terms of all the model's losses."""

    source: Variable  # The Potential, or the observed variable.
    terms: TensorVariable  # The weighted score of each observation, or of each coordinate of each observation.
    weight: np.ndarray  # The user's weight, which `terms` already includes.
    density: SymbolicDensity
    data: np.ndarray
    scoring: ScoreSettings  # The rule, the sample space and the other settings.
    dims: tuple[str | None, ...]

    @property
    def name(self) -> str:
        return self.source.name


def cost_of_a_pass(losses: Sequence[Loss]) -> int:
    """About how many values of a density one evaluation of the total score takes.

    A score may need the density at several `copies` of the data, such as one for each node of a quadrature.
    """
    return sum(loss.data.size * loss.scoring.copies for loss in losses)


def register_score(
    model: BaseModel, score: SymbolicScore, weight: TensorVariable, learning_rate: float | str, dims: tuple | None
) -> TensorVariable:
    """Add −learning_rate × weight × score to the model as a Potential, and return that.

    A `learning_rate` of "auto" is not known yet, so the Potential is wrapped in `NeedsCalibration`.
    """
    density = score.density
    name = score.scoring.name
    # The copies give the tags nodes of their own, apart from any other use of the same variables.
    weight = weight.copy()
    # The first `batch_ndim` axes of the data run over the observations.
    if weight.ndim > density.batch_ndim:
        weight_of_terms = weight
    else:
        # A weight for each observation is repeated over its coordinates, which are the trailing axes.
        weight_of_terms = pt.shape_padright(weight, score.terms.ndim - density.batch_ndim)
    terms = (weight_of_terms * score.terms).copy()
    parts = {"value": density.value, "log_density": density.log_density, "weight": weight, "terms": terms}
    for role, var in parts.items():
        var.tag.score_part = (name, role)

    # The Potential has one entry for each observation, unless `dims` also names the axes of the coordinates.
    if dims is None or len(dims) == density.batch_ndim:
        terms = terms.sum(axis=tuple(range(density.batch_ndim, terms.ndim)))
    potential = NeedsCalibration()(-terms) if learning_rate == "auto" else -np.float64(learning_rate) * terms
    potential.tag.score_potential = score.scoring
    return pm.Potential(name, potential, model=model, dims=None if dims is None else dims[: potential.ndim])


def read_losses(model: BaseModel) -> list[Loss]:
    """Every ScorePotential of the model, and the log score of every observed variable."""
    scores = [p for p in model.potentials if getattr(p.tag, "score_potential", None)]
    if any(p.tag.score_potential == CALIBRATED for p in scores):
        raise ScoreError("This model came from pms.calibrate, and is for sampling. Pass the original model.")
    for potential in model.potentials:
        # A score that has lost its tag would otherwise be taken for a prior, and left out of the fit.
        if needs_calibration(potential) and potential not in scores:
            raise _rewritten(potential)
    losses = [_from_potential(model, p) for p in scores] + [_from_observed(model, rv) for rv in model.observed_RVs]
    if not losses:
        raise ScoreError(
            "The model has no ScorePotential and no observed variable, so there is no score to minimise. A "
            "plain Potential counts as a prior: add the data with pms.ScorePotential, and do not freeze them."
        )
    return losses


def require_fixed_parameters(model: BaseModel, losses: list[Loss]) -> None:
    """Refuse a model with a discrete parameter or a random effect, which minimising a score cannot estimate.

    A random effect is recognised as a parameter that a score reads, and whose prior depends on another parameter that
    no score reads, such as the standard deviation of a set of group effects.
    """
    free = model.free_RVs
    for rv in free:
        if not rv.dtype.startswith("float"):
            raise ScoreError(f"'{rv.name}' is discrete, so the score has no slope in it. Sum it out, or fix it.")
    read_by_scores = set(ancestors([loss.terms for loss in losses], blockers=model.basic_RVs))
    for rv in free:
        parents = set(ancestors(rv.owner.inputs, blockers=free))
        hidden = [f"'{other.name}'" for other in free if other in parents and other not in read_by_scores]
        if rv in read_by_scores and hidden:
            raise ScoreError(
                f"'{rv.name}' is a random effect: its distribution depends on {', '.join(hidden)}, and "
                "priors play no part in a minimum-score estimate. Integrate it out, make it a fixed effect "
                "with a prior of fixed parameters, or drop it and pass groups= for clustered errors."
            )


def require_priors_only(model: BaseModel, shapes: dict[Variable, tuple[int, ...]]) -> None:
    """Refuse a plain Potential that may be part of the likelihood, since the estimate would leave it out.

    `shapes` gives the shape of each parameter and of each scored variable's data.
    """
    for potential in model.potentials:
        if not getattr(potential.tag, "score_potential", None) and may_hold_data(model, potential, shapes):
            raise ScoreError(
                f"The Potential '{potential.name}' holds data, so it may be a likelihood, which the "
                "estimate would leave out. Write it as a pms.ScorePotential; if it is a prior, it plays no "
                "part: remove it."
            )


def observed_data(model: BaseModel, rv: Variable) -> Variable:
    """The data of an observed variable. Raises an error if some of them are missing."""
    # PyMC splits a variable "y" with missing values into "y_observed" and "y_unobserved".
    if rv.name.endswith("_observed") and f"{rv.name.removesuffix('observed')}unobserved" in model.named_vars:
        raise ScoreError(
            f"'{rv.name.removesuffix('_observed')}' has missing values, which PyMC imputes and a score "
            "cannot. Drop those observations, and the same rows of any predictors."
        )
    return model.rvs_to_values[rv]


def _from_potential(model: BaseModel, potential: Variable) -> Loss:
    """The loss of a ScorePotential, put together from the tagged parts of its graph, with the present data."""
    scoring = potential.tag.score_potential
    parts: dict[str, TensorVariable] = {}
    for var in ancestors([potential], blockers=model.basic_RVs):
        name, role = getattr(var.tag, "score_part", (None, ""))
        if name == scoring.name:
            parts.setdefault(role, var)
    if len(parts) < TAGGED_PARTS:
        raise _rewritten(potential)
    data = as_numbers(concrete(parts["value"]), f"'{potential.name}'")
    # pm.set_data may have changed the data, so they are checked again. With `live_bounds` it may also have moved the
    # bounds of the support, so the stored ones cannot serve for that check. `states` holds the values that a discrete
    # coordinate can take, or is None if they are not listed.
    if not scoring.live_bounds:
        require_scorable(potential.name, data, scoring.support, scoring.states, scoring.rule)
    density = SymbolicDensity(potential.name, parts["value"], parts["log_density"], scoring.support, data)
    weight = checked_weight(potential.name, parts["weight"])
    dims = model.named_vars_to_dims.get(potential.name, ())
    return Loss(potential, parts["terms"], weight, density, data, scoring, dims)


def _rewritten(potential: Variable) -> ScoreError:
    return ScoreError(f"The graph of '{potential.name}' was rewritten after it was built. Pass the original model.")


def _from_observed(model: BaseModel, rv: Variable) -> Loss:
    """The loss of an ordinary observed variable: its negative log likelihood."""
    with model:
        score = symbolic_score(rv.name, rv, observed_data(model, rv), rules="log", transforms="auto", support=None)
    data = score.density.data
    if data is None:
        raise ScoreError(f"'{rv.name}' sees a random pm.Minibatch. Build the model on the whole data.")
    dims = model.named_vars_to_dims.get(rv.name, ())
    return Loss(rv, score.terms, np.ones(()), score.density, data, score.scoring, dims)


def checked_weight(name: str, weight: ArrayLike | Variable) -> np.ndarray:
    """The present values of a score's weight. They must be fixed, not negative, and not all zero."""
    # `concrete` evaluates a graph of constants and data, and gives None for one that depends on anything else.
    values = concrete(weight) if isinstance(weight, Variable) else weight
    if values is None:
        raise ScoreError(f"The weight of '{name}' depends on a parameter, which is not proper. Use fixed weights.")
    values = as_numbers(values, f"The weight of '{name}'")
    if (values < 0).any() or not values.any():
        raise ScoreError(f"The weight of '{name}' must be positive. Some of an array of weights may be zero.")
    return values
