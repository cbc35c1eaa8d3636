"""Integrate out a continuous latent variable with one element for each row or group, by numerical quadrature.

Take y[i] ~ Poisson(exp(x[i]·β + z[i])) with z[i] ~ Normal(0, σ). The elements of z are independent given the
parameters, so the likelihood is a product of one-dimensional integrals, one for each *unit*: the row, or the group of
rows, that reads one element. We find the peak of each integrand, and sum it over nodes that are placed around that
peak. This works for any smooth prior and likelihood, provided that the integrand has only one peak.

A model is held as its `Factors`: the log densities of its free and observed variables, as PyTensor graphs. A `Marginal`
is the graph of a likelihood with the latent integrated out. `rewritten` puts it in place only if the terms that it is
built from agree with the model's own joint density, at one trial value of the latent.
"""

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

NODES = 21  # Each integral is a sum over this many nodes.
MORE_NODES = 81  # Its error is estimated by the difference from a sum over this many.
STRETCH = 2.0  # The nodes are about evenly spaced within this many widths of the peak, and thin out beyond that.
MIN_UNITS = 5  # A latent with fewer elements than this is left for the sampler.
TRIAL_SD = 2  # The trial value of the latent is drawn from a Normal with this standard deviation.

_SMOOTH_PRIORS = (
    *("Normal", "StudentT", "Cauchy", "Logistic", "Gumbel", "SkewNormal", "LogNormal", "LogitNormal", "Beta"),
    *("Gamma", "InvGamma", "Exponential", "WeibullBeta", "HalfNormal", "HalfStudentT", "HalfCauchy"),
)
# These operations are taken to be monotone in one input while the others are fixed.
_MONOTONE = (
    *(ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.TrueDiv, ps.Reciprocal, ps.Exp, ps.Log, ps.Log1p, ps.Expm1, ps.Sqrt),
    *(ps.Tanh, ps.Second, ps.Cast, ps.Identity, Sigmoid, Softplus, Erf, Erfc),
)
_MAY_HAVE_SEVERAL_PEAKS = ("Mixture", "_Hurdle", "VonMises")


def by_quadrature(factors: Factors, scored: list[str], steps: np.ndarray | None) -> Factors:
    """The model without the largest latent that quadrature can integrate out, or the same model if there is none.

    `scored` names the observed variables that are to be predicted. If groups of rows are predicted at once, `steps`
    gives the group of each row. Rows may share an element of the latent only if they are in one such group.
    """
    for latent in sorted(factors.parameters, key=lambda p: -p.size):
        if not _is_suitable(latent):
            continue
        observed = readers(factors, [latent], scored)
        if not observed or not all(_has_one_peak(o, latent) for o in observed):
            continue
        rescaled, standard, natural = _on_real_line(observed, latent)
        grid = pt.dvector()  # With a symbolic grid, one graph serves both numbers of nodes.
        marginals = _marginals(rescaled, standard, steps, grid)
        if not marginals:
            continue
        replaced = [_on_nodes(o, marginal, grid, latent.name) for o, marginal in zip(observed, marginals)]
        pieces = _trial_term(rescaled, latent, standard, natural)
        found = rewritten(factors, [latent], replaced, "by quadrature", pieces)
        if found is not factors:
            return found
    return factors


def _is_suitable(p: Parameter) -> bool:
    """Whether the free variable is a latent with enough elements and a smooth prior."""
    has_enough_units = p.initial.ndim > 0 and len(p.initial) >= MIN_UNITS
    return p.role == "latent" and has_enough_units and family(p.dist) in _SMOOTH_PRIORS


def _on_real_line(observed: list[Observed], latent: Parameter) -> tuple[list[Observed], Parameter, Variable]:
    """Change to a variable of integration z that has no bounds, and is standardised if the prior allows.

    Without that, a prior whose scale goes to zero would leave all the nodes equal after rounding. Returns the observed
    variables as functions of z, then z with its own prior, and then the latent's natural value as a graph of z.
    """
    kind = family(latent.dist)
    is_normal = kind == "Normal" and not latent.transformed
    is_log_normal = kind == "LogNormal" and latent.transformed
    if is_normal or is_log_normal:
        z = latent.value.type()
        location, scale = parameters(latent.dist)
        linear = location + scale * z
        natural = (pt.exp(linear) if is_log_normal else linear).astype(z.dtype)
        logp = (-(z**2) / 2 - np.log(2 * np.pi) / 2).sum()
        standard = replace(latent, value=z, logp=logp, log_jacobian=pt.constant(0.0))
    elif found := location_scale(latent):
        location, scale, standard_dist = found
        z = latent.value.type()
        natural = (location + scale * z).astype(z.dtype)
        standard = replace(latent, value=z, logp=pm.logp(standard_dist, z, warn_rvs=False).sum())
    elif latent.transformed:
        # PyMC's own transform serves, so z is the `unconstrained` value, such as the log of a positive latent.
        # The natural value `backward` and the `log_jacobian` are already graphs of it.
        natural = latent.backward
        standard = replace(latent, value=latent.unconstrained, logp=clone_replace(latent.logp, {latent.value: natural}))
    else:
        return observed, latent, latent.value
    rescaled = [replace(o, logp=simplified(clone_replace(o.logp, {latent.value: natural}))) for o in observed]
    return rescaled, replace(standard, initial=np.zeros(latent.initial.shape)), natural


def _trial_term(rescaled: list[Observed], latent: Parameter, standard: Parameter, natural: Variable) -> Pieces:
    """The log integrand at one random value of z, as a density of the latent's natural value, for `rewritten` to check.

    `rescaled`, `standard` and `natural` are the three results of `_on_real_line`.
    """
    z = np.random.default_rng(0).normal(0, TRIAL_SD, standard.initial.shape).astype(standard.value.dtype)
    # This is the log Jacobian only if each natural element depends on its own z alone. If not, the check fails.
    log_jacobian = pt.log(abs(pt.grad(natural.sum(), standard.value))).sum()
    log_jacobian, natural = clone_replace([log_jacobian, natural], {standard.value: pt.constant(z)})
    return Pieces(pieces_at(rescaled, [standard], [z]) - log_jacobian, {latent.value: natural})


def _marginals(
    observed: list[Observed], latent: Parameter, steps: np.ndarray | None, grid: Variable
) -> list[Marginal] | None:
    """The integrated likelihood of each observed variable, or None if the integral does not split into units.

    Units of several rows are handled only for one observed variable. Its `view` is None unless each row reads one
    element of the latent, and the `prior` is None unless the elements are independent.
    """
    rule = partial(_nodes, grid, latent.initial)
    marginals = in_turn(observed, [latent], rule)  # This applies if each row has an element of its own.
    if marginals is not None:
        return marginals
    if len(observed) == 1:
        view = row_view(observed[0], [latent])
        prior = prior_view([latent])
        if view and prior and arrive_together(view, observed[0], steps):
            return [within_groups(observed[0], view, prior, rule)]
    return None


def _on_nodes(observed: Observed, marginal: Marginal, grid: Variable, latent_name: str) -> Observed:
    """The observed variable with `marginal` as its likelihood, on `NODES` nodes, and with a graph for its error."""
    coarse = {grid: pt.constant(np.linspace(0, 1, NODES))}
    fine = {grid: pt.constant(np.linspace(0, 1, MORE_NODES))}
    log_likelihood = marginal.whole(observed).sum()
    error = clone_replace(log_likelihood, coarse) - clone_replace(log_likelihood, fine)
    # Besides `logp`, a marginal may have a cheaper graph for its `total`, and one for each row `alone`, without the
    # rest of its group. They are replaced in one call, so that they go on sharing their common parts.
    fields = [name for name in ("logp", "total", "alone") if getattr(marginal, name) is not None]
    graphs = clone_replace([getattr(marginal, name) for name in fields], coarse)
    return observed.with_marginal(replace(marginal, error=error, **dict(zip(fields, graphs))), latent_name)


def _nodes(
    grid: Variable, initial: np.ndarray, log_integrand: Variable, z: list[Variable], units: Variable
) -> tuple[list[Variable], Variable]:
    """The nodes of each unit's integral, and their log weights, both with the shape (nodes, units, …).

    We substitute z = mode + scale·sinh(t), and apply the trapezoidal rule in t over the range where the integrand is
    not negligible. Unlike Gauss–Hermite quadrature, this copes with a skewed peak. `grid` is evenly spaced from 0 to 1.
    The search for the peak starts at the median of `initial`.

    `units` holds the indices of the units to integrate, and `log_integrand` is a graph of their latent elements `z`.
    Both `z` and the nodes are lists with one entry, the latent's.
    """
    start = pt.alloc(float(np.median(initial)), units.shape[0], *initial.shape[1:]).astype("float64")
    # The width comes from the curvature at the mode. A reach is the distance at which the integrand is negligible.
    mode, width, left_reach, right_reach = find_peak(log_integrand, z[0], start)
    scale = STRETCH * width
    first_t = -pt.arcsinh(left_reach / scale)
    last_t = pt.arcsinh(right_reach / scale)
    exp_t = pt.exp(first_t + (last_t - first_t) * pt.shape_padright(grid, mode.ndim))
    nodes = mode + scale / 2 * (exp_t - 1 / exp_t)
    # A weight is the spacing of t times dz/dt = scale·cosh(t). The two ends are negligible, and need no halving.
    half_spacing = scale * (last_t - first_t) * grid[1] / 2
    return [nodes], pt.log(half_spacing * (exp_t + 1 / exp_t))


def _has_one_peak(observed: Observed, latent: Parameter) -> bool:
    """Whether the likelihood is smooth, and the latent moves each of its parameters in one direction only.

    We take that as the sign of a single peak. A mean of z², for example, would give one peak at z and another at −z.
    """
    dist = observed.dist
    while dist is not None and family(dist) == "Censored":
        dist = dist.owner.inputs[0]
    # A kink in the density, or a bound of its support that moves with the parameters, makes the integrand rough.
    # A `logp` with no axes is one term for all the data, which cannot be split into units.
    if dist is None or observed.support.obstacle in (KINK, MOVING) or observed.logp.ndim == 0:
        return False
    # The support is not `declared` if neither the distribution nor the user states it, as with a hand-written density.
    if family(dist) in _MAY_HAVE_SEVERAL_PEAKS or not observed.support.declared:
        return False
    return all(_is_monotone(graph, latent, family(dist)) for graph in parameters(dist))


def _is_monotone(graph: Variable, latent: Parameter, kind: str) -> bool:
    """Whether every elementwise operation from the latent to `graph`, a parameter of the family `kind`, is monotone."""
    moving = dependents(graph, latent.value)
    for var in moving:
        node = var.owner
        if node is None or not isinstance(node.op, Elemwise):
            continue
        has_one_moving_input = len(moving.intersection(read_inputs(node))) == 1
        # PyMC's negative binomial has the probability α/(μ + α), a ratio in which both inputs may move.
        is_known_ratio = isinstance(node.op.scalar_op, ps.TrueDiv) and kind == "NegBinomial"
        is_monotone = isinstance(node.op.scalar_op, _MONOTONE) and (has_one_moving_input or is_known_ratio)
        if not is_monotone and not _is_guard(node):
            return False
    return True


def _is_guard(node: Apply) -> bool:
    """Whether the node is the test or the switch of ``where(p == c, other, p)``, which changes p at one value only.

    Bambi writes this to keep a probability from rounding to 0 or 1.
    """
    if not isinstance(node.op.scalar_op, ps.Switch):
        return isinstance(operation(node), ps.EQ)
    condition, _, otherwise = node.inputs
    test = condition.owner
    return test is not None and isinstance(operation(test), ps.EQ) and otherwise is test.inputs[0]
