"""Integrate out a Normal latent for each row in closed form, where it enters Normal likelihoods linearly."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.certificate import rewritten
from pymc_scores.graph.factors import Factors, Observed, Parameter
from pymc_scores.graph.families import family, parameters, variance_of
from pymc_scores.graph.latents import SHORT
from pymc_scores.graph.operations import depends_on
from pymc_scores.marginalise.states import NotLinear, linear_terms
from pymc_scores.marginalise.units import readers


def without_row_effects(factors: Factors, scored: list[str]) -> Factors:
    """Each variable that measures the latent is Normal given those before it."""
    for name in [p.name for p in reversed(factors.parameters)]:
        (p,) = (p for p in factors.parameters if p.name == name)
        if p.role != "latent" or family(p.dist) != "Normal" or p.transformed or p.initial.ndim != 1 or p.size <= SHORT:
            continue
        observed = readers(factors, [p], scored)
        try:
            factors = rewritten(factors, [p], _updated(p, observed), "in closed form") if observed else factors
        except NotLinear:
            continue
    return factors


def _updated(p: Parameter, observed: list[Observed]) -> list[Observed]:
    (mean, sd) = (v.astype("float64") for v in parameters(p.dist))
    updated = []
    variance = sd**2
    for o in observed:
        if o.dist is None or family(o.dist) not in ("Normal", "LogNormal") or o.layout.shape != p.initial.shape:
            raise NotLinear
        location, noise = map(o.for_all_rows, parameters(o.dist))
        if depends_on([noise], p.value):
            raise NotLinear
        slope = _slope(location, p.value)
        expected = clone_replace(location, {p.value: pt.broadcast_to(mean, p.initial.shape).astype(p.value.dtype)})
        total = slope**2 * variance + variance_of(noise)
        logged = family(o.dist) == "LogNormal"
        kind = pm.LogNormal if logged else pm.Normal
        whole = [expected, pt.sqrt(total)]
        is_complete = len(o.data) == o.n_rows
        seen = whole if is_complete else [pt.broadcast_to(v, p.initial.shape)[o.rows] for v in whole]
        logp = simplified(pm.logp(kind.dist(*seen), o.value))
        updated.append(replace(o, logp=logp, dist=kind.dist(*whole, shape=p.initial.shape)))

        value = pt.log(o.value) if logged else o.value
        gain = slope * variance / total
        if not is_complete:
            places = np.searchsorted(o.rows, np.arange(o.n_rows)).clip(max=len(o.data) - 1)
            value = value[places]
            gain = gain * (o.rows[places] == np.arange(o.n_rows))
        mean = mean + gain * (value - expected)
        variance = variance * (variance_of(noise) / total if is_complete else 1 - gain * slope)
    return updated


def _slope(graph: Variable, latent: Variable) -> Variable:
    if graph is latent:
        return pt.constant(1.0, dtype="float64")
    return pt.add(0.0, *(factor * _slope(term, latent) for factor, term in linear_terms(graph, [latent])))
