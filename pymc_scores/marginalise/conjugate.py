"""Integrate out a Normal latent variable that has one element for each row of the data, in closed form.

For example, z[i] ~ Normal(m, s) and y[i] ~ Normal(a + b·z[i], σ) give y[i] ~ Normal(a + b·m, √(b²s² + σ²)). If a second
observed variable measures z too, the usual conjugate update gives z[i] given y[i], and the same formula applies again.

A model is held as its `Factors`: the log densities of its free and observed variables, as PyTensor graphs. The function
`rewritten` puts the new densities in place only if they pass a numerical check against the old ones.

An observed variable `o` has `o.n_rows` rows, of which some may be missing. `o.data` and its symbolic stand-in `o.value`
hold only the rows that are present, and `o.rows` lists which those are.
"""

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
    """The model without each Normal latent vector that enters Normal or LogNormal likelihoods linearly, row by row.

    `scored` names the observed variables that are to be predicted. They are conditioned on the others.
    """
    # Children come after their parents, and integrating out a child first can leave its parent free to go too.
    for latent in reversed(factors.parameters):
        is_normal_latent = latent.role == "latent" and family(latent.dist) == "Normal" and not latent.transformed
        # A vector of no more than SHORT values is taken for a few coefficients, and is kept.
        if not is_normal_latent or latent.initial.ndim != 1 or latent.size <= SHORT:
            continue
        # These are the observed variables that depend on the latent, with the scored ones last. There are none if
        # another variable's prior depends on it.
        measurements = readers(factors, [latent], scored)
        if not measurements:
            continue
        try:
            marginals = _marginals(latent, measurements)
        except NotLinear:
            continue
        factors = rewritten(factors, [latent], marginals, "in closed form")
    return factors


def _marginals(latent: Parameter, measurements: list[Observed]) -> list[Observed]:
    """Each observed variable given those before it in the list, with the latent integrated out.

    Raises NotLinear unless each is Normal or LogNormal, with a location that is linear in the latent and a scale that
    does not depend on it.
    """
    shape = latent.initial.shape
    # `mean` and `variance` are those of the latent, given the measurements that have been taken so far.
    mean, sd = (v.astype("float64") for v in parameters(latent.dist))
    variance = sd**2
    marginals = []
    for o in measurements:
        if o.dist is None or family(o.dist) not in ("Normal", "LogNormal") or o.layout.shape != shape:
            raise NotLinear
        location, noise = map(o.for_all_rows, parameters(o.dist))
        if depends_on([noise], latent.value):
            raise NotLinear
        slope = _slope(location, latent.value)
        latent_mean = pt.broadcast_to(mean, shape).astype(latent.value.dtype)
        predicted_mean = clone_replace(location, {latent.value: latent_mean})
        predicted_variance = slope**2 * variance + variance_of(noise)
        marginals.append(_with_moments(o, predicted_mean, predicted_variance))

        # The latent is now conditioned on this measurement. `share_left` is the share of its variance that remains.
        value = pt.log(o.value) if family(o.dist) == "LogNormal" else o.value
        gain = slope * variance / predicted_variance
        if len(o.data) == o.n_rows:
            share_left = variance_of(noise) / predicted_variance
        else:
            # A missing row borrows the value of another row, and has a gain of zero so that this value has no effect.
            places = np.searchsorted(o.rows, np.arange(o.n_rows)).clip(max=len(o.data) - 1)
            is_present = o.rows[places] == np.arange(o.n_rows)
            value = value[places]
            gain = gain * np.where(is_present, 1.0, 0.0)
            share_left = 1 - gain * slope
        mean = mean + gain * (value - predicted_mean)
        variance = variance * share_left
    return marginals


def _with_moments(o: Observed, mean: Variable, variance: Variable) -> Observed:
    """The observed variable with this mean and variance, which are those of its logarithm if it is LogNormal.

    Both cover all rows, including those whose value is missing.
    """
    distribution = pm.LogNormal if family(o.dist) == "LogNormal" else pm.Normal
    for_all_rows = [mean, pt.sqrt(variance)]
    if len(o.data) == o.n_rows:
        for_present_rows = for_all_rows
    else:
        for_present_rows = [pt.broadcast_to(v, o.layout.shape)[o.rows] for v in for_all_rows]
    logp = simplified(pm.logp(distribution.dist(*for_present_rows), o.value))
    return replace(o, logp=logp, dist=distribution.dist(*for_all_rows, shape=o.layout.shape))


def _slope(graph: Variable, latent: Variable) -> Variable:
    """The coefficient b in a graph of the form a + b·latent. Raises NotLinear for any other graph."""
    if graph is latent:
        return pt.constant(1.0, dtype="float64")
    # `linear_terms` splits the graph's last operation into pairs (factor, input), as a − x gives [(−1, x)].
    return pt.add(0.0, *(factor * _slope(term, latent) for factor, term in linear_terms(graph, [latent])))
