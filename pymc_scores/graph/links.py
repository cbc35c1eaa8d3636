"""Keep the tails of a link function exact, since a small power of the likelihood reaches far into them.

Bambi holds a probability just off 0 and 1. The likelihood is then level in its far tails, which would leave a flat
prior improper. Without that guard, 1 − Φ(η) would round to zero from η = 8, so it is written as Φ(−η).
"""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import Erf, Erfc

from pymc_scores.graph.operations import operation

HALF = 0.5
NUDGE = 1e-12  # a guard moves a value by less than this


def with_exact_tails(logp: Variable) -> Variable:
    new: dict[Variable, Variable] = {}
    for old in toposort([logp]):
        inputs = [new.get(v, v) for v in old.inputs]
        node = old if inputs == old.inputs else old.clone_with_new_inputs(inputs)
        better = _unguarded(node) or _normal_cdf(node) or _normal_complement(node)
        is_alike = better and better[0].type == node.outputs[0].type
        new.update(zip(old.outputs, better if is_alike else node.outputs))
    return new.get(logp, logp)


def _inputs_of(var: Variable, kind: type) -> list[Variable]:
    """Empty unless an operation of that kind made the variable."""
    return list(var.owner.inputs) if var.owner and isinstance(operation(var.owner), kind) else []


def _number(var: Variable) -> float:
    """NaN unless the variable is one constant."""
    value = pt.get_underlying_scalar_constant_value(var, raise_not_constant=False)
    return np.nan if isinstance(value, Variable) else float(value)


def _half_of(var: Variable, function: type) -> list[Variable]:
    """The x in ½·function(x), as a list that is empty if the variable has another form."""
    factors = _inputs_of(var, ps.Mul)
    return _inputs_of(factors[1], function) if len(factors) == 2 and _number(factors[0]) == HALF else []


def _unguarded(node: Apply) -> list[Variable]:
    """From where(p == c, c ± ε, p) to p."""
    if not isinstance(operation(node), ps.Switch):
        return []
    test, nudged, p = node.inputs
    sides = _inputs_of(test, ps.EQ)
    is_guard = sides and sides[0] is p and 0 < abs(_number(sides[1]) - _number(nudged)) < NUDGE
    return [p] if is_guard else []


def _normal_cdf(node: Apply) -> list[Variable]:
    """From ½ + ½ erf(x) to ½ erfc(−x)."""
    if not isinstance(operation(node), ps.Add) or len(node.inputs) != 2:
        return []
    return [0.5 * pt.erfc(-x) for x in _half_of(node.inputs[1], Erf) if _number(node.inputs[0]) == HALF]


def _normal_complement(node: Apply) -> list[Variable]:
    """From 1 − ½ erfc(x) to ½ erfc(−x)."""
    if not isinstance(operation(node), ps.Sub):
        return []
    return [0.5 * pt.erfc(-x) for x in _half_of(node.inputs[1], Erfc) if _number(node.inputs[0]) == 1]
