"""Read and check the observed data, and their sample space, before the graph of a score is built.

The sample space (a `Space`) is the set of values that the variable can take. Three things may tell it: the PyMC
distribution, the user's ``support=``, and `states`, the sorted list of a discrete coordinate's values that the user may
give to `rules.Conditional`. They must agree with each other and with the data.

A space is an `Interval`, a range of `Integers`, the `Circle` of angles, or a `Surface`: the simplex or the sphere.
"""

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
    """The variable's sample space, and whether its density is hand-written, and so has to be checked numerically.

    `rv` is its PyMC distribution, or None if the density is a plain function. `given` is the user's ``support=``. A
    density counts as hand-written if its own support is unknown, even where the user gives one.
    """
    # The space that a distribution implies is `declared` if it is known for certain, as for PyMC's own families.
    implied = Interval(declared=False) if rv is None else support_of(rv, name)
    space = None if given is None else parse_support(given)
    if states is not None:
        if space is not None and not (space.discrete and space.contains(states).all()):
            raise ScoreError(f"The states of '{name}' do not lie in its support, {space}. Drop support=.")
        space = Integers(float(states[0]), float(states[-1]))
    if space is None:
        space = implied
    elif rv is not None and implied.discrete != space.discrete:
        kind = "discrete" if implied.discrete else "continuous"
        raise ScoreError(f"'{name}' has a {kind} distribution, which cannot be scored on {space}.")
    elif implied.declared and isinstance(space, Surface) and implied.kind != space.kind:
        raise ScoreError(
            f"The distribution of '{name}' does not live on {space}. To restrict its formula to {space}, pass a "
            "function of the value, such as lambda v: pm.logp(dist, v)."
        )
    elif implied.declared and (implied.bounded or not isinstance(space, Circle)):
        # The two spaces are intersected, except that a distribution on the whole line may be scored on the circle.
        space = narrowest([implied, space])
    lower = _collapsed(space.lower)
    upper = _collapsed(space.upper)
    # Two facts come from the distribution, whatever space the user gave. Its `obstacle` is any feature, such as a kink,
    # that makes a local rule improper. Its `sources` are the graphs of any bounds that pm.set_data can move.
    space = replace(space, lower=lower, upper=upper, obstacle=implied.obstacle, sources=implied.sources)
    return space, not implied.declared


def read_data(
    name: str, value: ArrayLike | Variable, support: Space, states: np.ndarray | None
) -> tuple[TensorVariable, np.ndarray | None, list[str]]:
    """The data as a PyTensor variable, the same data as an array, and notes for the user on any rescaling.

    The array is None if `value` is symbolic and has no value yet. The variable has the dtype int64 for whole numbers,
    and float64 otherwise. Both are in the space's canonical form: angles lie between −π and π, and each row sums to one
    on the simplex, or has length one on the sphere.
    """
    is_integer = support.discrete and (states is None or states.dtype.kind == "i")
    dtype = "int64" if is_integer else "float64"
    if isinstance(value, Variable):
        variable = pt.as_tensor(value, allow_xtensor_conversion=True)
        present_value = concrete(variable)
        if present_value is None:
            return support.canonical(pt.cast(variable, dtype)), None, []
        data = as_numbers(present_value, f"'{name}'")
    else:
        data = as_numbers(value, f"'{name}'")

    # These faults are caught here, because the cast or the canonical form would hide them.
    notes = []
    if is_integer:
        require_inside(name, data, data % 1 == 0, support)
    elif isinstance(support, Circle):
        require_inside(name, data, support.contains(data), support)
    elif isinstance(support, Surface):
        support.require_members(name, data)
        notes = support.rounding_notes(name, data)
    if not isinstance(value, Variable):
        variable = pt.constant(data.astype(dtype))
    return support.canonical(pt.cast(variable, dtype)), support.canonical(data), notes


def require_scorable(name: str, data: np.ndarray, support: Space, states: np.ndarray | None, rule: Rule) -> None:
    """Refuse data outside the sample space. A continuous value at a bound passes only if the rule can score it."""
    if states is not None:
        require_inside(name, data, np.isin(data, states), f"the states {np.array2string(states, threshold=8)}")
        return
    if isinstance(support, Surface):
        support.require_members(name, data)
        return
    try:
        inside = support.contains(data, ends=rule.reaches_ends)
    except ValueError as error:
        raise ScoreError(f"The bounds of '{name}' do not fit the shape of its data, {data.shape}.") from error
    require_inside(name, data, inside, support)


def _collapsed(bound: Bound) -> Bound:
    """One number for a bound that is the same everywhere, so that it fits data of any length."""
    bound = np.asarray(bound, float)
    return float(bound.flat[0]) if np.all(bound == bound.flat[0]) else bound
