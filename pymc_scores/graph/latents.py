"""Give each free variable of a model its role: latent, hyperparameter or plain parameter.

In ``y ~ Normal(a + u[group], sigma)`` with ``u ~ Normal(0, tau)``, u is a latent, tau is its hyperparameter, and a and
sigma are parameters. A variable is a latent for either of two reasons:

- The spread of its prior is itself free. That may be written centred, as above, or non-centred, as ``tau * z``.
- The likelihood cannot identify it, as when it has a value for each row of the data. Discrete variables, missing values
  and long series count as such.

The role matters when models are compared. The first rows of the data are used for training only, and must identify
every parameter by the likelihood alone, or else the arbitrary width of its prior would decide the comparison. Latents
are exempt from that, since their prior is a part of the model. They may also be integrated out.
"""

from dataclasses import replace

import numpy as np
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
SHORT = 8  # a vector or a series of no more values than this is taken for a few coefficients
TINY = 2  # a variable of no more values than this is never a latent on account of its size

# The position of the location among the parameters of each family that has one.
_LOCATION = {"Normal": 0, "MvNormal": 0, "Laplace": 0, "Cauchy": 0, "Logistic": 0, "StudentT": 1, "MvStudentT": 1}
# The operations that may lie between a non-centred latent z and its product with the scale τ.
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
    """The model with the `role` of each free variable filled in.

    `factors` holds the model's log densities as graphs, in which each free variable appears as its `value`. `is_fixed`
    is set on each continuous latent whose prior has a fixed spread, unless it holds missing values.
    """
    free = factors.parameters
    logps = [o.logp for o in factors.observed]
    unidentified = {p for p in free if _is_unidentified(p, factors)}
    identified = [p for p in free if p not in unidentified]

    # For each variable, find the graphs that give its prior a free spread. In the centred form they are arguments of
    # the prior, and in the non-centred form they multiply the variable on its way into the likelihood.
    spreads = {}
    products = []
    for p in free:
        others = [q for q in identified if q is not p]
        spreads[p] = [v for v in _spread_of_prior(p) if depends_on([v], *(q.value for q in others))]
        if not spreads[p] and _is_centred_on_zero(p):
            for product in _products_with_scales(p, logps, others):
                products.append(product)
                spreads[p] += [v for v in product.owner.inputs if not depends_on([v], p.value)]
    # A hyperparameter may enter the likelihood only through those products. The noise σ, for one, enters it directly.
    in_likelihood = set(ancestors(logps, blockers=products))

    latents = set(unidentified)
    hyperparameters = set[Parameter]()
    fixed = set[Parameter]()
    for p in free:
        # The setters are the variables that set the spread of this one's prior.
        setters = [q for q in identified if q is not p and depends_on(spreads[p], q.value)]
        own_hyperparameters = [q for q in setters if q.value not in in_likelihood]
        if own_hyperparameters:
            latents.add(p)
            hyperparameters.update(own_hyperparameters)
        elif setters and p.size > TINY and not _is_multiple_of_one_scalar(spreads[p], setters):
            # The spread is free, but all its setters also enter the likelihood, so they are not made hyperparameters.
            latents.add(p)
        if p in unidentified and not setters and not _is_discrete_or_missing(p):
            fixed.add(p)
    # A scalar that sets the spread of a latent stays a hyperparameter, even if its own prior has a free spread.
    latents -= {q for q in hyperparameters if q.size == 1}

    def role_of(p: Parameter) -> str:
        if p in latents:
            return "latent"
        return "hyperparameter" if p in hyperparameters else "parameter"

    return replace(factors, parameters=[replace(p, role=role_of(p), is_fixed=p in fixed) for p in free])


def _is_discrete_or_missing(p: Parameter) -> bool:
    """Whether the variable is discrete, or is the one that PyMC makes for the missing values of an observed one."""
    return p.initial.dtype.kind != "f" or p.name.endswith("_unobserved")


def _is_unidentified(p: Parameter, factors: Factors) -> bool:
    """Whether the variable's kind or size shows that the likelihood alone cannot identify it."""
    if _is_discrete_or_missing(p) or (family(p.dist) in SERIES and p.size > SHORT):
        return True
    if family(p.dist) in ("Flat", "HalfFlat") or p.size <= TINY:
        return False
    for observed in factors.observed:
        if not depends_on([observed.logp], p.value):
            continue
        # If it is the only free variable, a value for each observation is a saturated model, which the data identify.
        is_saturated = len(factors.parameters) == 1 and p.size == observed.data.size
        cumulative_sums = [v for v in ancestors([observed.logp]) if v.owner and isinstance(v.owner.op, CumOp)]
        if depends_on(cumulative_sums, p.value):
            # The steps of a random walk that is written as a cumulative sum are one or two fewer than its values.
            fills_the_rows = p.size >= len(observed.data) - 2
        else:
            fills_the_rows = p.size >= observed.data.size and not is_saturated
        runs_along_the_rows = p.initial.shape[:1] == (observed.n_rows,) and observed.n_rows > SHORT
        if fills_the_rows or (runs_along_the_rows and not is_saturated):
            return True
    return False


def _is_multiple_of_one_scalar(spreads: list[Variable], setters: list[Parameter]) -> bool:
    """Whether the `spreads` depend on just one scalar parameter, the only one of `setters`, and through no sum.

    An example is the prior N(0, (10σ)²), where σ is the noise. That is a fixed prior in the units of σ.
    """
    if sum(q.size for q in setters) != 1:
        return False
    on_the_way = [v for spread in spreads for v in dependents(spread, setters[0].value) if v.owner]
    return not any(isinstance(operation(v.owner), ps.Add | ps.Sub) for v in on_the_way)


def _spread_of_prior(p: Parameter) -> list[Variable]:
    """The parameters of the prior other than its location. If no location is known, the whole log prior."""
    kind = family(p.dist)
    if kind not in _LOCATION:
        return [p.logp]
    return [v for i, v in enumerate(parameters(p.dist)) if i != _LOCATION[kind]]


def _is_centred_on_zero(p: Parameter) -> bool:
    """Whether the prior has the location 0, so that multiplying the variable changes only its spread.

    A ZeroSumNormal and any series count as such.
    """
    kind = family(p.dist)
    if kind not in _LOCATION:
        return kind in ("ZeroSumNormal", *SERIES)
    (location,) = constant_fold([parameters(p.dist)[_LOCATION[kind]]], raise_not_constant=False)
    return not isinstance(location, Variable) and not location.any()


def _has_unit_scale(p: Parameter) -> bool:
    """Whether the variable has several elements and a prior of scale 1, as the z of a non-centred hierarchy does.

    For a family outside `_LOCATION`, such as a ZeroSumNormal or a series, the scale is not read and is taken to be 1.
    """
    if p.size <= 1:
        return False
    if family(p.dist) not in _LOCATION:
        return True
    (scale,) = constant_fold(_spread_of_prior(p)[-1:], raise_not_constant=False)
    return not isinstance(scale, Variable) and bool(np.max(scale) == 1)


def _products_with_scales(p: Parameter, logps: list[Variable], others: list[Parameter]) -> list[Variable]:
    """The products τ·z in the log likelihoods, where z is linear in the variable and τ is a function of the `others`.

    An ordinary coefficient can also multiply a function of other parameters, as a does in a·exp(−b·x). So unless the
    variable's prior marks it as the z of a hierarchy, τ must look like a scale: it must be a single number, and depend
    on a variable that has a transform, as a positive one does.
    """
    looks_non_centred = _has_unit_scale(p)
    sources = [q.value for q in others if looks_non_centred or q.transformed]
    possible_scales = {v for logp in logps for v in dependents(logp, *sources)}
    linear_images = {p.value}  # These are the graphs found so far that are linear in the variable, and not yet scaled.
    products = []
    for node in toposort(logps):
        op = operation(node)
        if linear_images.isdisjoint(node.inputs) or not isinstance(op, _LINEAR):
            continue
        scales = []
        if isinstance(op, ps.Mul | Dot):
            scales = [v for v in node.inputs if v in possible_scales and v not in linear_images]
        if not scales:
            linear_images.update(node.outputs)
        elif looks_non_centred or all(all(scale.type.broadcastable) for scale in scales):
            products.append(node.outputs[0])
    return products
