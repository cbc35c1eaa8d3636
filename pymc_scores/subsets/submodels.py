"""Build a sub-model from a variable selection as a PyMC model of its own, which the user can sample or compare.

A term is a set of coefficients, and a sub-model fixes some terms at zero. Suppose that `beta` has three elements, and
that the second is dropped. The new model then has a free variable `beta_kept`, with the priors of the other two, and
`beta` becomes the Deterministic [beta_kept[0], 0, beta_kept[1]]. An element is named by its variable and its position
in the flattened variable, as in ("beta", 1).
"""

from collections.abc import Iterable
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.xtensor import as_xtensor

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.losses import has_scores
from pymc_scores.estimation.sampling import calibrate_on_use
from pymc_scores.graph.copies import copy_without
from pymc_scores.graph.distributions import lowered
from pymc_scores.graph.families import parameters, unwrap
from pymc_scores.graph.intercepts import with_own_intercepts
from pymc_scores.graph.model import Model
from pymc_scores.subsets.terms import Element, SearchedTerms, shapes_of


class SubModels:
    """A function from a boolean vector, which says which terms to include, to a new PyMC model with only those.

    It holds a copy of the model, so later changes to the user's model do not affect it. For a Bambi model, that is
    a copy of its PyMC model with the intercept that Bambi reports. `terms.elements` lists the elements of each term.
    """

    def __init__(self, model: Model, terms: SearchedTerms) -> None:
        self._model, _ = copy_without(with_own_intercepts(model), [])
        self._terms = terms

    def __call__(self, mask: np.ndarray) -> pm.Model:
        dropped = []
        for elements, is_included in zip(self._terms.elements, mask):
            if not is_included:
                dropped += elements
        new = _without(self._model, dropped, self._terms.constants)
        if has_scores(new):  # A ScorePotential needs a hook in its model before that can be sampled.
            calibrate_on_use(new)
        return new

    # A PyMC model may hold functions that only cloudpickle can store.
    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


def _without(model: BaseModel, dropped: Iterable[Element], constants: dict[str, dict[Element, float]]) -> pm.Model:
    """A copy of the model with the `dropped` elements fixed at zero.

    A formula without an intercept, such as `y ~ 0 + group`, may still span a constant, and every sub-model keeps that.
    `constants` maps the name of each such intercept to the weights, by element, with which the elements' columns add up
    to a column of ones. A dropped element among those is set to its weight times a new intercept, with a flat prior.
    """
    shapes = shapes_of(model)
    dropped_places: dict[str, list[int]] = {}
    for name, i in dropped:
        dropped_places.setdefault(name, []).append(i)
    new_variables: dict[str, Variable] = {}
    stand_ins: dict[str, Variable] = {}

    def stand_in(rv: Variable) -> Variable:
        """The expression that takes the place of a variable with dropped elements. It notes any new free variables."""
        shape = shapes[rv.name]
        size = np.prod(shape, dtype=int)
        places = dropped_places[rv.name]
        flat = pt.zeros(size)
        kept = np.delete(np.arange(size), places)
        if len(kept):
            kept_part = _part_of(rv, shape, kept)
            new_variables[f"{rv.name}_kept"] = kept_part
            flat = flat[kept].set(kept_part)
        for name, weights in constants.items():
            shares = np.zeros(size)
            shares[places] = [weights.get((rv.name, i), 0) for i in places]
            if shares.any():
                intercept = new_variables.setdefault(name, pm.Flat.dist())
                flat += shares * intercept
        shaped = pt.specify_shape(flat.reshape(shape), shape).astype(rv.dtype).copy()
        stand_ins[rv.name] = _with_dims_of(rv, shaped)
        return stand_ins[rv.name]

    new, _ = copy_without(model, [model[name] for name in dropped_places], stand_in=stand_in)
    for name, rv in new_variables.items():
        new.register_rv(rv, name)
    for name, expression in stand_ins.items():
        pm.Deterministic(name, expression, model=new, dims=model.named_vars_to_dims.get(name))
    return new


def _part_of(rv: Variable, shape: tuple[int, ...], places: np.ndarray) -> Variable:
    """A new random vector for the elements at these places of the flattened variable, with the priors they had."""
    dist = unwrap(lowered(rv))  # This is the bare distribution, without named dimensions or wrappers of its shape.
    if not isinstance(dist.owner.op, RandomVariable) or dist.owner.op.ndim_supp:
        raise ScoreError(f"The prior of '{rv.name}' ties its elements together. Give them independent priors.")
    # The same distribution is applied to the parameters at those places. Its node's first output is the next `rng`.
    inputs = [pt.broadcast_to(v, shape).ravel()[places] for v in parameters(dist)]
    rng = pytensor.shared(np.random.default_rng(0))
    size = (len(places),)
    _, part = dist.owner.op.make_node(rng, size, *inputs).outputs
    return part


def _with_dims_of(rv: Any, tensor: Variable) -> Variable:
    """The tensor with the named dimensions of `rv`, if that is a variable from `pymc.dims`."""
    return as_xtensor(tensor, dims=rv.dims) if hasattr(rv.type, "dims") else tensor
