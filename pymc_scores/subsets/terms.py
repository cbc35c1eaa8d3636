"""The terms of a model: sets of its coefficients, which a sub-model fixes at zero."""

import copy
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor
from pandas.api.types import is_list_like
from pymc.model.core import BaseModel
from pytensor.graph.basic import Variable

from pymc_scores.errors import ScoreError
from pymc_scores.graph.distributions import as_tensors
from pymc_scores.graph.model import Model, as_pymc_model, is_bambi, layout_of
from pymc_scores.results.text import listed

if TYPE_CHECKING:
    import bambi

MAX_TERMS = 500
SPANNED = 1e-9  # the largest residual, or coefficient, that is only rounding when a constant is fitted to the columns
# These rewrites find a variable's shape without drawing from it, which a flat prior cannot do.
SHAPES_ONLY = pytensor.compile.mode.Mode(linker="py", optimizer="fast_compile").including("ShapeOpt", "infer_shape")

type TermsLike = str | Variable | Sequence[str | Variable] | Mapping[Hashable, Any] | None
type Element = tuple[str, int]  # a variable's name, and a place in it when it is flattened


@dataclass(frozen=True)
class SearchedTerms:
    """The terms that are searched."""

    labels: list[str]
    elements: list[list[Element]]
    needs: np.ndarray  # whether the term of each row may enter only beside that of each column
    kept: list[Element]  # of the terms that are in every sub-model
    # A formula without an intercept may span a constant all the same. Each entry has the coefficients that give it.
    constants: dict[str, dict[Element, float]]
    names: dict[Element, str]  # of every element of the model's variables, as ArviZ labels them
    notes: list[str]

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for own in self.elements for name, _ in own))


@dataclass(frozen=True)
class Term:
    elements: list[Element]
    factors: frozenset[str]  # a main effect has one, and an interaction several
    predictor: str  # the linear predictor that it belongs to, such as that of the mean or of the scale


def uncentred(model: Model) -> Model:
    """A Bambi model with the intercept that Bambi reports, and not the one of its centred predictors."""
    if model is None or not is_bambi(model):
        return as_pymc_model(model)
    model = copy.copy(model)
    model.center_predictors = False
    model.build()
    return model


def read_terms(model: Model, terms: TermsLike, keep: str | Iterable[str], heredity: bool) -> SearchedTerms:
    variables = _Variables(as_pymc_model(model))
    is_formula = model is not None and is_bambi(model)
    asked, others = _of_formula(model, terms, variables) if is_formula else _of_variables(terms, variables)
    if len(asked) > MAX_TERMS:
        raise ScoreError(
            f"There are {len(asked):,} terms, and the limit is {MAX_TERMS}. Screen them first, or join some in a dict."
        )
    every = others | asked
    needed = {label: _main_effects(term, every, is_formula) if heredity else set() for label, term in every.items()}
    kept = {*_among(keep, every if is_formula else asked, "keep"), *(label for label in others if label not in asked)}
    held = [label for label in asked if label not in kept and any(label in needed[other] for other in kept)]
    labels = [label for label in asked if label not in kept and label not in held]

    notes = []
    if held:
        notes.append(f"Every sub-model has {listed(held)}, for the sake of an interaction that is in all of them.")
    if held and not labels:
        raise ScoreError(f"{notes[0]} So no term is left. Search that interaction too, or pass heredity=False.")
    elements = [element for term in asked.values() for element in term.elements]
    if not labels or len(set(elements)) < len(elements) or not all(term.elements for term in asked.values()):
        raise ScoreError("A search needs one term or more that is not kept, and each with coefficients of its own.")
    declared = every if is_formula else asked
    return SearchedTerms(
        labels=labels,
        elements=[asked[label].elements for label in labels],
        needs=np.array([[other in needed[label] for other in labels] for label in labels]),
        kept=[element for label, term in declared.items() if label not in labels for element in term.elements],
        constants=_spanned_constants(model, variables) if is_formula else {},
        names=variables.names,
        notes=notes,
    )


class _Variables:
    """The free variables of a model, and their elements, by name."""

    def __init__(self, model: BaseModel) -> None:
        shapes = shapes_of(model)
        self.names: dict[Element, str] = {}
        self.whole: dict[str, list[Element]] = {}
        for rv in model.free_RVs:
            layout = layout_of(model, rv.name, shapes[rv.name])
            self.whole[rv.name] = [(rv.name, i) for i in range(layout.size)]
            for element, index in zip(self.whole[rv.name], product(*map(layout.get_index, layout.dims))):
                self.names[element] = f"{rv.name}[{', '.join(map(str, index))}]" if index else rv.name
        self.sum_to_zero = {rv.name for rv in model.free_RVs if sums_to_zero(model, rv)}
        self._parts = self.whole | {label: [element] for element, label in self.names.items()}

    def elements_of(self, given: Any) -> list[Element]:
        if is_list_like(given) and not isinstance(given, Variable):
            return [element for one in given for element in self.elements_of(one)]
        name = getattr(given, "name", given)
        if name not in self._parts:
            raise ScoreError(
                f"{name!r} is no free variable of the model, and no element of one. Its variables are "
                f"{listed(list(self.whole), 20)}."
            )
        return self._parts[name]


def sums_to_zero(model: BaseModel, rv: Variable) -> bool:
    return getattr(model.rvs_to_transforms[rv], "name", "") == "zerosum"


def shapes_of(model: BaseModel) -> dict[str, tuple[int, ...]]:
    """The shape of each free variable on its own scale."""
    shapes = pytensor.function([], [own.shape for own in as_tensors(model.free_RVs)], mode=SHAPES_ONLY)()
    return {rv.name: tuple(map(int, shape)) for rv, shape in zip(model.free_RVs, shapes)}


def _of_formula(model: "bambi.Model", given: TermsLike, variables: _Variables) -> tuple[dict[str, Term], ...]:
    """The terms that were asked for, and all the common terms of the model's formulas."""
    every = {}
    for parameter, formula in model.conditional_parameters.items():
        for term in formula.common_terms.values():
            label = term.alias or term.name
            factors = frozenset(component.name for component in term.term.components)
            every[label] = Term(variables.elements_of(label), factors, parameter)
    if given is None:
        return every, every
    if not isinstance(given, Mapping):
        return {label: every[label] for label in _among(given, every, "terms")}, every

    # A label that joins several terms of the formula has the factors of them all.
    asked = {}
    for label, part in given.items():
        elements = variables.elements_of(part)
        joined = [term for term in every.values() if set(term.elements) & set(elements)]
        factors = frozenset().union(*(term.factors for term in joined)) or frozenset([str(label)])
        asked[str(label)] = Term(elements, factors, joined[0].predictor if joined else "")
    taken = {element for term in asked.values() for element in term.elements}
    return asked, {label: term for label, term in every.items() if taken.isdisjoint(term.elements)}


def _of_variables(given: TermsLike, variables: _Variables) -> tuple[dict[str, Term], ...]:
    """The terms that were asked for, and the others that the names show. Only names tell of a PyMC model's terms."""
    if given is None:
        raise ScoreError(f"Name the coefficients with terms=. The variables are {listed(list(variables.whole), 20)}.")
    found: dict[str, list[Element]] = {}
    if isinstance(given, Mapping):
        found = {str(label): variables.elements_of(part) for label, part in given.items()}
    else:
        for element in variables.elements_of(given):
            # Elements that sum to zero cannot be dropped one at a time.
            label = element[0] if element[0] in variables.sum_to_zero else variables.names[element]
            found.setdefault(label, []).append(element)

    taken = {element for own in found.values() for element in own}
    rest = {}
    for name, elements in variables.whole.items():
        if taken.isdisjoint(elements):
            rest[name] = elements
        else:
            rest |= {variables.names[element]: [element] for element in elements if element not in taken}
    return tuple({label: _from_name(label, own) for label, own in part.items()} for part in (found, rest))


def _from_name(label: str, elements: list[Element]) -> Term:
    """An interaction is written a:b. A colon within parentheses belongs to a call."""
    factors = frozenset(re.split(r":(?![^(]*\))", _short(label)))
    return Term(elements, factors, predictor=elements[0][0] if elements else "")


def _main_effects(term: Term, every: dict[str, Term], is_formula: bool) -> set[str]:
    """The terms whose factors are some of this one's.

    In PyMC they may lie in another variable, if its own lacks them.
    """
    if len(term.factors) == 1:
        return set()
    lower = {label: other for label, other in every.items() if other.factors < term.factors}
    beside = {label for label, other in lower.items() if other.predictor == term.predictor}
    if is_formula:
        return beside
    found = {lower[label].factors for label in beside}
    return beside | {label for label, other in lower.items() if other.factors not in found}


def _spanned_constants(model: "bambi.Model", variables: _Variables) -> dict[str, dict[Element, float]]:
    """For each formula without an intercept, the coefficients that give a constant, as cell means do."""
    constants = {}
    for formula in model.conditional_parameters.values():
        terms = list(formula.common_terms.values())
        if formula.intercept_term is not None or not terms:
            continue
        blocks = [np.reshape(term.data, (len(term.data), -1)).astype(float) for term in terms]
        X = np.hstack(blocks)
        sizes = np.abs(X).max(axis=0).clip(np.finfo(float).tiny)
        weights = np.linalg.lstsq(X / sizes, np.ones(len(X)))[0]
        if np.abs(X / sizes @ weights - 1).max() > SPANNED:
            continue
        weights = np.where(np.abs(weights) > SPANNED, weights / sizes, 0)
        # A categorical response has a set of coefficients for each category.
        elements = [variables.elements_of(term.alias or term.name) for term in terms]
        count = len(elements[0]) // blocks[0].shape[1]
        name = f"{terms[0].prefix}_Intercept" if terms[0].prefix else "Intercept"
        for k in range(count):
            own = [element for whole in elements for element in whole[k::count]]
            constants[name if count == 1 else f"{name}_{k}"] = {e: w for e, w in zip(own, weights) if w}
    return constants


def _short(label: str) -> str:
    found = re.fullmatch(r"[\w:]+\[(.*)\]", label)
    return found[1] if found else label


def _among(given: Any, labels: Iterable[str], argument: str) -> list[str]:
    """An element may be named in full, or by its coordinate alone."""
    known = {_short(label): label for label in labels} | {label: label for label in labels}
    several = given if is_list_like(given) and not isinstance(given, Variable) else [given]
    names = [str(getattr(one, "name", one)) for one in several]
    unknown = [name for name in names if name not in known]
    if unknown:
        raise ScoreError(f"{argument}= names {unknown}, but the terms are {listed(list(labels), 40)}.")
    return [known[name] for name in names]
