"""Reading the data that a symbolic score is taken at, and their sample space."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.graph.families import support_of
from pymc_scores.graph.probing import concrete
from pymc_scores.rules import Rule
from pymc_scores.spaces.base import Space, require_inside
from pymc_scores.spaces.choice import SupportLike, narrowest, parse_support
from pymc_scores.spaces.circle import Circle
from pymc_scores.spaces.integers import Integers
from pymc_scores.spaces.interval import Interval
from pymc_scores.spaces.scales import Bound
from pymc_scores.spaces.surface import Surface
from pymc_scores.validation import as_numbers


def read_support(
    name: str, rv: Variable | None, given: SupportLike | None, states: np.ndarray | None
) -> tuple[Space, bool]:
    """The sample space, and whether the density is hand-written, so that no table vouches for it."""
    own = Interval(declared=False) if rv is None else support_of(rv, name)
    space = stated = None if given is None else parse_support(given)
    if states is not None:
        if stated and not (stated.discrete and stated.contains(states).all()):
            raise ScoreError(f"The states of '{name}' do not lie in its support, {stated}. Drop support=.")
        space = Integers(float(states[0]), float(states[-1]))
    if space is None:
        space = own
    elif rv is not None and own.discrete != space.discrete:
        kind = "discrete" if own.discrete else "continuous"
        raise ScoreError(f"'{name}' has a {kind} distribution, which cannot be scored on {space}.")
    elif own.declared and isinstance(space, Surface) and own.kind != space.kind:
        raise ScoreError(
            f"The distribution of '{name}' does not live on {space}. To restrict its formula to {space}, pass a "
            "function of the value, such as lambda v: pm.logp(dist, v)."
        )
    elif own.declared and (own.bounded or not isinstance(space, Circle)):
        space = narrowest([own, space])
    lower = _collapsed(space.lower)
    upper = _collapsed(space.upper)
    return replace(space, lower=lower, upper=upper, obstacle=own.obstacle, sources=own.sources), not own.declared


def as_outcomes(
    name: str, value: ArrayLike | Variable, support: Space, states: np.ndarray | None
) -> tuple[TensorVariable, np.ndarray | None, list[str]]:
    """The data as a variable, in double precision or as integers; their values if they have any yet; and notes."""
    whole = support.discrete and (states is None or states.dtype.kind == "i")
    dtype = "int64" if whole else "float64"
    if isinstance(value, Variable):
        variable = pt.as_tensor(value, allow_xtensor_conversion=True)
        data = concrete(variable)
        data = None if data is None else as_numbers(data, f"'{name}'")
    else:
        data = as_numbers(value, f"'{name}'")
        variable = pt.constant(data)
    if data is not None and (whole or isinstance(support, Circle)):
        require_inside(name, data, data % 1 == 0 if whole else support.contains(data), support)
    notes = []
    if data is not None and isinstance(support, Surface):
        support.require_members(name, data)
        notes = support.rounding_notes(name, data)
    if not isinstance(value, Variable):
        variable = pt.constant(np.asarray(data).astype(dtype))
    return support.canonical(pt.cast(variable, dtype)), None if data is None else support.canonical(data), notes


def require_scorable(name: str, data: np.ndarray, support: Space, states: np.ndarray | None, rule: Rule) -> None:
    """Refuse data outside the sample space. Only a derivative needs them clear of its ends."""
    if states is not None:
        return require_inside(name, data, np.isin(data, states), f"the states {np.array2string(states, threshold=8)}")
    if isinstance(support, Surface):
        return support.require_members(name, data)
    try:
        inside = support.contains(data, ends=rule.reaches_ends)
    except ValueError as error:
        raise ScoreError(f"The bounds of '{name}' do not fit the shape of its data, {data.shape}.") from error
    require_inside(name, data, inside, support)


def _collapsed(bound: Bound) -> Bound:
    """One number for a bound that is the same everywhere, so that it fits data of any length."""
    bound = np.asarray(bound, float)
    return float(bound.flat[0]) if np.all(bound == bound.flat[0]) else bound
