"""Decide whether each ``pm.Potential`` of a model belongs to the prior or to the likelihood.

PyMC only adds a Potential to the log density, but a score or a Bayes factor must know which part it is. The user can
say so with a label, as in ``potentials={"penalty": "prior"}``. A label is one of:

- "prior";
- "censored", for the log probabilities of censored observations;
- the name of the ``pm.Data`` or the observed variable whose log likelihood the Potential is, or adds to.

A Potential without a label is taken for a prior, unless it shows signs of holding data. Then the user is asked.
"""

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
# The special functions of which cdfs are made.
_TAIL_PROBABILITIES = (math.Erf, math.Erfc, math.Erfcx, math.Log1mexp, math.GammaInc, math.GammaIncC, math.BetaInc)
_LIKELIHOOD_WORDS = {"cens", "censor", "censored", "censoring", "survival", "likelihood", "loglikelihood"}
_PRIOR_WORDS = {"prior", "penalty"}
MAX_DIFFERENCES = 2  # a prior on first or second differences has arrays up to this much shorter than its variable
LONGEST_SHAPE = 2  # a constant vector of up to this many integers is taken for the shape of an array, and not for data


def potential_roles(
    model: BaseModel, labels: Mapping[str, str] | None, shapes: dict[Variable, tuple[int, ...]]
) -> dict[Variable, Variable | None]:
    """For each Potential, the variable whose log likelihood it holds.

    That is an observed variable or a ``pm.Data``. It is the Potential itself if that holds censored observations, and
    None if it is a prior. `labels` is the user's ``potentials=``, and `shapes` has the shape of each random variable.
    """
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
    """The entry of `potential_roles` for one Potential."""
    name = potential.name
    if getattr(potential.tag, "score_potential", None):
        raise ScoreError(
            f"'{name}' is a ScorePotential, so the model has no likelihood and no predictive distribution. "
            "Choose among such models with pms.select."
        )
    if label == PRIOR:
        return None
    if label is None:
        if may_hold_data(model, potential, shapes):
            raise ScoreError(
                f"The Potential '{name}' holds data or a tail probability, so it may be a likelihood and not a prior. "
                f'Say which: potentials={{"{name}": "prior"}}, or potentials={{"{name}": "<name of a pm.Data>"}} if it '
                "is the log density of each element of that pm.Data. If it is the log probability of censored rows, "
                f'write potentials={{"{name}": "censored"}} with rule="log", or use pm.Censored on all rows.'
            )
        return None
    inputs = set(ancestors([potential], blockers=model.basic_RVs))
    named = model.named_vars.get(label)
    # If the Potential reads a variable that happens to be called "censored", the label means that variable.
    if label == CENSORED and named not in inputs - {potential}:
        return potential
    # If the label names an observed variable or its data, the Potential adds to that variable's log density.
    for rv in model.observed_RVs:
        if named is not None and (named is rv or named in ancestors([model.rvs_to_values[rv]])):
            return rv
    if named not in model.data_vars or named not in inputs:
        raise ScoreError(
            f"potentials= says that '{name}' is the likelihood of '{label}', but that is not a pm.Data which "
            'the Potential uses. Wrap the response in pm.Data and name it, or write "prior".'
        )
    return named


def may_hold_data(model: BaseModel, potential: Variable, shapes: dict[Variable, tuple[int, ...]]) -> bool:
    """Whether a Potential shows any sign of being a likelihood. `shapes` has the shape of each random variable.

    The signs are that it reads an observed variable, is named like a likelihood, holds a cdf, or reads an array that
    looks like data. The name and the cdf matter because censored observations need no array: their log likelihood may
    be just −rate × total time, or a count times the log of a tail probability.
    """
    inputs = set(ancestors([potential], blockers=model.basic_RVs))
    return (
        not inputs.isdisjoint(model.observed_RVs)
        or _is_named_like_a_likelihood(potential.name)
        or any(_is_tail_probability(v) and depends_on([v], *model.free_RVs) for v in inputs)
        or _has_data_array(model, inputs, shapes)
    )


def _is_named_like_a_likelihood(name: str) -> bool:
    """Whether a name such as "y_cens" or "logLikelihood" has a word for a likelihood, and none for a prior."""
    with_spaces = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)  # This splits camelCase.
    words = set(re.findall("[a-z]+", with_spaces.lower()))
    return not words.isdisjoint(_LIKELIHOOD_WORDS) and words.isdisjoint(_PRIOR_WORDS)


def _has_data_array(model: BaseModel, inputs: set[Variable], shapes: dict[Variable, tuple[int, ...]]) -> bool:
    """Whether the `inputs` of a Potential include an array that looks like data.

    A prior may hold arrays too, such as a mean for each coefficient. So an array counts only if one of its axes is as
    long as the observed data, or has a length that no free variable in the Potential explains.
    """
    data_lengths = {shapes[rv][0] for rv in model.observed_RVs if shapes[rv]}
    explained_lengths = set[int]()
    for rv in inputs.intersection(model.free_RVs):
        for length in shapes[rv]:
            explained_lengths.update(range(length - MAX_DIFFERENCES, length + 1))
    for var in inputs:
        if not isinstance(var, Constant | SharedVariable) or getattr(var, "ndim", 0) == 0:
            continue
        is_constant = isinstance(var, Constant)
        array = var.data if is_constant else var.get_value(borrow=True)
        is_shape = is_constant and var.dtype.startswith("int") and var.ndim == 1 and array.size <= LONGEST_SHAPE
        lengths = {n for n in array.shape if n > 1}
        if not is_shape and (lengths - explained_lengths or lengths & data_lengths):
            return True
    return False


def _is_tail_probability(var: Variable) -> bool:
    """Whether `var` comes from a special function of which cdfs are made, or from ``pm.logcdf`` or ``pm.logccdf``."""
    if var.owner is None:
        return False
    # PyTensor keeps the Python stack at which each variable was made. The third entry of a frame names its function.
    callers = {frame[2] for trace in getattr(var.tag, "trace", ()) for frame in trace}
    is_from_pymc_cdf = not callers.isdisjoint({"_logcdf_helper", "_logccdf_helper"})
    return is_from_pymc_cdf or isinstance(operation(var.owner), _TAIL_PROBABILITIES)
