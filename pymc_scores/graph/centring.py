"""Prepare a hierarchical model so that the sampler can switch between its centred and non-centred forms.

Group effects can be written centred, as u ~ N(μ, τ), or non-centred, as u = μ + τ·z with z ~ N(0, 1). While the data
say little about a group, the centred posterior is a funnel. Once they pin the group down, the non-centred one is a
narrow ridge. A sampler that takes in the data row by row meets both cases, so it needs both forms, whichever of them
the user wrote.

This file only finds the graphs of μ and τ, and records them on each `Parameter`: as `location` and `scale` if it is
written centred, and as `multiplier` if it is written non-centred. `ParameterVector` makes the change of variables.

A `Parameter` is a free variable. Its `value` and `unconstrained` are the symbolic inputs that stand for it on its
natural scale and on the sampler's. `forward` is the graph from the first to the second, and `backward` the reverse.
"""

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

_LINEAR = (DimShuffle, Subtensor, AdvancedSubtensor, CumOp)  # what may lie between z and its product with τ
_LOCATION_SCALE = ("Normal", "StudentT", "Cauchy", "Logistic")
_GAUSSIAN = ("Normal", "MvNormal", "RandomWalk", "AutoRegressive")


def with_optional_centring(factors: Factors) -> Factors:
    """The same model, in which each variable of a hierarchy holds what is needed to put it in its other form."""
    values = [p.value for p in factors.parameters]
    factors = replace(factors, parameters=[_with_location_and_scale(p, values) for p in factors.parameters])
    return replace(factors, parameters=[replace(p, multiplier=_multiplier(p, factors)) for p in factors.parameters])


def _with_location_and_scale(p: Parameter, values: list[Variable]) -> Parameter:
    """The variable with the location and scale of its prior, if that scale depends on the free variables' `values`.

    The prior is then taken out of `logp`, since `ParameterVector` adds it in whichever form is chosen. A Student t,
    Cauchy or logistic prior qualifies only on a latent, such as a group effect, and its log density at location 0 and
    scale 1 is recorded as `standard`. Any other variable is returned as it is.
    """
    found = location_scale(p)
    if found and family(p.dist) != "Normal":
        location, scale, standard = found
        if p.role != "latent" or not depends_on([scale], *values):
            return p
        standard_logp = pm.logp(standard, p.unconstrained, warn_rvs=False)
        return replace(p, logp=pt.constant(0.0), location=location, scale=scale, standard=standard_logp)
    if not is_gaussian(p):
        return p
    is_walk = family(p.dist) == "RandomWalk" and p.dist.ndim == 1
    normal = p.dist.owner.inputs[1] if is_walk else p.dist  # a walk's second input is the distribution of its steps
    if family(normal) != "Normal":
        return p
    location, scale = map(simplified, parameters(normal))
    if not depends_on([scale], *values):
        return p
    if is_walk:
        return _walk_as_increments(p, location, scale)
    return replace(p, logp=pt.constant(0.0), location=location, scale=scale)


def _walk_as_increments(walk: Parameter, drift: Variable, step_scale: Variable) -> Parameter:
    """A Gaussian random walk whose coordinates are its first value and its increments.

    The increments are independent Normals, so they can be non-centred like group effects. The first value keeps its
    own prior, and has the location 0 and the scale 1, which leave it the same in both forms. `is_normal` marks the
    coordinates for which `ParameterVector` is to add the Normal prior.
    """
    is_increment = np.arange(walk.initial.size) > 0
    drift_multiples = np.where(is_increment, 1, 0).astype("int8")  # This dtype does not widen that of the drift.
    first_dist = walk.dist.owner.inputs[0]
    return replace(
        walk,
        logp=pm.logp(first_dist, walk.value[:1], warn_rvs=False).sum(),
        forward=pt.concatenate([walk.value[:1], pt.diff(walk.value)]),
        backward=pt.cumsum(walk.unconstrained),
        location=drift_multiples * drift.ravel()[0],
        scale=pt.where(is_increment, step_scale.ravel()[0], 1.0),
        is_normal=is_increment,
    )


def location_scale(p: Parameter) -> tuple[Variable, Variable, Variable] | None:
    """The location and scale of a variable's prior, and the same distribution with location 0 and scale 1.

    It is None if the variable has a transform, or its prior is not Normal, Student t, Cauchy or logistic.
    """
    kind = family(p.dist)
    if p.transformed or kind not in _LOCATION_SCALE:
        return None
    *nu, location, scale = map(simplified, parameters(p.dist))
    standard = pm.StudentT.dist(nu[0], mu=0, sigma=1) if kind == "StudentT" else getattr(pm, kind).dist(0, 1)
    return location, scale, standard


def _multiplier(p: Parameter, factors: Factors) -> Variable | None:
    """If the variable is a standard Normal array z that enters the likelihood as τ·z, the graph of τ. Otherwise None.

    τ is a scalar, or has the shape of z. A wrong guess would cost only efficiency: any function of the other
    parameters gives a valid change of variables.
    """
    if not _is_standard_normal_array(p):
        return None
    values = [q.value for q in factors.parameters]
    # τ must be computable before z is, so it may not read the data, nor a variable that may itself change its form.
    # A variable `stands_alone` if neither its transform nor its change of form depends on any parameter.
    barred = [q.value for q in factors.parameters if _is_standard_normal_array(q) or not q.stands_alone(values)]
    barred += [o.value for o in factors.observed]

    # The keys are z and its linear images. Each value says whether the image has the elements of z in their own order.
    is_in_order = {p.value: True}
    for node in toposort([o.logp for o in factors.observed]):
        image = next((v for v in node.inputs if v in is_in_order), None)
        if image is None:
            continue
        op = operation(node)
        if isinstance(op, _LINEAR):
            keeps_order = isinstance(op, DimShuffle) and list(op.shuffle) == sorted(op.shuffle)
            is_in_order[node.outputs[0]] = is_in_order[image] and keeps_order
        elif isinstance(op, ps.Mul):
            # Once the elements are rearranged, only a τ that is the same for all of them can be traced back to z.
            is_traceable = is_in_order[image] and None not in image.type.shape
            shape = image.type.shape if is_traceable else (1,) * image.ndim
            scales = [v for v in node.inputs if depends_on([v], *values) and not depends_on([v], *barred)]
            scales = [v for v in scales if _broadcasts_to(v, shape)]
            if scales:
                scale = reduce(pt.mul, scales)
                is_scalar = all(scale.type.broadcastable)
                return scale.squeeze() if is_scalar else pt.broadcast_to(scale, shape).reshape(p.initial.shape)
    return None


def _broadcasts_to(var: Variable, shape: tuple[int, ...]) -> bool:
    """Whether `var` has length 1 along every axis on which `shape` has length 1."""
    return all(has_length_one or length > 1 for has_length_one, length in zip(var.type.broadcastable, shape))


def _is_standard_normal_array(p: Parameter) -> bool:
    """Whether the variable has several elements, no transform, and the prior N(0, 1)."""
    if p.transformed or p.size == 1 or family(p.dist) != "Normal":
        return False
    mean, sd = constant_fold(parameters(p.dist), raise_not_constant=False)
    if isinstance(mean, Variable) or isinstance(sd, Variable):
        return False
    return bool(np.all(mean == 0) and np.all(sd == 1))


def is_gaussian(parameter: Parameter) -> bool:
    """Whether the variable has no transform, and a Normal, multivariate Normal, random walk or autoregressive prior.

    A series with a flat first value is excluded. The distribution of a walk's steps is left for the caller to check.
    """
    has_flat_part = any(v.owner and family(v) == "Flat" for v in parameter.dist.owner.inputs)
    return not has_flat_part and not parameter.transformed and family(parameter.dist) in _GAUSSIAN
