"""The terms of a model: sets of its coefficients, which a sub-model fixes at zero."""

import copy
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pandas.api.types import is_list_like
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_scores.errors import ScoreError
from pymc_scores.graph.copies import copy_without
from pymc_scores.graph.families import parameters
from pymc_scores.graph.model import Model, as_pymc_model, is_bambi, layout_of
from pymc_scores.results.text import listed

MAX_TERMS = 500

type TermsLike = str | Variable | Sequence[str | Variable] | Mapping[Hashable, Any] | None
type Element = tuple[str, int]  # a variable's name, and a place in it when it is flattened


@dataclass(frozen=True)
class Terms:
    labels: list[str]
    elements: list[list[Element]]
    needs: np.ndarray  # whether the term of each row may enter only beside that of each column
    names: dict[Element, str]  # of every element of the model's variables, as ArviZ labels them

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for own in self.elements for name, _ in own))


def uncentred(model: Model) -> Model:
    """A Bambi model with the intercept that Bambi reports, and not the one of its centred predictors."""
    if model is None or not is_bambi(model):
        return as_pymc_model(model)
    model = copy.copy(model)
    model.center_predictors = False
    model.build()
    return model


def read_terms(model: Model, terms: TermsLike, keep: str | Iterable[str], heredity: bool) -> Terms:
    graph = as_pymc_model(model)
    shapes = {name.removesuffix("__"): shape for name, shape in graph.eval_rv_shapes().items()}
    names, parts = dict[Element, str](), dict[str, list[Element]]()
    for rv in graph.free_RVs:
        layout = layout_of(graph, rv.name, shapes[rv.name])
        for i, index in enumerate(product(*(layout.get_index(dim) for dim in layout.dims))):
            names[rv.name, i] = rv.name + f"[{', '.join(map(str, index))}]" * bool(index)
            parts.setdefault(rv.name, []).append((rv.name, i))
    parts |= {label: [element] for element, label in names.items()}

    def elements_of(given: Any) -> list[Element]:
        if is_list_like(given) and not isinstance(given, Variable):
            return [element for one in given for element in elements_of(one)]
        if (name := getattr(given, "name", given)) not in parts:
            known = listed([rv.name for rv in graph.free_RVs], 20)
            raise ScoreError(
                f"{name!r} is no free variable of the model, and no element of one. Its variables are {known}."
            )
        return parts[name]

    if isinstance(terms, Mapping):
        found = {str(label): elements_of(part) for label, part in terms.items()}
    elif model is not None and is_bambi(model):
        common = (term for own in model.conditional_parameters.values() for term in own.common_terms.values())
        found = {term.alias or term.name: elements_of(term.alias or term.name) for term in common}
        found = found if terms is None else {label: found[label] for label in _among(terms, found, "terms")}
    elif terms is None:
        raise ScoreError(
            f"Name the coefficients with terms=. The variables are {listed([v.name for v in graph.free_RVs], 20)}."
        )
    else:
        found = {names[element]: [element] for element in elements_of(terms)}
    if len(found) > MAX_TERMS:
        raise ScoreError(
            f"There are {len(found):,} terms, and the limit is {MAX_TERMS}. Screen them first, or join some in a dict."
        )
    kept, factors = _among(keep, found, "keep"), {label: _factors(label) if heredity else {label} for label in found}
    labels = [a for a in found if not any(a == b or factors[a] < factors[b] for b in kept)]
    elements = [element for own in found.values() for element in own]
    if not labels or len(set(elements)) < len(elements) or not all(found.values()):
        raise ScoreError("A search needs one term or more that is not kept, and each with coefficients of its own.")
    needs = np.array([[factors[b] < factors[a] for b in labels] for a in labels])
    return Terms(labels, [found[label] for label in labels], needs, names)


def _short(label: str) -> str:
    return found[1] if (found := re.fullmatch(r"[\w:]+\[(.*)\]", label)) else label


def _among(given: Any, labels: Iterable[str], argument: str) -> list[str]:
    """An element may be named in full, or by its coordinate alone."""
    known = {_short(label): label for label in labels} | {label: label for label in labels}
    names = [
        str(getattr(one, "name", one))
        for one in (given if is_list_like(given) and not isinstance(given, Variable) else [given])
    ]
    if unknown := [name for name in names if name not in known]:
        raise ScoreError(f"{argument}= names {unknown}, but the terms are {listed(list(labels), 40)}.")
    return [known[name] for name in names]


def _factors(label: str) -> set[str]:
    """An interaction is written a:b. A colon within parentheses belongs to a call."""
    return set(re.split(r":(?![^(]*\))", _short(label)))


def submodel(model: BaseModel, dropped: Iterable[Element]) -> pm.Model:
    """A copy with these coefficients at zero. What is left of a variable keeps its prior, as "<name>_kept"."""
    shapes, places, rest = model.eval_rv_shapes(), dict[str, list[int]](), dict[str, tuple[Variable | None, Variable]]()
    for name, i in dropped:
        places.setdefault(name, []).append(i)

    def stand_in(rv: Variable) -> Variable:
        shape = shapes[rv.name]
        kept, whole, part = (
            np.delete(np.arange(np.prod(shape, dtype=int)), places[rv.name]),
            pt.zeros(np.prod(shape, dtype=int)),
            None,
        )
        if len(kept):
            if not isinstance(rv.owner.op, RandomVariable) or rv.owner.op.ndim_supp:
                raise ScoreError(f"The prior of '{rv.name}' ties its elements together. Give them independent priors.")
            inputs = (pt.broadcast_to(v, shape).ravel()[kept] for v in parameters(rv))
            part = rv.owner.op.make_node(pytensor.shared(np.random.default_rng(0)), (len(kept),), *inputs).outputs[1]
            whole = whole[kept].set(part)
        rest[rv.name] = part, pt.specify_shape(whole.reshape(shape), shape).astype(rv.dtype).copy()
        return rest[rv.name][1]

    new, _ = copy_without(model, [model[name] for name in places], stand_in=stand_in)
    for name, (part, whole) in rest.items():
        if part is not None:
            new.register_rv(part, f"{name}_kept")
        pm.Deterministic(name, whole, model=new, dims=model.named_vars_to_dims.get(name))
    return new
