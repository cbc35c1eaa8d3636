"""Replace the priors that Bambi chooses automatically by priors that cannot decide a comparison of models.

Where the user gives no prior, Bambi makes one up and scales it by the data. Its width then depends on the origins and
the coding of the predictors, and a Bayes factor would depend on them too. So an intercept, a common term (a fixed
effect) and the thresholds of an ordinal response get a flat prior instead. The standard deviation of a group's
intercepts needs a proper prior, and gets the HalfNormal that Bambi would give it in a model without predictors.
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

FLAT = np.inf  # the width that stands for a flat prior

type Widths = dict[str, float]  # the new prior of each variable, by name: FLAT, or the scale of a HalfNormal


def automatic_priors(model: Model) -> Widths:
    """For each variable whose automatic prior is to be replaced, the width of the prior that replaces it.

    A PyMC model has no such variables, unless it is this package's copy of a Bambi model. Such a copy carries the
    widths as tags on its variables.
    """
    free = as_pymc_model(model).free_RVs
    if model is None or not is_bambi(model):
        return {rv.name: rv.tag.replacing_width for rv in free if hasattr(rv.tag, "replacing_width")}
    names = {rv.name for rv in free}
    return {name: width for name, width in _widths_of_bambi_terms(model).items() if name in names}


def _widths_of_bambi_terms(model: "bambi.Model") -> Widths:
    """The new widths, under the names that Bambi gives its terms in PyMC. Bambi marks its priors with `auto_scale`."""
    widths = {}
    for component in model.conditional_parameters.values():
        for term in filter(None, [component.intercept_term, *component.common_terms.values()]):
            if getattr(term.prior, "auto_scale", False):
                widths[term.alias or term.name] = FLAT
    threshold = model.marginal_parameters.get("threshold")
    if threshold is not None and getattr(threshold.prior, "auto_scale", False):
        widths[threshold.alias or "threshold"] = FLAT
    # The likelihood's `parent` is the parameter that the main formula models, such as the mean.
    for term in model.parameters[model.family.likelihood.parent].group_specific_terms.values():
        if model.auto_scale and term.kind == "intercept" and term.prior.auto_scale:
            scale_name = f"{term.alias or term.name}_{term.hyperprior_alias.get('sigma', 'sigma')}"
            # Bambi's scaler sets widths in multiples (`STD`) of the response's standard deviation.
            widths[scale_name] = model.scaler.STD * model.scaler.response_std
    return widths


def without_automatic_priors(factors: Factors, widths: Widths, kept: Collection[str]) -> Factors:
    """The model's priors and likelihood (`factors`), with a new prior for each variable in `widths`.

    The variables that are named in `kept` keep Bambi's prior. The caller names those whose posterior would be improper
    under a flat one.
    """
    widths = {name: width for name, width in widths.items() if name not in kept}
    if not widths:
        return factors
    free = [_with_width(p, widths[p.name]) if p.name in widths else p for p in factors.parameters]
    # A variable's role (latent, hyperparameter or plain parameter) depends on the priors, so it is decided again.
    return with_roles(replace(factors, parameters=free))


def _with_width(parameter: Parameter, width: float) -> Parameter:
    """The parameter with a flat prior if `width` is FLAT, and otherwise with a HalfNormal prior of that scale."""
    shape = parameter.initial.shape
    if width == FLAT:
        return replace(parameter, logp=pt.constant(0.0), dist=pm.Flat.dist(shape=shape))
    dist = pm.HalfNormal.dist(width, shape=shape)
    logp = pm.logp(dist, parameter.value).sum()
    return replace(parameter, logp=logp, dist=dist, initial=np.full_like(parameter.initial, width))
