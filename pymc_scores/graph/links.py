"""Keep the log probability of discrete data exact far into the tails of its link function.

A fractional Bayes factor raises the likelihood to a small power, so it reaches linear predictors η at which the
probabilities are tiny. Two things would spoil the result there, and both are undone by rewriting the graph.

- Bambi guards a probability, by holding it just off 0 and 1. The likelihood then levels off in its far tails, and
  under a flat prior the posterior would be improper. So the guard is removed.
- Without the guard, the probit's 1 − Φ(η) would round to zero from about η = 8, and Φ(η) from about η = −8 if it is
  written with erf. So both are written with erfc, which keeps its relative accuracy in the tail.

Each rewrite below takes a node of the graph. It returns a list that holds the node's new output, or an empty list if
the node does not have the form that it looks for.
"""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import Erf, Erfc

from pymc_scores.graph.operations import operation

HALF = 0.5
NUDGE = 1e-12  # a guard moves a probability by less than this, so a larger change is taken for a part of the model


def with_exact_tails(logp: Variable) -> Variable:
    """The same log probability, without guards and with the Normal cdf and its complement written with erfc."""
    new: dict[Variable, Variable] = {}
    for old in toposort([logp]):
        inputs = [new.get(v, v) for v in old.inputs]
        node = old if inputs == old.inputs else old.clone_with_new_inputs(inputs)
        rewritten = _unguarded(node) or _normal_cdf(node) or _normal_complement(node)
        # A replacement with another dtype or shape could not be fed to the later nodes.
        is_usable = bool(rewritten) and rewritten[0].type == node.outputs[0].type
        new.update(zip(old.outputs, rewritten if is_usable else node.outputs))
    return new.get(logp, logp)


def _unguarded(node: Apply) -> list[Variable]:
    """Rewrite where(p == c, c ± ε, p) as p."""
    if not isinstance(operation(node), ps.Switch):
        return []
    condition, nudged, p = node.inputs
    compared = _inputs_of(condition, ps.EQ)
    if not compared or compared[0] is not p:
        return []
    distance = abs(_number(compared[1]) - _number(nudged))
    return [p] if 0 < distance < NUDGE else []


def _normal_cdf(node: Apply) -> list[Variable]:
    """Rewrite ½ + ½ erf(x) as ½ erfc(−x)."""
    if not isinstance(operation(node), ps.Add) or len(node.inputs) != 2:
        return []
    x = _argument_of_half(node.inputs[1], Erf)
    return [0.5 * pt.erfc(-x)] if x is not None and _number(node.inputs[0]) == HALF else []


def _normal_complement(node: Apply) -> list[Variable]:
    """Rewrite 1 − ½ erfc(x) as ½ erfc(−x)."""
    if not isinstance(operation(node), ps.Sub):
        return []
    x = _argument_of_half(node.inputs[1], Erfc)
    return [0.5 * pt.erfc(-x)] if x is not None and _number(node.inputs[0]) == 1 else []


def _argument_of_half(var: Variable, function: type) -> Variable | None:
    """The x for which `var` is ½·function(x), or None if it has another form."""
    factors = _inputs_of(var, ps.Mul)
    if len(factors) != 2 or _number(factors[0]) != HALF:
        return None
    arguments = _inputs_of(factors[1], function)
    return arguments[0] if arguments else None


def _inputs_of(var: Variable, kind: type) -> list[Variable]:
    """The inputs of the operation that made `var`, or an empty list if it is not of that `kind`."""
    return list(var.owner.inputs) if var.owner and isinstance(operation(var.owner), kind) else []


def _number(var: Variable) -> float:
    """The value of `var` if it is one constant number, and otherwise NaN."""
    value = pt.get_underlying_scalar_constant_value(var, raise_not_constant=False)
    return np.nan if isinstance(value, Variable) else float(value)
