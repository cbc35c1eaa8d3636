"""Integrate out one continuous latent for each row or group, under any smooth likelihood."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.scalar.math import Erf, Erfc, Sigmoid, Softplus
from pytensor.tensor.elemwise import Elemwise

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.centring import location_scale
from pymc_scores.graph.certificate import Pieces, rewritten
from pymc_scores.graph.factors import Factors, Marginal, Observed, Parameter
from pymc_scores.graph.families import family, parameters
from pymc_scores.graph.operations import dependents, operation, read_inputs
from pymc_scores.marginalise.peak import find_peak
from pymc_scores.marginalise.units import (
    arrive_together,
    in_turn,
    pieces_at,
    prior_view,
    readers,
    row_view,
    within_groups,
)
from pymc_scores.spaces.base import KINK, MOVING

NODES = 21
MORE_NODES = 81
STRETCH = 2.0  # in widths of the peak: beyond that the nodes thin out
MIN_UNITS = 5
_SMOOTH_PRIORS = (
    *("Normal", "StudentT", "Cauchy", "Logistic", "Gumbel", "SkewNormal", "LogNormal", "LogitNormal", "Beta"),
    *("Gamma", "InvGamma", "Exponential", "WeibullBeta", "HalfNormal", "HalfStudentT", "HalfCauchy"),
)
_MONOTONE = (
    *(ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.TrueDiv, ps.Reciprocal, ps.Exp, ps.Log, ps.Log1p, ps.Expm1, ps.Sqrt),
    *(ps.Tanh, ps.Second, ps.Cast, ps.Identity, Sigmoid, Softplus, Erf, Erfc),
)


def by_quadrature(factors: Factors, scored: list[str], steps: np.ndarray | None) -> Factors:
    """`steps` labels the rows' groups, if the rule can score a group at once."""
    for p in sorted(factors.parameters, key=lambda p: -p.size):
        if (
            p.role != "latent"
            or p.initial.ndim == 0
            or len(p.initial) < MIN_UNITS
            or family(p.dist) not in _SMOOTH_PRIORS
        ):
            continue
        observed = readers(factors, [p], scored)
        if not observed or not all(_has_one_peak(o, p) for o in observed):
            continue
        rescaled, z, natural = _unconstrained(observed, p)
        grid = pt.dvector()  # one graph then serves both numbers of nodes, and finds the peaks once
        built = list(_marginals(rescaled, z, steps, grid))
        if built:
            replaced = [_on_nodes(o, m, grid, p.name) for o, m in zip(observed, built)]
            state = np.random.default_rng(0).normal(0, 2, z.initial.shape).astype(z.value.dtype)
            stretch = pt.log(abs(pt.grad(natural.sum(), z.value))).sum()  # which holds if each element has its own
            stretch, natural = clone_replace([stretch, natural], {z.value: pt.constant(state)})
            pieces = Pieces(pieces_at(rescaled, [z], [state]) - stretch, {p.value: natural})
            found = rewritten(factors, [p], replaced, "by quadrature", pieces)
            if found is not factors:
                return found
    return factors


def _unconstrained(observed: list[Observed], p: Parameter) -> tuple[list[Observed], Parameter, Variable]:
    """On a scale where the integrand has no ends, and where a vanishing prior width does not round the nodes away."""
    if family(p.dist) in ("Normal", "LogNormal") and p.transformed == (family(p.dist) == "LogNormal"):
        z = p.value.type()
        (location, scale) = parameters(p.dist)
        natural = {p.value: (pt.exp if p.transformed else pt.as_tensor)(location + scale * z).astype(z.dtype)}
        p = replace(p, value=z, logp=(-(z**2) / 2 - np.log(2 * np.pi) / 2).sum(), log_jacobian=pt.constant(0.0))
    elif found := location_scale(p):
        location, scale, standard = found
        z = p.value.type()
        natural = {p.value: (location + scale * z).astype(z.dtype)}
        p = replace(p, value=z, logp=pm.logp(standard, z, warn_rvs=False).sum())
    elif p.transformed:
        natural = {p.value: p.backward}
        p = replace(p, value=p.unconstrained, logp=clone_replace(p.logp, natural))
    else:
        return observed, p, p.value
    observed = [replace(o, logp=simplified(clone_replace(o.logp, natural))) for o in observed]
    return observed, replace(p, initial=np.zeros(p.initial.shape)), next(iter(natural.values()))


def _marginals(observed: list[Observed], p: Parameter, steps: np.ndarray | None, grid: Variable) -> Iterator[Marginal]:
    rule = partial(_nodes, grid, p.initial)
    marginals = in_turn(observed, [p], rule)
    if marginals is not None:
        yield from marginals
    elif len(observed) == 1:
        view = row_view(observed[0], [p])
        prior = prior_view([p])
        if view and prior and arrive_together(view, observed[0], steps):
            yield within_groups(observed[0], view, prior, rule)


def _on_nodes(observed: Observed, marginal: Marginal, grid: Variable, latent: str) -> Observed:
    """The variable with that marginal at the usual nodes, and its error as judged by more."""
    coarse, fine = ({grid: pt.constant(np.linspace(0, 1, count))} for count in (NODES, MORE_NODES))
    graphs = {part: graph for part in ("logp", "total", "alone") if (graph := getattr(marginal, part)) is not None}
    whole = marginal.whole(observed).sum()
    error = clone_replace(whole, coarse) - clone_replace(whole, fine)
    graphs = dict(zip(graphs, clone_replace(list(graphs.values()), coarse)))
    return observed.with_marginal(replace(marginal, error=error, **graphs), latent)


def _nodes(
    grid: Variable, initial: np.ndarray, log_integrand: Variable, z: list[Variable], units: Variable
) -> tuple[list[Variable], Variable]:
    """The trapezoidal rule after a sinh substitution. Unlike Gauss–Hermite, it copes with a skewed peak."""
    mode, width, left, right = find_peak(
        log_integrand, z[0], pt.alloc(float(np.median(initial)), units.shape[0], *initial.shape[1:]).astype("float64")
    )
    unit = STRETCH * width
    low = -pt.arcsinh(left / unit)
    high = pt.arcsinh(right / unit)
    growth = pt.exp(low + (high - low) * pt.shape_padright(grid, mode.ndim))
    spacing = unit * (high - low) * grid[1] / 2
    return [mode + unit / 2 * (growth - 1 / growth)], pt.log(spacing * (growth + 1 / growth))


def _has_one_peak(observed: Observed, p: Parameter) -> bool:
    """Whether the latent moves a smooth likelihood one way only. Its square, say, would give two peaks."""
    dist = observed.dist
    while dist is not None and family(dist) == "Censored":
        dist = dist.owner.inputs[0]
    if dist is None or observed.support.obstacle in (KINK, MOVING) or observed.logp.ndim == 0:
        return False
    if family(dist) in ("Mixture", "_Hurdle", "VonMises") or not observed.support.declared:
        return False
    for graph in parameters(dist):
        moving = dependents(graph, p.value)
        for node in (v.owner for v in moving if v.owner and isinstance(v.owner.op, Elemwise)):
            once = len(moving.intersection(read_inputs(node))) == 1
            is_ratio = isinstance(node.op.scalar_op, ps.TrueDiv) and family(dist) == "NegBinomial"  # α/(μ + α)
            if not (isinstance(node.op.scalar_op, _MONOTONE) and (once or is_ratio)) and not _is_guard(node):
                return False
    return True


def _is_guard(node: Apply) -> bool:
    """Whether it is part of ``where(p == c, other, p)``, as when Bambi keeps a probability from rounding to 0 or 1."""
    test = node.inputs[0].owner if isinstance(node.op.scalar_op, ps.Switch) else node
    return bool(test and isinstance(operation(test), ps.EQ) and (test is node or node.inputs[2] is test.inputs[0]))
