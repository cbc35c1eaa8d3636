"""Whether each Potential is part of the prior or of the likelihood."""

import re
from collections.abc import Mapping

from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar import math

from pymc_scores.errors import ScoreError
from pymc_scores.graph.operations import depends_on, operation

PRIOR = "prior"
CENSORED = "censored"
_TAIL_PROBABILITIES = (math.Erf, math.Erfc, math.Erfcx, math.Log1mexp, math.GammaInc, math.GammaIncC, math.BetaInc)
_LIKELIHOOD_WORDS = {"cens", "censor", "censored", "censoring", "survival", "likelihood", "loglikelihood"}
_PRIOR_WORDS = {"prior", "penalty"}


def potential_roles(
    model: BaseModel, labels: Mapping[str, str] | None, shapes: dict[Variable, tuple[int, ...]]
) -> dict[Variable, Variable | None]:
    """Map each Potential to the data that it is pointwise in, to itself for censored rows, or to None for a prior."""
    labels = {} if labels is None else labels
    if not isinstance(labels, Mapping) or not all(isinstance(label, str) for label in labels.values()):
        raise ScoreError(f'potentials={labels!r} must be a dict such as {{"name": "prior"}} or {{"name": "y"}}.')
    unknown = set(labels) - {p.name for p in model.potentials}
    if unknown:
        raise ScoreError(
            f"potentials= names {sorted(unknown)}, but the model's Potentials are {[p.name for p in model.potentials]}."
        )
    return {p: _role(model, p, labels.get(p.name), shapes) for p in model.potentials}


def _role(
    model: BaseModel, potential: Variable, label: str | None, shapes: dict[Variable, tuple[int, ...]]
) -> Variable | None:
    name = potential.name
    if getattr(potential.tag, "score_potential", None):
        raise ScoreError(
            f"'{name}' is a ScorePotential, so the model has no likelihood and no predictive distribution. "
            "Choose among such models with pms.select."
        )
    inputs = set(ancestors([potential], blockers=model.basic_RVs))
    if label == PRIOR:
        return None
    if label == CENSORED and model.named_vars.get(label) not in inputs - {potential}:
        return potential
    if label is None:
        if may_hold_data(model, potential, shapes):
            raise ScoreError(
                f"The Potential '{name}' holds data or a tail probability, so it may be a likelihood and not a prior. "
                f'Say which: potentials={{"{name}": "prior"}}, or potentials={{"{name}": "<name of a pm.Data>"}} if it '
                "is the log density of each element of that pm.Data. If it is the log probability of censored rows, "
                f'write potentials={{"{name}": "censored"}} with rule="log", or use pm.Censored on all rows.'
            )
        return None
    data = model.named_vars.get(label)
    for rv in model.observed_RVs:  # it adds to the log density of an observed variable
        if data is not None and (data is rv or data in ancestors([model.rvs_to_values[rv]])):
            return rv
    if data not in model.data_vars or data not in inputs:
        raise ScoreError(
            f"potentials= says that '{name}' is the likelihood of '{label}', but that is not a pm.Data which "
            'the Potential uses. Wrap the response in pm.Data and name it, or write "prior".'
        )
    return data


def may_hold_data(model: BaseModel, potential: Variable, shapes: dict[Variable, tuple[int, ...]]) -> bool:
    """Whether it reads an observed variable or an array that its parameters do not explain, or looks like censoring.

    Censored rows may be no more than a count times a tail probability, with no array to give them away.
    """
    inputs = set(ancestors([potential], blockers=model.basic_RVs))
    # A linear survival term, such as −rate × total time, shows in nothing but what the user calls it.
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", potential.name).lower()))
    if inputs & set(model.observed_RVs) or (words & _LIKELIHOOD_WORDS and not words & _PRIOR_WORDS):
        return True
    if any(_is_tail_probability(v) and depends_on([v], *model.free_RVs) for v in inputs):
        return True
    data_lengths = {shapes[rv][0] for rv in model.observed_RVs if shapes[rv]}
    # A prior on first or second differences is one or two shorter than its parameter.
    explained = {n - k for rv in model.free_RVs if rv in inputs for n in shapes[rv] for k in range(3)}
    for v in inputs:
        if isinstance(v, Constant | SharedVariable) and getattr(v, "ndim", 0) > 0:
            values = v.data if isinstance(v, Constant) else v.get_value(borrow=True)
            lengths = {n for n in values.shape if n > 1}
            is_shape = isinstance(v, Constant) and v.dtype.startswith("int") and v.ndim == 1 and values.size <= 2
            if not is_shape and (lengths - explained or lengths & data_lengths):
                return True
    return False


def _is_tail_probability(var: Variable) -> bool:
    """Whether it is a function that only cdfs use, or PyTensor's record says that a PyMC cdf made it."""
    callers = {frame[2] for trace in getattr(var.tag, "trace", ()) for frame in trace}
    by_pymc = bool(callers & {"_logcdf_helper", "_logccdf_helper"})
    return var.owner is not None and (by_pymc or isinstance(operation(var.owner), _TAIL_PROBABILITIES))
