"""Bambi's graph centres the predictors, so its intercept is not the one that Bambi reports."""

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
    """The PyMC model behind `model`. In a copy of Bambi's, "Intercept" means what it does in Bambi's output.

    The free variable becomes "Intercept_centered", and its tag `reported_as` names the Deterministic.
    """
    if not is_bambi(model):
        return as_pymc_model(model)
    built = built_bambi(model)
    backend = built.backend
    centred = [c for c in backend.distributional_components.values() if c.design_matrix_without_intercept is not None]
    names = [_name(component.component.intercept_term) for component in centred]
    new, copies = copy_without(backend.model, [], renamed={name: f"{name}_centered" for name in names})
    new.free_RVs.sort(key=[copies[rv] for rv in free_variables(built)].index)
    for name, width in automatic_priors(built).items():
        copies[backend.model[name]].tag.replacing_width = width
    for name, component in zip(names, centred):
        free = new[f"{name}_centered"]
        slopes = [new[_name(term)] for term in component.component.common_terms.values()]
        slopes = pt.concatenate([pt.atleast_Nd(slope, n=free.ndim + 1) for slope in slopes])
        shift = pt.dot(component.design_matrix_without_intercept.mean(axis=0), slopes)
        pm.Deterministic(name, free - shift, model=new, dims=new.named_vars_to_dims.get(free.name))
        free.tag.reported_as = name
    return new


def _name(term: "Term") -> str:
    return term.alias or term.name
