"""Integrate out linear Gaussian states by the Kalman filter, in time linear in the rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.extra_ops import CumOp

from pymc_scores.backend.graphs import simplified
from pymc_scores.errors import ScoreError
from pymc_scores.graph.centring import is_gaussian
from pymc_scores.graph.certificate import Assignment, random_points, rewritten, same_density
from pymc_scores.graph.factors import Factors, Marginal, Observed, Parameter
from pymc_scores.graph.families import family, parameters, variance_of
from pymc_scores.graph.latents import SHORT
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.slicing import Slicer
from pymc_scores.graph.state_space import StateSpace
from pymc_scores.marginalise.filters import Filter
from pymc_scores.marginalise.states import NotLinear, state_space
from pymc_scores.marginalise.units import readers

HOW = "by the Kalman filter"


def with_given_states(factors: Factors) -> Factors:
    """Filter the state-space models of pymc-extras, and observed Gaussian series that have gaps."""
    for o in factors.observed:
        if o.state_space is not None:
            new = _filtered(o, o.state_space, "")
            require_same_filter(new, o, random_points(factors, 1))
            factors = replace(factors.without([], [new]), passes=[*factors.passes, f"the states {HOW}"])
        elif o.gaps and o.layout.ndim == 1:
            whole = pt.tensor(shape=o.layout.shape)
            missing = [p for p in factors.parameters if p.name == f"{o.name}_unobserved"]
            if [other.name for other in readers(factors, missing, [])] in ([], [o.name]) and not depends_on(
                factors.without(missing).prior_terms, *(p.value for p in missing)
            ):
                try:
                    system = state_space(whole, pt.constant(0.0), {whole: o.dist}, o.n_rows)
                except NotLinear:
                    continue
                factors = rewritten(factors, missing, [replace(_filtered(o, system, ""), gaps=False)], HOW)
    return factors


def require_same_filter(ours: Observed, theirs: Observed, points: list[Assignment]) -> None:
    if not same_density(ours.logp.sum(), theirs.logp, points):
        raise ScoreError(
            f"The state-space model of '{ours.name}' does not give the likelihood of the standard Kalman filter. Build "
            'it with filter_type="standard" and cov_jitter=0.'
        )


def without_states(factors: Factors, scored: list[str]) -> Factors:
    for o, latents, system in list(latent_series(factors, scored)):
        factors = rewritten(factors, latents, [_filtered(o, system, latents[0].name)], HOW)
    return factors


def latent_series(factors: Factors, scored: list[str]) -> Iterator[tuple[Observed, list[Parameter], StateSpace]]:
    """The latent series that enter the mean of a Normal likelihood linearly."""
    for o in factors.observed:
        if o.dist is None or family(o.dist) not in ("Normal", "LogNormal") or o.layout.ndim != 1:
            continue
        if depends_on([o.logp], *(other.value for other in factors.observed if other is not o)):
            continue
        mean, noise = map(o.for_all_rows, parameters(o.dist))
        latents = _series_behind(mean, factors)
        if not latents or readers(factors, latents, scored) != [o] or depends_on([noise], *(p.value for p in latents)):
            continue
        try:
            system = state_space(mean, variance_of(noise), {p.value: p.dist for p in latents}, o.n_rows)
        except NotLinear:
            continue
        if not depends_on(system.graphs, *(p.value for p in latents)):
            yield o, latents, system


def _series_behind(mean: Variable, factors: Factors) -> list[Parameter]:
    sums = [v for v in ancestors([mean]) if v.owner and isinstance(v.owner.op, CumOp)]
    return [
        p
        for p in factors.parameters
        if p.role == "latent"
        and is_gaussian(p)
        and p.initial.ndim == 1
        and p.size > SHORT
        and depends_on([mean], p.value)
        if family(p.dist) in ("RandomWalk", "AutoRegressive") or depends_on(sums, p.value)
    ]


def _filtered(o: Observed, system: StateSpace, latent: str) -> Observed:
    return replace(filtered(o, system, latent, o.rows, o.n_rows), in_time_order=True, state_space=None)


def filtered(o: Observed, system: StateSpace, latent: str, places: np.ndarray, length: int) -> Observed:
    """The variable with the states integrated out. Its data lie at `places` among the `length` rows of `system`."""
    (rows, value) = o.new_rows()
    times = pt.constant(system.times[places])
    count = rows.shape[0]
    weights = pt.dvector()
    order = pt.argsort(times[rows] * count + pt.arange(count))  # by time, and then as they arrive
    own = rows[order]
    slicer = Slicer(pt.constant(places)[own], length)

    def taken(graph: Variable, *core: int) -> Variable:
        graph = simplified(pt.atleast_Nd(graph, n=1 + len(core)).astype("float64"))
        return pt.alloc(graph if graph.type.broadcastable[0] else slicer.take(graph), count, *core)

    logged = o.dist is not None and family(o.dist) == "LogNormal"
    data = o.data.ravel().astype(float)
    offset = taken(system.offset)
    past = pt.constant(np.log(data) if logged else data)[own]
    moves = [simplified(v.astype("float64")) for v in (system.T, system.c, system.W)]
    floats = [past - offset, taken(system.Z, system.size), taken(system.H), *moves]
    mean, variance = Filter("kalman").predict(floats, times[own])
    moments = [v[pt.argsort(order)] for v in (offset + mean, pt.sqrt(variance))]
    shaped = [v[:, None] if value.ndim > 1 else v for v in moments]
    logp = pm.logp((pm.LogNormal if logged else pm.Normal).dist(*shaped), value)
    total = Filter("kalman").total(floats, weights[order], times[own])
    total -= pt.dot(past, weights[order]) if logged else 0
    return o.with_marginal(Marginal(rows, value, logp, needs_history=True, weights=weights, total=total), latent)
