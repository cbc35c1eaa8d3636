"""Reading the data that a symbolic score is taken at, and their sample space."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.audit import on_scale
from pymc_scores.estimation.conditionals import require_unchanged
from pymc_scores.graph.families import Space, narrowest, parse_support, support_of
from pymc_scores.graph.probing import concrete
from pymc_scores.rules import Brier, DerivativeRule, Log, Rule
from pymc_scores.validation import as_numbers


def read_support(name: str, rv: Variable | None, given: Any, states: np.ndarray | None) -> tuple[Space, bool]:
    """The sample space, and whether the density is hand-written, so that no table vouches for it."""
    own = Space(declared=False) if rv is None else support_of(rv, name)
    stated = [] if given is None else [parse_support(given)]
    if states is not None:
        if stated and not (stated[0].discrete and stated[0].contains(states).all()):
            raise ScoreError(f"The states of '{name}' do not lie in its support, {stated[0]}. Drop support=.")
        stated = [Space("counts", float(states[0]), float(states[-1]))]
    if not stated:
        return replace(own, lower=_collapsed(own.lower), upper=_collapsed(own.upper)), not own.declared
    if rv is not None and own.discrete != stated[0].discrete:
        kind = "discrete" if own.discrete else "continuous"
        raise ScoreError(f"'{name}' has a {kind} distribution, which cannot be scored on {stated[0]}.")
    space = narrowest([own, *stated]) if own.declared else stated[0]
    kind = "circular" if stated[0].kind == "circular" and not np.isfinite(space.lower).any() else space.kind
    lower, upper = _collapsed(space.lower), _collapsed(space.upper)
    return Space(kind, lower, upper, own.obstacle, sources=own.sources), not own.declared


def as_outcomes(
    name: str, value: Any, support: Space, states: np.ndarray | None
) -> tuple[TensorVariable, np.ndarray | None]:
    """The data as a variable, in double precision or as integers, and their values if they have any yet."""
    whole = support.discrete and (states is None or states.dtype.kind == "i")
    dtype = "int64" if whole else "float64"
    if isinstance(value, Variable):
        variable = pt.as_tensor(value, allow_xtensor_conversion=True)
        data = concrete(variable)
        data = None if data is None else as_numbers(data, f"'{name}'")
    else:
        data = as_numbers(value, f"'{name}'")
        variable = pt.constant(data)
    if whole and data is not None and (data % 1 != 0).any():
        raise _outside(name, data, data % 1 == 0, str(support))
    if whole and isinstance(value, Variable) and value.dtype.startswith("float"):
        variable = require_unchanged(variable, [(variable % 1, 0)], f"the fact that '{name}' holds whole numbers")
    if not isinstance(value, Variable):
        variable = pt.constant(np.asarray(data).astype(dtype))
    variable = pt.cast(variable, dtype)
    if support.kind == "circular":
        if data is not None and (inside := data <= data.min() + 2 * np.pi + 1e-6).sum() < data.size:
            raise _outside(name, data, inside, "one turn of the circle; give angles in radians")
        return _wrapped(variable), None if data is None else _wrapped(data)
    return variable, data


def _wrapped(angles: Any) -> Any:
    """The same angles between −π and π, where PyMC's circular densities live."""
    return angles - (abs(angles) > np.pi) * ((angles + np.pi) // (2 * np.pi)) * (2 * np.pi)


def require_inside(name: str, data: np.ndarray, support: Space, states: np.ndarray | None, rule: Rule) -> None:
    """Refuse data outside the sample space. Only a derivative needs them clear of its ends."""
    if states is not None:
        inside, space = np.isin(data, states), f"the states {np.array2string(states, threshold=8)}"
    else:
        try:
            inside, space = support.contains(data), str(support)
        except ValueError as error:
            raise ScoreError(f"The bounds of '{name}' do not fit the shape of its data, {data.shape}.") from error
        if isinstance(rule, Log | Brier):
            inside = inside | (data == support.lower) | (data == support.upper)
    if not inside.all():
        raise _outside(name, data, inside, space)


def support_warnings(
    name: str, support: Space, data: np.ndarray | None, scale: Transform | None, rule: Rule
) -> Iterator[str]:
    """Doubts about a sample space that was guessed, or that the scale scored leaves bounded."""
    guessed = not support.declared and not support.discrete and scale is None
    if guessed and data is not None and not isinstance(rule, Log | Brier) and data.size > 1:
        if (data % 1 == 0).all():
            yield (
                f"The values of '{name}' are all integers, but are scored as real numbers. Pass "
                'support="counts" or a range if they are discrete, or support="real" to confirm.'
            )
        elif (data >= 0).all():
            yield (
                f"The values of '{name}' are all positive, but are scored on the whole real line, which is "
                'wrong for a density that ends at zero. Pass support="positive", or support="real" to '
                "confirm."
            )
    if isinstance(rule, DerivativeRule):
        ends = [np.where(np.isfinite(end), end, np.nan) for end in (support.lower, support.upper)]
        if any(np.isfinite(on_scale(end, scale)).any() for end in ends):
            yield (
                f"The scale on which '{name}' is scored has an end, where the rule is proper only if the "
                'density and its slope vanish. Use transform="auto" unless they do.'
            )


def _collapsed(bound: Any) -> Any:
    """One number for a bound that is the same everywhere, so that it fits data of any length."""
    bound = np.asarray(bound, float)
    return float(bound.flat[0]) if np.all(bound == bound.flat[0]) else bound


def _outside(name: str, data: np.ndarray, inside: np.ndarray, space: str) -> ScoreError:
    outside = np.broadcast_to(data, inside.shape)[~inside]
    return ScoreError(
        f"'{name}' has {outside.size} values outside its support, such as {outside.flat[0]:g}. The support "
        f"is {space}. Correct or drop those values, or use a density and a support= that cover them."
    )
