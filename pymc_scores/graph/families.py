"""The sample space of each PyMC distribution, and whether a local rule is proper on it."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.pytensorf import constant_fold, rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.sparse import SparseTensorType, dense_from_sparse
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import SpecifyShape

from pymc_scores.backend.compiled import evaluate
from pymc_scores.errors import ScoreError
from pymc_scores.graph.operations import has_break
from pymc_scores.spaces.base import ATOM, CONSTRAINED, KINK, MOVING, NO_CURVATURE, Space
from pymc_scores.spaces.circle import CIRCLE, Circle
from pymc_scores.spaces.integers import COUNTS, Categories, Integers
from pymc_scores.spaces.interval import POSITIVE, REAL, UNIT, Interval
from pymc_scores.spaces.scales import Bound
from pymc_scores.spaces.simplex import SIMPLEX

ROUGH_PAST = "depends on its own past values through a kink or a jump"

# Keyed by the class name of the Op, since PyMC builds some of these classes at run time.
_FIXED: dict[str, Space] = {
    name: support
    for names, support in [
        ("Normal StudentT Cauchy Logistic Gumbel Moyal ExGaussian SkewNormal SkewStudentT", REAL),
        ("MvNormal MvStudentT PrecisionMvNormal MatrixNormal KroneckerNormal CAR GARCH11", REAL),
        ("Exponential Gamma InvGamma LogNormal WeibullBeta HalfNormal HalfCauchy HalfStudentT", POSITIVE),
        ("Beta Kumaraswamy LogitNormal", UNIT),
        ("VonMises", CIRCLE),
        ("Poisson NegBinomial DiscreteWeibull", COUNTS),
        ("Geometric", Integers(1.0)),
        ("Bernoulli", Categories(0.0, 1.0)),
        ("Laplace AsymmetricLaplace Triangular Interpolated", Interval(obstacle=KINK)),
        ("Rice PolyaGamma", replace(POSITIVE, obstacle=NO_CURVATURE)),
        ("Dirichlet StickBreakingWeights", SIMPLEX),
        ("ZeroSumNormal Wishart LKJCorr _LKJCholeskyCov", Interval(obstacle=CONSTRAINED)),
        ("Multinomial DirichletMultinomial", replace(COUNTS, obstacle=CONSTRAINED)),
    ]
    for name in names.split()
}

# No rule is valid for these, the log rule included.
_NO_DENSITY = {
    "Flat": "Flat, which is no sampling distribution. Give the data a proper distribution",
    "HalfFlat": "HalfFlat, which is no sampling distribution. Give the data a proper distribution",
    "ICAR": "an ICAR, whose density is improper and lacks its normaliser. Use pm.CAR, or pms.ScorePotential",
    "Simulator": "a Simulator, whose logp is a random distance, not a density. Write the likelihood out",
    "MinibatchRandomVariable": "rescaled by total_size. Build the model on the whole data, without total_size",
}


def family(rv: Variable) -> str:
    """The name under which the distribution of `rv` is classified, such as "Normal"."""
    names = [cls.__name__.removesuffix("RV") for cls in type(rv.owner.op).__mro__]
    if "CustomDist" in names and not hasattr(rv.owner.op, "fgraph"):
        return "CustomDist"  # its class takes whatever name the user chose
    known = (*_FIXED, *_NO_DENSITY, "CustomSymbolicDist")
    return "CustomSymbolicDist" if "CustomSymbolicDist" in names else next((n for n in names if n in known), names[0])


def unwrap(rv: Variable) -> Variable:
    """Look through reshaping, and through a CustomDist that merely returns another distribution."""
    while rv.owner is not None:
        op = rv.owner.op
        if isinstance(op, DimShuffle | SpecifyShape) and rv.ndim == rv.owner.inputs[0].ndim:
            if isinstance(op, DimShuffle) and op.is_transpose and list(op.shuffle) != list(range(rv.ndim)):
                break
            rv = rv.owner.inputs[0]
        elif family(rv) == "CustomSymbolicDist" and op.inline_logprob:
            inner = op.fgraph.bind(rv.owner.inputs)[rv.index]
            if not _is_random(inner):
                break
            rv = inner
        else:
            break
    return rv


def parameters(rv: Variable) -> list[Variable]:
    """The inputs of a distribution, without its generator and size."""
    return list(rv.owner.op.dist_params(rv.owner))


def support_of(rv: Variable, name: str) -> Space:
    """Classify a distribution. Bounds that depend on anything but constants and data count as moving."""
    rv = unwrap(rv)
    op = rv.owner.op
    if isinstance(op, DimShuffle):  # pymc.dims transposes a variable, and not its parameters
        space = support_of(rv.owner.inputs[0], name)
        return replace(space, lower=_shuffled(space.lower, op), upper=_shuffled(space.upper, op))
    kind = family(rv)
    inputs = rv.owner.inputs
    discrete = not rv.dtype.startswith("float")
    base = Integers() if discrete else REAL
    if kind in _NO_DENSITY:
        raise ScoreError(f"'{name}' is {_NO_DENSITY[kind]}.")
    if kind in _FIXED:
        return _FIXED[kind]
    match kind:
        case "Uniform" | "DiscreteUniform" | "TruncatedNormal":
            return _between(base, *inputs[-2:])
        case "Truncated":
            inner = rv.owner.op.base_rv_op.make_node(*inputs[:-2]).default_output()
            return _between(support_of(inner, name), *inputs[-2:])
        case "Wald" | "Pareto":
            return _between(base, inputs[-1], np.inf)
        case "Binomial" | "BetaBinomial":
            return _between(base, 0, parameters(rv)[0])
        case "HyperGeometric":
            good, bad, drawn = parameters(rv)
            return _between(base, pt.maximum(0, drawn - bad), pt.minimum(good, drawn))
        case "Categorical":
            return Categories(0.0, _last_length(inputs[-1]) - 1.0)
        case "DiscreteMarkovChain":
            return Categories(0.0, _last_length(inputs[0]) - 1.0)
        case "DiracDelta":
            return _between(base, inputs[-1], inputs[-1]) if discrete else Interval(obstacle=ATOM)
        case "Censored" if discrete:  # the mass beyond a bound moves onto it, which leaves an ordinary pmf
            return _between(support_of(inputs[0], name), *inputs[-2:])
        case "Censored":
            return replace(base, obstacle="is censored, which puts an atom at each bound")
        case "Mixture" | "_Hurdle":
            return _mixture(
                [_component(c, name, inputs[2:]) for c in inputs[2:]], discrete, shared_axis=len(inputs) == 3
            )
        case "AutoRegressive":
            return _series(name, inputs[2])
        case "RandomWalk":
            return _series(name, *inputs[:2])
        case "EulerMaruyama":
            return _diffusion(rv, _series(name, inputs[0]))
    return replace(base, declared=False)


def censoring_bounds(rv: Variable) -> tuple[list[np.ndarray], Space] | None:
    """The fixed bounds of a pm.Censored, and the support of what it censors."""
    bounds = [_fixed_value(bound) for bound in rv.owner.inputs[-2:]] if family(rv) == "Censored" else [None]
    return None if any(bound is None for bound in bounds) else (bounds, support_of(rv.owner.inputs[0], ""))  # type: ignore[return-value]


def with_constant(rv: Variable, logp: Variable) -> Variable:
    """PyMC's log density of `rv`, with any constant that it leaves out."""
    if family(rv) != "CAR":
        return logp
    return logp + 0.5 * pt.log(adjacency(rv).sum(axis=-1) / (2 * np.pi)).sum()


def adjacency(car: Variable) -> Variable:
    """The matrix W of a CAR. PyMC makes a sparse one dense too, for its eigenvalues."""
    matrix = parameters(car)[1]
    return dense_from_sparse(matrix) if isinstance(matrix.type, SparseTensorType) else matrix


def _shuffled(bound: Bound, op: DimShuffle) -> Bound:
    return evaluate([op(pt.atleast_Nd(pt.constant(bound), n=op.input_ndim))])[0] if np.ndim(bound) else bound


def _component(rv: Variable, name: str, components: list[Variable]) -> Space:
    """Beside a circular component, a Uniform(−π, π) is the uniform distribution on the circle."""
    space = support_of(rv, name)
    whole_turn = family(unwrap(rv)) == "Uniform" and all(np.allclose(end, np.pi) for end in (-space.lower, space.upper))
    return CIRCLE if whole_turn and any(isinstance(support_of(c, name), Circle) for c in components) else space


def _diffusion(rv: Variable, space: Space) -> Space:
    """The data pass through the user's drift and diffusion, which need not be smooth."""
    past = pt.vector()
    graphs = rv.owner.op.sde_fn(past, *(p[..., None] for p in rv.owner.inputs[2:-1]))
    rough = has_break([pt.as_tensor(graph) for graph in graphs], past)
    return replace(space, obstacle=space.obstacle or ROUGH_PAST) if rough else space


def _is_random(var: Variable) -> bool:
    return var.owner is not None and isinstance(var.owner.op, RandomVariable | SymbolicRandomVariable)


def _fixed_value(bound: Variable | float) -> np.ndarray | None:
    def is_fixed(var: Variable) -> bool:
        return not any(
            _is_random(v) or (v.owner is None and not isinstance(v, Constant | SharedVariable))
            for v in ancestors([var])
        )

    bound = pt.as_tensor(bound)
    if not is_fixed(bound):
        # A fixed bound may have been broadcast against a parameter, and then depends only on its shape.
        while bound.owner and type(getattr(bound.owner.op, "scalar_op", None)).__name__ == "Second":
            bound = bound.owner.inputs[1]
        bound = bound if is_fixed(bound) else rewrite_pregrad(clone_replace(bound))
    return np.asarray(bound.eval(mode="FAST_COMPILE"), float) if is_fixed(bound) else None


def _last_length(var: Variable) -> float:
    if var.type.shape[-1] is not None:
        return var.type.shape[-1]
    (length,) = constant_fold([var.shape[-1]], raise_not_constant=False)
    return float(length.eval(mode="FAST_COMPILE") if isinstance(length, Variable) else length)


def _between(support: Space, lower: Variable | float, upper: Variable | float) -> Space:
    low = _fixed_value(lower)
    high = _fixed_value(upper)
    if low is None or high is None:
        return replace(support, obstacle=MOVING)
    support = REAL if isinstance(support, Circle) else support
    for bound, value in ((pt.as_tensor(lower), low), (pt.as_tensor(upper), high)):
        if any(isinstance(v, SharedVariable) and hasattr(v, "dtype") for v in ancestors([bound])):
            support = replace(support, sources=(*support.sources, (bound, value)))
    return replace(support, lower=np.maximum(support.lower, low), upper=np.minimum(support.upper, high))


def _mixture(parts: list[Space], discrete: bool, shared_axis: bool) -> Space:
    lows = [np.asarray(p.lower) for p in parts]
    highs = [np.asarray(p.upper) for p in parts]
    if shared_axis:  # one distribution whose last axis runs over the components
        lows, highs = (list(np.moveaxis(np.atleast_1d(b[0]), -1, 0)) for b in (lows, highs))
    lower = reduce(np.minimum, lows)
    upper = reduce(np.maximum, highs)
    obstacle = next((p.obstacle for p in parts if p.obstacle), None)
    kinds = {type(p) for p in parts}
    if not discrete and obstacle is None:
        same_ends = all(np.all(b == lower) for b in lows) and all(np.all(b == upper) for b in highs)
        if any(p.discrete for p in parts):
            obstacle = ATOM
        elif not same_ends or len(kinds) > 1:
            obstacle = "mixes components with different supports, so its density has a jump or a kink"
    kind = kinds.pop() if len(kinds) == 1 else Integers if discrete else Interval
    sources = tuple(source for p in parts for source in p.sources)
    return kind(lower, upper, obstacle, declared=all(p.declared for p in parts), sources=sources)


def _series(name: str, *pieces: Variable) -> Space:
    parts = [REAL if family(piece) == "Flat" else support_of(piece, name) for piece in pieces]
    obstacle = next((p.obstacle for p in parts if p.obstacle), None)
    if any(p.bounded for p in parts):
        obstacle = obstacle or "is a series with a bounded first value or bounded steps"
    return type(parts[-1])(obstacle=obstacle, declared=all(p.declared for p in parts))


def variance_of(sd: Variable) -> Variable:
    """NaN where `sd` is negative, since the model has no density there."""
    return pt.where(sd < 0, np.nan, sd.astype("float64") ** 2)
