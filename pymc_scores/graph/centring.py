"""Two parametrisations of a hierarchy's latents, between which the sampler may choose."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.pytensorf import constant_fold
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.factors import Factors, Parameter
from pymc_scores.graph.families import family, parameters
from pymc_scores.graph.operations import depends_on, operation

_LINEAR = (DimShuffle, Subtensor, AdvancedSubtensor, CumOp)
_LOCATION_SCALE = ("Normal", "StudentT", "Cauchy", "Logistic")


def with_optional_centring(factors: Factors) -> Factors:
    """Let the sampler take each latent either centred or in units of its prior, however it is written.

    A group that the data have not reached makes a funnel of the first form, and one that they pin down
    makes a ridge of the second. A prequential run passes through both.
    """
    values = [p.value for p in factors.parameters]

    def rewritten(p: Parameter) -> Parameter:
        found = location_scale(p)
        if found and family(p.dist) != "Normal":
            location, scale, standard = found
            if p.role != "latent" or not depends_on([scale], *values):
                return p
            density = pm.logp(standard, p.unconstrained, warn_rvs=False)
            return replace(p, logp=pt.constant(0.0), location=location, scale=scale, standard=density)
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
        location = later * location.ravel()[0]
        scale = pt.where(later, scale.ravel()[0], 1.0)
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

    factors = replace(factors, parameters=[rewritten(p) for p in factors.parameters])
    return replace(factors, parameters=[replace(p, multiplier=_multiplier(p, factors)) for p in factors.parameters])


def location_scale(p: Parameter) -> tuple[Variable, Variable, Variable] | None:
    """For a prior of a smooth location-scale family: its location, its scale, and its distribution in those units."""
    kind = family(p.dist)
    if p.transformed or kind not in _LOCATION_SCALE:
        return None
    *shape, location, scale = map(simplified, parameters(p.dist))
    standard = pm.StudentT.dist(shape[0], mu=0, sigma=1) if shape else getattr(pm, kind).dist(0, 1)
    return location, scale, standard


def _multiplier(p: Parameter, factors: Factors) -> Variable | None:
    """The τ in τ·z, for each element of a standard Normal z. Any function of other parameters would be valid."""
    if not _is_standard(p):
        return None
    values = [q.value for q in factors.parameters]
    barred = [q.value for q in factors.parameters if _is_standard(q) or not q.stands_alone(values)]
    barred += [o.value for o in factors.observed]

    moved = {p.value: True}  # its rearrangements and sums, and whether each has the same elements in the same order
    for node in toposort([o.logp for o in factors.observed]):
        z = next((v for v in node.inputs if v in moved), None)
        if z is None:
            continue
        op = operation(node)
        if isinstance(op, _LINEAR):
            moved[node.outputs[0]] = moved[z] and isinstance(op, DimShuffle) and list(op.shuffle) == sorted(op.shuffle)
        elif isinstance(op, ps.Mul):
            shape = z.type.shape if moved[z] and None not in z.type.shape else (1,) * z.ndim
            scales = [v for v in node.inputs if depends_on([v], *values) and not depends_on([v], *barred)]
            scales = [v for v in scales if all(one or n > 1 for one, n in zip(v.type.broadcastable, shape))]
            if scales:
                scale = reduce(pt.mul, scales)
                is_scalar = all(scale.type.broadcastable)
                return scale.squeeze() if is_scalar else pt.broadcast_to(scale, shape).reshape(p.initial.shape)
    return None


def _is_standard(p: Parameter) -> bool:
    if p.transformed or p.size == 1 or family(p.dist) != "Normal":
        return False
    constants = constant_fold(parameters(p.dist), raise_not_constant=False)
    return all(not isinstance(x, Variable) and np.all(x == standard) for x, standard in zip(constants, (0, 1)))


def is_gaussian(parameter: Parameter) -> bool:
    proper = not any(v.owner and family(v) == "Flat" for v in parameter.dist.owner.inputs)
    kinds = ("Normal", "MvNormal", "RandomWalk", "AutoRegressive")
    return proper and not parameter.transformed and family(parameter.dist) in kinds
