"""Give a copy of a Bambi model the intercept that Bambi reports.

Bambi centres the predictors, so the free variable "Intercept" in its PyMC model is the intercept at their means. After
sampling, Bambi subtracts the means times the slopes, and reports the intercept at zero under the same name. Results
that are computed from the PyMC model would not match that. So a copy is made in which both have a name of their own.
"""

from typing import TYPE_CHECKING

import pymc as pm
import pytensor.tensor as pt
from pymc.model.core import BaseModel

from pymc_scores.graph.automatic import automatic_priors
from pymc_scores.graph.copies import copy_without
from pymc_scores.graph.model import Model, as_pymc_model, built_bambi, free_variables, is_bambi

if TYPE_CHECKING:
    from bambi.terms.base import BaseTerm as Term


def with_own_intercepts(model: Model) -> BaseModel:
    """The PyMC model behind `model`. For a Bambi model it is a copy, whose "Intercept" is the one Bambi reports.

    In that copy the free variable is called "Intercept_centered", and "Intercept" is a Deterministic. The free
    variable's tag `reported_as` names the Deterministic. The intercept of any other modelled parameter, such as σ, is
    treated alike.
    """
    if not is_bambi(model):
        return as_pymc_model(model)
    built = built_bambi(model)
    backend = built.backend
    # Bambi has a component for each parameter with a formula, and keeps this matrix for those that it has centred.
    centred = [c for c in backend.distributional_components.values() if c.design_matrix_without_intercept is not None]
    # These components belong to Bambi's PyMC backend. Each holds the formula's terms in its attribute `component`.
    names = [_name(component.component.intercept_term) for component in centred]
    new, copies = copy_without(backend.model, omitted=[], renamed={name: f"{name}_centered" for name in names})

    # The copy is a plain PyMC model, so it must itself carry what only the Bambi model could tell: a reproducible order
    # of the variables, and the priors that a comparison puts in place of Bambi's automatic ones. Such a prior is
    # recorded by its width, which is infinite for a flat prior and is otherwise the scale of a HalfNormal.
    in_order = [copies[rv] for rv in free_variables(built)]
    new.free_RVs.sort(key=in_order.index)
    for name, width in automatic_priors(built).items():
        copies[backend.model[name]].tag.replacing_width = width

    for name, component in zip(names, centred):
        at_means = new[f"{name}_centered"]
        terms = [new[_name(term)] for term in component.component.common_terms.values()]
        # A term with one column has no axis for its columns, so it is given one before the terms are stacked.
        slopes = pt.concatenate([pt.atleast_Nd(term, n=at_means.ndim + 1) for term in terms])
        predictor_means = component.design_matrix_without_intercept.mean(axis=0)
        at_zero = at_means - pt.dot(predictor_means, slopes)
        pm.Deterministic(name, at_zero, model=new, dims=new.named_vars_to_dims.get(at_means.name))
        at_means.tag.reported_as = name
    return new


def _name(term: "Term") -> str:
    """The name of a Bambi term in the PyMC model."""
    return term.alias or term.name
