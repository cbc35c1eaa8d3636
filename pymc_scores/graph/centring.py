"""Two parametrisations of a hierarchy's Normal latents, between which the sampler may choose."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.factors import Factors, Parameter
from pymc_scores.graph.families import family, parameters
from pymc_scores.graph.operations import depends_on


def with_optional_centring(factors: Factors) -> Factors:
    """Let the sampler take each Normal latent either as it is or in units of its prior.

    A group that the data have not reached makes a funnel of the first form, and one that they pin down
    makes a ridge of the second. A prequential run passes through both.
    """
    values = [p.value for p in factors.parameters]

    def rewritten(p: Parameter) -> Parameter:
        if p.transformed or not is_gaussian(p):
            return p
        is_walk = family(p.dist) == "RandomWalk" and p.dist.ndim == 1
        normal = p.dist.owner.inputs[1] if is_walk else p.dist
        if family(normal) != "Normal":
            return p
        location, scale = map(simplified, parameters(normal))
        if not depends_on([scale], *values):
            return p
        if not is_walk:
            return replace(p, logp=pt.constant(0.0), location=location, scale=scale)
        later = np.arange(p.initial.size) > 0
        steps = pt.concatenate([p.value[:1], pt.diff(p.value)])
        location, scale = later * location.ravel()[0], pt.where(later, scale.ravel()[0], 1.0)
        logp = pm.logp(p.dist.owner.inputs[0], p.value[:1], warn_rvs=False).sum()
        return replace(
            p,
            logp=logp,
            forward=steps,
            backward=pt.cumsum(p.unconstrained),
            location=location,
            scale=scale,
            is_normal=later,
        )

    return replace(factors, parameters=[rewritten(p) for p in factors.parameters])


def is_gaussian(parameter: Parameter) -> bool:
    proper = not any(v.owner and family(v) == "Flat" for v in parameter.dist.owner.inputs)
    kinds = ("Normal", "MvNormal", "RandomWalk", "AutoRegressive")
    return proper and not parameter.transformed and family(parameter.dist) in kinds
