"""Sub-models as PyMC models of their own."""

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
    """From a mask of terms to a copy of the model, as it stood at the search, that has only those."""

    def __init__(self, model: Model, terms: SearchedTerms) -> None:
        self._model, _ = copy_without(with_own_intercepts(model), [])
        self._terms = terms

    def __call__(self, mask: np.ndarray) -> pm.Model:
        dropped = [element for own, is_in in zip(self._terms.elements, mask) if not is_in for element in own]
        new = _without(self._model, dropped, self._terms.constants)
        if has_scores(new):
            calibrate_on_use(new)
        return new

    # A PyMC model may hold functions that only cloudpickle can store.
    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


def _without(model: BaseModel, dropped: Iterable[Element], constants: dict[str, dict[Element, float]]) -> pm.Model:
    """A copy with these coefficients at zero, but for a constant that they span, which gets a flat prior.

    What is left of a variable keeps its prior, as "<name>_kept".
    """
    shapes = shapes_of(model)
    places: dict[str, list[int]] = {}
    for name, i in dropped:
        places.setdefault(name, []).append(i)
    added: dict[str, Variable] = {}
    stand_ins: dict[str, Variable] = {}

    def stand_in(rv: Variable) -> Variable:
        shape = shapes[rv.name]
        size = np.prod(shape, dtype=int)
        whole = pt.zeros(size)
        kept = np.delete(np.arange(size), places[rv.name])
        if len(kept):
            added[f"{rv.name}_kept"] = _part_of(rv, shape, kept)
            whole = whole[kept].set(added[f"{rv.name}_kept"])
        for name, weights in constants.items():
            shares = np.zeros(size)
            shares[places[rv.name]] = [weights.get((rv.name, i), 0) for i in places[rv.name]]
            if shares.any():
                whole += shares * added.setdefault(name, pm.Flat.dist())
        stand_ins[rv.name] = _like(rv, pt.specify_shape(whole.reshape(shape), shape).astype(rv.dtype).copy())
        return stand_ins[rv.name]

    new, _ = copy_without(model, [model[name] for name in places], stand_in=stand_in)
    for name, rv in added.items():
        new.register_rv(rv, name)
    for name, whole in stand_ins.items():
        pm.Deterministic(name, whole, model=new, dims=model.named_vars_to_dims.get(name))
    return new


def _part_of(rv: Variable, shape: tuple[int, ...], places: np.ndarray) -> Variable:
    """Some elements of a variable, with the priors that they had."""
    dist = unwrap(lowered(rv))
    if not isinstance(dist.owner.op, RandomVariable) or dist.owner.op.ndim_supp:
        raise ScoreError(f"The prior of '{rv.name}' ties its elements together. Give them independent priors.")
    inputs = [pt.broadcast_to(v, shape).ravel()[places] for v in parameters(dist)]
    return dist.owner.op.make_node(pytensor.shared(np.random.default_rng(0)), (len(places),), *inputs).outputs[1]


def _like(rv: Any, tensor: Variable) -> Variable:
    return as_xtensor(tensor, dims=rv.dims) if hasattr(rv.type, "dims") else tensor
