"""Which free variables are latents, which are the hyperparameters of those, and which are plain parameters.

A start must identify each parameter by the likelihood alone, or the width of its prior would decide the comparison.
A latent is exempt, and may be integrated out, since the data choose the width of its prior.
"""

from dataclasses import replace

import pytensor.scalar as ps
from pymc.pytensorf import constant_fold
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_scores.graph.factors import Factors, Parameter
from pymc_scores.graph.families import family, parameters
from pymc_scores.graph.operations import dependents, depends_on, operation

SERIES = ("RandomWalk", "AutoRegressive", "EulerMaruyama", "GARCH11")
SHORT = 8  # a series of no more values than this is a prior for a few coefficients
_LOCATION = {"StudentT": 1, "MvStudentT": 1} | dict.fromkeys(("Normal", "MvNormal", "Laplace", "Cauchy", "Logistic"), 0)
_LINEAR = (
    DimShuffle,
    Subtensor,
    AdvancedSubtensor,
    CumOp,
    Reshape,
    SpecifyShape,
    Join,
    MakeVector,
    Dot,
    ps.Mul,
    ps.Cast,
)


def with_roles(factors: Factors) -> Factors:
    """A variable is a latent if the spread of its prior is free, or if the whole likelihood cannot identify it."""
    free = factors.parameters
    logps = [o.logp for o in factors.observed]
    latents = {p for p in free if _is_unidentified(p, factors)}
    fixed = {p for p in latents if p.initial.dtype.kind == "f" and not p.name.endswith("_unobserved")}
    others = {p: [q for q in free if q not in latents and q is not p] for p in free}
    spreads = {p: [v for v in _spread(p) if depends_on([v], *(q.value for q in others[p]))] for p in free}
    products = {p: _products(p, logps, others[p]) for p in free if not spreads[p] and _is_standard(p)}
    ends = [v for own in products.values() for v in own]
    hyper = set[Parameter]()
    direct = set(ancestors(logps, blockers=ends))
    for p in free:
        graphs = spreads[p] or [u for v in products.get(p, ()) for u in v.owner.inputs if not depends_on([u], p.value)]
        setters = [q for q in others[p] if depends_on(graphs, q.value)]
        own = [q for q in setters if q.value not in direct]
        if own or (setters and p.size > 2 and not _is_multiple(graphs, setters)):
            latents.add(p)
            hyper.update(own)
        fixed -= {p} if setters else set()
    latents -= {q for q in hyper if q.size == 1}
    roles = ("latent" if p in latents else "hyperparameter" if p in hyper else "parameter" for p in free)
    return replace(factors, parameters=[replace(p, role=role, is_fixed=p in fixed) for p, role in zip(free, roles)])


def _is_unidentified(p: Parameter, factors: Factors) -> bool:
    if p.initial.dtype.kind != "f" or p.name.endswith("_unobserved") or (family(p.dist) in SERIES and p.size > SHORT):
        return True
    if family(p.dist) in ("Flat", "HalfFlat") or p.size <= 2:
        return False
    for o in (o for o in factors.observed if depends_on([o.logp], p.value)):
        # Alone, a value for each row is a saturated model, which the data do identify.
        is_saturated = len(factors.parameters) == 1 and p.size == o.data.size
        sums = [v for v in ancestors([o.logp]) if v.owner and isinstance(v.owner.op, CumOp)]
        if depends_on(sums, p.value):
            # The steps of a random walk that is written as a cumulative sum are one or two fewer than its values.
            fills_the_rows = p.size >= len(o.data) - 2
        else:
            fills_the_rows = p.size >= o.data.size and not is_saturated
        runs_along_the_rows = p.initial.shape[:1] == (o.n_rows,) and o.n_rows > SHORT
        if fills_the_rows or (runs_along_the_rows and not is_saturated):
            return True
    return False


def _is_multiple(graphs: list[Variable], setters: list[Parameter]) -> bool:
    """Whether a spread is in units of one parameter of the likelihood, as N(0, (10σ)²) is. That is as fixed as any."""
    steps = (v.owner for graph in graphs for v in dependents(graph, setters[0].value) if v.owner)
    is_product = not any(isinstance(operation(node), ps.Add | ps.Sub) for node in steps)
    return sum(q.size for q in setters) == 1 and is_product


def _spread(p: Parameter) -> list[Variable]:
    """The graphs that set more of the prior than its location."""
    kind = family(p.dist)
    if kind not in _LOCATION:
        return [p.logp]
    return [v for i, v in enumerate(parameters(p.dist)) if i != _LOCATION[kind]]


def _is_standard(p: Parameter) -> bool:
    """Whether its prior is centred on zero, so that a factor can give it its spread."""
    kind = family(p.dist)
    if kind not in _LOCATION:
        return kind in ("ZeroSumNormal", *SERIES)
    (location,) = constant_fold([parameters(p.dist)[_LOCATION[kind]]], raise_not_constant=False)
    return not isinstance(location, Variable) and not location.any()


def _products(p: Parameter, logps: list[Variable], others: list[Parameter]) -> list[Variable]:
    """Where the variable, after linear operations only, is first multiplied by a function of other parameters."""
    scale = constant_fold(_spread(p)[-1:], raise_not_constant=False)[0] if family(p.dist) in _LOCATION else 1.0
    has_unit_scale = (
        p.size > 1 and not isinstance(scale, Variable) and (scale.max() if hasattr(scale, "max") else 1) == 1
    )
    # A coefficient may multiply any curve. Only a single positive factor makes it a latent, unless its scale is 1.
    values = [q.value for q in others if has_unit_scale or q.transformed]
    moving = {v for logp in logps for v in dependents(logp, *values)}
    moved = {p.value}
    found = []
    for node in toposort(logps):
        if moved.isdisjoint(node.inputs) or not isinstance(op := operation(node), _LINEAR):
            continue
        factors = [v for v in node.inputs if v in moving and v not in moved and isinstance(op, ps.Mul | Dot)]
        if not factors:
            moved.update(node.outputs)
        elif has_unit_scale or all(all(v.type.broadcastable) for v in factors):
            found.append(node.outputs[0])
    return found
