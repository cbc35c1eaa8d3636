"""Work out the terms of a variable selection from the user's `terms=` and `keep=` arguments.

A term is a set of coefficients that are dropped together, by fixing them at zero: one slope, say, or all the contrasts
of a factor. Each coefficient is an element of a free variable. A Bambi model has its terms in its formula. For a PyMC
model the user names variables or elements, and the names alone show the interactions, as in "beta[age:sex]".

A term is either searched, so that some sub-models lack it, or kept in all of them. Under the rule of heredity, an
interaction such as a:b may enter only beside its main effects a and b. So keeping an interaction keeps those too.
"""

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

MAX_TERMS = 500  # A search over more terms than this is refused.
SPANNED = 1e-9  # When a constant is regressed on a formula's columns, a smaller residual or coefficient is rounding.
MOST_VARIABLES_NAMED = 20  # The most variables that an error message lists.
MOST_TERMS_NAMED = 40  # The most terms that an error message lists.
# These rewrites find a variable's shape without drawing from it, which a flat prior cannot do.
SHAPES_ONLY = pytensor.compile.mode.Mode(linker="py", optimizer="fast_compile").including("ShapeOpt", "infer_shape")

type TermsLike = str | Variable | Sequence[str | Variable] | Mapping[Hashable, Any] | None
type Element = tuple[str, int]  # A variable's name, and a position in the flattened variable.


@dataclass(frozen=True)
class SearchedTerms:
    """The terms that are searched, and what else a search must know of the model's coefficients."""

    labels: list[str]
    elements: list[list[Element]]  # The coefficients of each term.
    needs: np.ndarray  # needs[i, j] says whether term i may enter only beside term j.
    kept: list[Element]  # The coefficients of the terms that are in every sub-model.
    # A formula without an intercept may span a constant all the same. This maps a name for each such constant to the
    # values of the coefficients that produce it.
    constants: dict[str, dict[Element, float]]
    names: dict[Element, str]  # The label that ArviZ gives to each element of the model's free variables.
    notes: list[str]  # Sentences for the user.

    @property
    def variables(self) -> list[str]:
        """The names of the variables to which the searched coefficients belong."""
        return list(dict.fromkeys(name for own in self.elements for name, _ in own))


@dataclass(frozen=True)
class Term:
    """One term, with what heredity needs to know of it."""

    elements: list[Element]
    factors: frozenset[str]  # {"a"} for the main effect a, and {"a", "b"} for the interaction a:b.
    predictor: str  # In Bambi, the parameter whose formula has the term, such as "mu". In PyMC, its variable.


def uncentred(model: Model) -> Model:
    """A copy of a Bambi model that does not centre its predictors. Any other model is returned as a PyMC model.

    Without the centring, the model's free intercept is the same one that Bambi reports.
    """
    if model is None or not is_bambi(model):
        return as_pymc_model(model)
    model = copy.copy(model)
    model.center_predictors = False
    model.build()
    return model


def read_terms(model: Model, terms: TermsLike, keep: str | Iterable[str], heredity: bool) -> SearchedTerms:
    """The terms to search, from the arguments of `search`. Raises ScoreError if they overlap, or if none is left."""
    variables = _Variables(as_pymc_model(model))
    is_formula = model is not None and is_bambi(model)
    asked, others = _of_formula(model, terms, variables) if is_formula else _of_variables(terms, variables)
    if len(asked) > MAX_TERMS:
        raise ScoreError(
            f"There are {len(asked):,} terms, and the limit is {MAX_TERMS}. Screen them first, or join some in a dict."
        )
    every = others | asked
    needed = {label: _main_effects(term, every, is_formula) if heredity else set() for label, term in every.items()}
    # A formula declares all its terms. In a PyMC model, only those that the user named are known to be terms.
    declared = every if is_formula else asked
    not_asked = {label for label in others if label not in asked}
    kept = not_asked.union(_among(keep, declared, argument="keep"))
    needed_by_kept = {label for other in kept for label in needed[other]}
    # The user asked to search these terms, but they cannot be dropped, since a kept interaction needs them.
    held = [label for label in asked if label not in kept and label in needed_by_kept]
    labels = [label for label in asked if label not in kept and label not in held]  # These are searched.

    notes = []
    if held:
        notes.append(f"Every sub-model has {listed(held)}, for the sake of an interaction that is in all of them.")
    if held and not labels:
        raise ScoreError(f"{notes[0]} So no term is left. Search that interaction too, or pass heredity=False.")
    elements = [element for term in asked.values() for element in term.elements]
    terms_overlap = len(set(elements)) < len(elements)
    if not labels or terms_overlap or not all(term.elements for term in asked.values()):
        raise ScoreError("A search needs one term or more that is not kept, and each with coefficients of its own.")
    unsearched = [term for label, term in declared.items() if label not in labels]
    return SearchedTerms(
        labels=labels,
        elements=[asked[label].elements for label in labels],
        needs=np.array([[other in needed[label] for other in labels] for label in labels]),
        kept=[element for term in unsearched for element in term.elements],
        constants=_spanned_constants(model, variables) if is_formula else {},
        names=variables.names,
        notes=notes,
    )


class _Variables:
    """The free variables of a model, and their elements, by name."""

    def __init__(self, model: BaseModel) -> None:
        shapes = shapes_of(model)
        self.names: dict[Element, str] = {}  # The label of each element, such as "beta[age]".
        self.whole: dict[str, list[Element]] = {}  # All the elements of each variable.
        for rv in model.free_RVs:
            layout = layout_of(model, rv.name, shapes[rv.name])
            self.whole[rv.name] = [(rv.name, i) for i in range(layout.size)]
            coords = [layout.get_index(dim) for dim in layout.dims]
            for element, index in zip(self.whole[rv.name], product(*coords)):
                self.names[element] = f"{rv.name}[{', '.join(map(str, index))}]" if index else rv.name
        self.sum_to_zero = {rv.name for rv in model.free_RVs if sums_to_zero(model, rv)}
        self._parts = self.whole | {label: [element] for element, label in self.names.items()}

    def elements_of(self, given: Any) -> list[Element]:
        """The elements that the user means by a variable, a variable's name, an element's label, or a list of those."""
        if is_list_like(given) and not isinstance(given, Variable):
            return [element for one in given for element in self.elements_of(one)]
        name = getattr(given, "name", given)
        if name not in self._parts:
            raise ScoreError(
                f"{name!r} is no free variable of the model, and no element of one. Its variables are "
                f"{listed(list(self.whole), MOST_VARIABLES_NAMED)}."
            )
        return self._parts[name]


def sums_to_zero(model: BaseModel, rv: Variable) -> bool:
    """Whether the variable's elements are constrained to sum to zero, as those of a ZeroSumNormal are."""
    return getattr(model.rvs_to_transforms[rv], "name", "") == "zerosum"


def shapes_of(model: BaseModel) -> dict[str, tuple[int, ...]]:
    """The shape of each free variable on its own scale."""
    shapes = pytensor.function([], [own.shape for own in as_tensors(model.free_RVs)], mode=SHAPES_ONLY)()
    return {rv.name: tuple(map(int, shape)) for rv, shape in zip(model.free_RVs, shapes)}


def _of_formula(model: "bambi.Model", given: TermsLike, variables: _Variables) -> tuple[dict[str, Term], ...]:
    """Two dicts of a Bambi model's terms by label: those that the user asked for, and the formulas' own common terms.

    If the user gave a dict, the second leaves out each term that shares a coefficient with the first.
    """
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

    # A label in the user's dict may join several terms of the formula, and then has the factors of them all.
    asked = {}
    for label, part in given.items():
        elements = variables.elements_of(part)
        joined = [term for term in every.values() if set(term.elements) & set(elements)]
        factors = frozenset().union(*(term.factors for term in joined)) or frozenset([str(label)])
        asked[str(label)] = Term(elements, factors, joined[0].predictor if joined else "")
    taken = {element for term in asked.values() for element in term.elements}
    return asked, {label: term for label, term in every.items() if taken.isdisjoint(term.elements)}


def _of_variables(given: TermsLike, variables: _Variables) -> tuple[dict[str, Term], ...]:
    """Two dicts of a PyMC model's terms by label: those that the user asked for, and all the remaining coefficients.

    Heredity needs the second, since a coefficient that is not searched may be an interaction of some that are.
    """
    if given is None:
        names = listed(list(variables.whole), MOST_VARIABLES_NAMED)
        raise ScoreError(f"Name the coefficients with terms=. The variables are {names}.")
    found: dict[str, list[Element]] = {}
    if isinstance(given, Mapping):
        found = {str(label): variables.elements_of(part) for label, part in given.items()}
    else:
        for element in variables.elements_of(given):
            # Elements that sum to zero cannot be dropped one at a time.
            name, _ = element
            label = name if name in variables.sum_to_zero else variables.names[element]
            found.setdefault(label, []).append(element)

    taken = {element for own in found.values() for element in own}
    rest = {}
    for name, elements in variables.whole.items():
        if taken.isdisjoint(elements):
            rest[name] = elements
        else:
            rest |= {variables.names[element]: [element] for element in elements if element not in taken}
    asked = {label: _from_name(label, elements) for label, elements in found.items()}
    others = {label: _from_name(label, elements) for label, elements in rest.items()}
    return asked, others


def _from_name(label: str, elements: list[Element]) -> Term:
    """The term with this label, whose factors are the parts between colons, as in "a:b" or "beta[a:b]"."""
    # A colon within parentheses belongs to a function call, and does not split the label.
    factors = frozenset(re.split(r":(?![^(]*\))", _short(label)))
    return Term(elements, factors, predictor=elements[0][0] if elements else "")


def _main_effects(term: Term, every: dict[str, Term], is_formula: bool) -> set[str]:
    """The labels of the terms that heredity requires beside this one: those with only some of its factors.

    They are sought in the same linear predictor. In a PyMC model, one that the term's own variable lacks may lie in
    another variable.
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
    """For each formula that has no intercept but whose columns span a constant, the coefficients that produce it.

    In `y ~ 0 + group`, for example, a coefficient of 1 for every level gives the constant 1.
    """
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
        # A categorical response has a set of coefficients for each category, and so a constant for each. The category
        # is the last axis of a term's variable, so it varies fastest among the elements.
        elements = [variables.elements_of(term.alias or term.name) for term in terms]
        n_categories = len(elements[0]) // blocks[0].shape[1]
        # Bambi's `prefix` is empty in the main formula. In any other it is the parameter's name, such as "sigma".
        name = f"{terms[0].prefix}_Intercept" if terms[0].prefix else "Intercept"
        for k in range(n_categories):
            of_category = [element for of_term in elements for element in of_term[k::n_categories]]
            label = name if n_categories == 1 else f"{name}_{k}"
            constants[label] = {element: weight for element, weight in zip(of_category, weights) if weight != 0}
    return constants


def _short(label: str) -> str:
    """The part of a label inside its brackets, such as "age" for "beta[age]", or else the whole label."""
    found = re.fullmatch(r"[\w:]+\[(.*)\]", label)
    return found[1] if found else label


def _among(given: Any, labels: Iterable[str], argument: str) -> list[str]:
    """The labels that the user means by `given`, in full or by the part in brackets alone.

    An unknown name raises a ScoreError that mentions the `argument` in which it was given.
    """
    known = {_short(label): label for label in labels} | {label: label for label in labels}
    several = given if is_list_like(given) and not isinstance(given, Variable) else [given]
    names = [str(getattr(one, "name", one)) for one in several]
    unknown = [name for name in names if name not in known]
    if unknown:
        raise ScoreError(f"{argument}= names {unknown}, but the terms are {listed(list(labels), MOST_TERMS_NAMED)}.")
    return [known[name] for name in names]
