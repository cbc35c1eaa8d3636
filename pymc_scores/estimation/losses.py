"""Writing a score into a model as a Potential, and reading a model's scores back.

The parts of a score are found by tags on its graph. Tags follow the graph when PyMC copies a model, where a
stored reference to a variable would go stale.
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

CALIBRATED = "calibrated"
TAGGED_PARTS = 4  # of the graph of a score, all of which a rewrite must have left in place


class NeedsCalibration(Op):
    """Wraps a score whose learning rate is still to be found. It refuses to give a value or a gradient."""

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
    return var.owner is not None and isinstance(var.owner.op, NeedsCalibration)


def has_scores(model: BaseModel) -> bool:
    return any(getattr(p.tag, "score_potential", None) or needs_calibration(p) for p in model.potentials)


@dataclass(frozen=True)
class Loss:
    """One piece of a composite score: weighted terms, whose leading axes run over observations."""

    source: Variable  # the Potential or the observed variable
    terms: TensorVariable
    weight: np.ndarray
    density: SymbolicDensity
    data: np.ndarray
    scoring: ScoreSettings
    dims: tuple[str | None, ...]

    @property
    def name(self) -> str:
        return self.source.name


def cost_of_a_pass(losses: Sequence[Loss]) -> int:
    """About how many values of a density one evaluation of the total score takes."""
    return sum(loss.data.size * loss.scoring.copies for loss in losses)


def register_score(
    model: BaseModel, score: SymbolicScore, weight: TensorVariable, learning_rate: float | str, dims: tuple | None
) -> TensorVariable:
    """Add −learning_rate × weight × score to the model's log density."""
    density = score.density
    name = score.scoring.name
    weight = weight.copy()
    padded = (
        weight if weight.ndim > density.batch_ndim else pt.shape_padright(weight, score.terms.ndim - density.batch_ndim)
    )
    terms = (padded * score.terms).copy()
    parts = {"value": density.value, "log_density": density.log_density, "weight": weight, "terms": terms}
    for role, var in parts.items():
        var.tag.score_part = (name, role)
    if dims is None or len(dims) == density.batch_ndim:
        terms = terms.sum(tuple(range(density.batch_ndim, terms.ndim)))
    potential = NeedsCalibration()(-terms) if learning_rate == "auto" else -np.float64(learning_rate) * terms
    potential.tag.score_potential = score.scoring
    return pm.Potential(name, potential, model=model, dims=dims and dims[: potential.ndim])


def read_losses(model: BaseModel) -> list[Loss]:
    """Every ScorePotential of the model, and the log score of every observed variable."""
    scores = [p for p in model.potentials if getattr(p.tag, "score_potential", None)]
    if any(p.tag.score_potential == CALIBRATED for p in scores):
        raise ScoreError("This model came from pms.calibrate, and is for sampling. Pass the original model.")
    for potential in model.potentials:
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
    """Refuse a model with a parameter that only its prior can pin down."""
    free = model.free_RVs
    for rv in free:
        if not rv.dtype.startswith("float"):
            raise ScoreError(f"'{rv.name}' is discrete, so the score has no slope in it. Sum it out, or fix it.")
    read = set(ancestors([loss.terms for loss in losses], blockers=model.basic_RVs))
    for rv in free:
        parents = set(ancestors(rv.owner.inputs, blockers=free))
        if rv in read and (hidden := [f"'{v.name}'" for v in free if v in parents and v not in read]):
            raise ScoreError(
                f"'{rv.name}' is a random effect: its distribution depends on {', '.join(hidden)}, and "
                "priors play no part in a minimum-score estimate. Integrate it out, make it a fixed effect "
                "with a prior of fixed parameters, or drop it and pass groups= for clustered errors."
            )


def require_priors_only(model: BaseModel, shapes: dict[Variable, tuple[int, ...]]) -> None:
    """Refuse a plain Potential that may be part of the likelihood, since the estimate would leave it out."""
    for potential in model.potentials:
        if not getattr(potential.tag, "score_potential", None) and may_hold_data(model, potential, shapes):
            raise ScoreError(
                f"The Potential '{potential.name}' holds data, so it may be a likelihood, which the "
                "estimate would leave out. Write it as a pms.ScorePotential; if it is a prior, it plays no "
                "part: remove it."
            )


def observed_data(model: BaseModel, rv: Variable) -> Variable:
    """The data of an observed variable, which must be complete."""
    if rv.name.endswith("_observed") and f"{rv.name.removesuffix('observed')}unobserved" in model.named_vars:
        raise ScoreError(
            f"'{rv.name.removesuffix('_observed')}' has missing values, which PyMC imputes and a score "
            "cannot. Drop those observations, and the same rows of any predictors."
        )
    return model.rvs_to_values[rv]


def _from_potential(model: BaseModel, potential: Variable) -> Loss:
    scoring = potential.tag.score_potential
    parts: dict[str, TensorVariable] = {}
    for var in ancestors([potential], blockers=model.basic_RVs):
        name, role = getattr(var.tag, "score_part", (None, ""))
        if name == scoring.name:
            parts.setdefault(role, var)
    if len(parts) < TAGGED_PARTS:
        raise _rewritten(potential)
    data = as_numbers(concrete(parts["value"]), f"'{potential.name}'")
    if not scoring.live_bounds:
        require_scorable(potential.name, data, scoring.support, scoring.states, scoring.rule)
    density = SymbolicDensity(potential.name, parts["value"], parts["log_density"], scoring.support, data)
    weight = checked_weight(potential.name, parts["weight"])
    dims = model.named_vars_to_dims.get(potential.name, ())
    return Loss(potential, parts["terms"], weight, density, data, scoring, dims)


def _rewritten(potential: Variable) -> ScoreError:
    return ScoreError(f"The graph of '{potential.name}' was rewritten after it was built. Pass the original model.")


def _from_observed(model: BaseModel, rv: Variable) -> Loss:
    with model:
        score = symbolic_score(rv.name, rv, observed_data(model, rv), "log", "auto", None)
    data = score.density.data
    if data is None:
        raise ScoreError(f"'{rv.name}' sees a random pm.Minibatch. Build the model on the whole data.")
    dims = model.named_vars_to_dims.get(rv.name, ())
    return Loss(rv, score.terms, np.ones(()), score.density, data, score.scoring, dims)


def checked_weight(name: str, weight: ArrayLike | Variable) -> np.ndarray:
    """The present values of a weight, which must keep the score proper."""
    values = concrete(weight) if isinstance(weight, Variable) else weight
    if values is None:
        raise ScoreError(f"The weight of '{name}' depends on a parameter, which is not proper. Use fixed weights.")
    values = as_numbers(values, f"The weight of '{name}'")
    if (values < 0).any() or not values.any():
        raise ScoreError(f"The weight of '{name}' must be positive. Some of an array of weights may be zero.")
    return values
