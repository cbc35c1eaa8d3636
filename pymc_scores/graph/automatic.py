"""Bambi's automatic priors were written by nobody, so a comparison replaces them by priors that cannot decide it.

Their widths depend on the origins and the coding of the predictors. So an intercept, a common term and a threshold get
a flat prior. The scale of a group's intercepts needs a proper one, and gets the prior that Bambi would give it in a
model without predictors.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_scores.graph.factors import Factors, Parameter
from pymc_scores.graph.latents import with_roles
from pymc_scores.graph.model import Model, as_pymc_model, is_bambi

if TYPE_CHECKING:
    import bambi

FLAT = np.inf

type Widths = dict[str, float]  # by variable: FLAT, or the scale of a HalfNormal


def automatic_priors(model: Model) -> Widths:
    """The variables that have such a prior, and what replaces it. A PyMC copy of a Bambi model carries them as tags."""
    free = as_pymc_model(model).free_RVs
    if model is None or not is_bambi(model):
        return {rv.name: rv.tag.replacing_width for rv in free if hasattr(rv.tag, "replacing_width")}
    names = {rv.name for rv in free}
    return {name: width for name, width in _of_bambi(model).items() if name in names}


def _of_bambi(model: "bambi.Model") -> Widths:
    widths = {}
    for component in model.conditional_parameters.values():
        for term in filter(None, [component.intercept_term, *component.common_terms.values()]):
            if getattr(term.prior, "auto_scale", False):
                widths[term.alias or term.name] = FLAT
    threshold = model.marginal_parameters.get("threshold")
    if threshold is not None and getattr(threshold.prior, "auto_scale", False):
        widths[threshold.alias or "threshold"] = FLAT
    for term in model.parameters[model.family.likelihood.parent].group_specific_terms.values():
        if model.auto_scale and term.kind == "intercept" and term.prior.auto_scale:
            scale = f"{term.alias or term.name}_{term.hyperprior_alias.get('sigma', 'sigma')}"
            widths[scale] = model.scaler.STD * model.scaler.response_std
    return widths


def without_automatic_priors(factors: Factors, widths: Widths, kept: Collection[str]) -> Factors:
    """The variables that are `kept` would be improper under a flat prior."""
    widths = {name: width for name, width in widths.items() if name not in kept}
    if not widths:
        return factors
    free = [_with_width(p, widths[p.name]) if p.name in widths else p for p in factors.parameters]
    return with_roles(replace(factors, parameters=free))


def _with_width(p: Parameter, width: float) -> Parameter:
    if width == FLAT:
        return replace(p, logp=pt.constant(0.0), dist=pm.Flat.dist(shape=p.initial.shape))
    dist = pm.HalfNormal.dist(width, shape=p.initial.shape)
    return replace(p, logp=pm.logp(dist, p.value).sum(), dist=dist, initial=np.full_like(p.initial, width))
