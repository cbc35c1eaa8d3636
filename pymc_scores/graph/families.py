"""Find the sample space of any PyMC distribution, and whether anything in its density rules out a local score.

A local scoring rule, such as Hyvärinen's, judges a density by its derivatives at the observed value, or by its ratios
at neighbouring counts. It needs to know where the data can lie, and is proper only if the density is smooth there.
`support_of` returns both facts as a `Space`. A Gamma gives the positive half-line. A Laplace gives the real line with
an `obstacle`, which is a phrase for the user such as "has a kink in its density". A distribution that is not listed
here gives a space with ``declared=False``, and its density is then checked numerically elsewhere.

The *family* of a distribution is the name of its Op's class without the suffix "RV", such as "Normal".
"""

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

ROUGH_PAST = "depends on its own past values through a kink or a jump"  # the obstacle of such a diffusion

# The families whose sample space does not depend on their parameters. They are given by name, since PyMC builds some
# of their classes at run time.
_FAMILIES_BY_SPACE: list[tuple[str, Space]] = [
    ("Normal StudentT Cauchy Logistic Gumbel Moyal ExGaussian SkewNormal SkewStudentT", REAL),
    ("MvNormal MvStudentT PrecisionMvNormal MatrixNormal KroneckerNormal CAR GARCH11", REAL),
    ("Exponential Gamma InvGamma LogNormal WeibullBeta HalfNormal HalfCauchy HalfStudentT", POSITIVE),
    ("Beta Kumaraswamy LogitNormal", UNIT),
    ("VonMises", CIRCLE),
    ("Poisson NegBinomial DiscreteWeibull", COUNTS),
    ("Geometric", Integers(lower=1.0)),
    ("Bernoulli", Categories(lower=0.0, upper=1.0)),
    ("Laplace AsymmetricLaplace Triangular Interpolated", Interval(obstacle=KINK)),
    ("Rice PolyaGamma", replace(POSITIVE, obstacle=NO_CURVATURE)),
    ("Dirichlet StickBreakingWeights", SIMPLEX),
    ("ZeroSumNormal Wishart LKJCorr _LKJCholeskyCov", Interval(obstacle=CONSTRAINED)),
    ("Multinomial DirichletMultinomial", replace(COUNTS, obstacle=CONSTRAINED)),
]
_FIXED = {name: space for names, space in _FAMILIES_BY_SPACE for name in names.split()}

# These have no normalised density, so no rule is valid for them, not even the log rule. Each text ends an error.
_NO_DENSITY = {
    "Flat": "Flat, which is no sampling distribution. Give the data a proper distribution",
    "HalfFlat": "HalfFlat, which is no sampling distribution. Give the data a proper distribution",
    "ICAR": "an ICAR, whose density is improper and lacks its normaliser. Use pm.CAR, or pms.ScorePotential",
    "Simulator": "a Simulator, whose logp is a random distance, not a density. Write the likelihood out",
    "MinibatchRandomVariable": "rescaled by total_size. Build the model on the whole data, without total_size",
}


def family(rv: Variable) -> str:
    """The name under which the distribution of `rv` is classified, such as "Normal".

    A subclass of a family with a fixed sample space counts as that family. A ``pm.CustomDist`` is "CustomSymbolicDist"
    if it is built from other distributions, and otherwise "CustomDist".
    """
    names = [cls.__name__.removesuffix("RV") for cls in type(rv.owner.op).__mro__]
    # The class of a CustomDist takes whatever name the user chose, which may be that of a real family.
    if "CustomDist" in names and not hasattr(rv.owner.op, "fgraph"):
        return "CustomDist"
    if "CustomSymbolicDist" in names:
        return "CustomSymbolicDist"
    for name in names:
        if name in _FIXED or name in _NO_DENSITY:
            return name
    return names[0]


def unwrap(rv: Variable) -> Variable:
    """The distribution inside any wrappers that leave it the same.

    Those are a statement of its shape, a DimShuffle that transposes nothing, and a CustomDist that merely returns
    another distribution.
    """
    while rv.owner is not None:
        op = rv.owner.op
        if isinstance(op, DimShuffle | SpecifyShape) and rv.ndim == rv.owner.inputs[0].ndim:
            if isinstance(op, DimShuffle) and op.is_transpose and list(op.shuffle) != list(range(rv.ndim)):
                break
            rv = rv.owner.inputs[0]
        elif family(rv) == "CustomSymbolicDist" and op.inline_logprob:
            # PyMC derives the density of such a CustomDist from its inner graph, which is applied here to its inputs.
            inner = op.fgraph.bind(rv.owner.inputs)[rv.index]
            if not _is_random(inner):
                break
            rv = inner
        else:
            break
    return rv


def parameters(rv: Variable) -> list[Variable]:
    """The inputs of a distribution, without its random generator and its size."""
    return list(rv.owner.op.dist_params(rv.owner))


def support_of(rv: Variable, name: str) -> Space:
    """The sample space of a distribution, with any obstacle to a local rule. `name` is the variable's, for errors.

    A bound that depends on anything but constants and data, as in Uniform(0, θ), is an obstacle.
    """
    rv = unwrap(rv)
    op = rv.owner.op
    if isinstance(op, DimShuffle):  # pymc.dims transposes a variable but not its parameters, so the bounds must follow.
        space = support_of(rv.owner.inputs[0], name)
        return replace(space, lower=_shuffled(space.lower, op), upper=_shuffled(space.upper, op))
    kind = family(rv)
    if kind in _NO_DENSITY:
        raise ScoreError(f"'{name}' is {_NO_DENSITY[kind]}.")
    if kind in _FIXED:
        return _FIXED[kind]
    # The positions below are those of PyMC's Ops. Where there are two bounds, they are the last two inputs.
    inputs = rv.owner.inputs
    discrete = not rv.dtype.startswith("float")
    unbounded = Integers() if discrete else REAL
    match kind:
        case "Uniform" | "DiscreteUniform" | "TruncatedNormal":
            return _between(unbounded, *inputs[-2:])
        case "Truncated":
            untruncated = op.base_rv_op.make_node(*inputs[:-2]).default_output()
            return _between(support_of(untruncated, name), *inputs[-2:])
        case "Wald" | "Pareto":  # The last input is the Wald's shift alpha, or the Pareto's minimum m.
            return _between(unbounded, lower=inputs[-1], upper=np.inf)
        case "Binomial" | "BetaBinomial":
            return _between(unbounded, lower=0, upper=parameters(rv)[0])
        case "HyperGeometric":
            good, bad, drawn = parameters(rv)
            return _between(unbounded, lower=pt.maximum(0, drawn - bad), upper=pt.minimum(good, drawn))
        case "Categorical":  # The last input holds the probabilities.
            return Categories(lower=0.0, upper=_last_length(inputs[-1]) - 1.0)
        case "DiscreteMarkovChain":  # The first input is the transition matrix.
            return Categories(lower=0.0, upper=_last_length(inputs[0]) - 1.0)
        case "DiracDelta":
            return _between(unbounded, inputs[-1], inputs[-1]) if discrete else Interval(obstacle=ATOM)
        case "Censored" if discrete:  # The mass beyond a bound moves onto it, which leaves an ordinary pmf.
            return _between(support_of(inputs[0], name), *inputs[-2:])
        case "Censored":
            return replace(unbounded, obstacle="is censored, which puts an atom at each bound")
        case "Mixture" | "_Hurdle":  # The components follow the random generator and the weights.
            return _mixture_space(inputs[2:], name, discrete=discrete)
        case "AutoRegressive":  # The distribution of the first values follows the coefficients and the noise's scale.
            return _series_space(name, inputs[2])
        case "RandomWalk":  # The inputs begin with the distributions of the first value and of the steps.
            return _series_space(name, *inputs[:2])
        case "EulerMaruyama":  # The first input is the distribution of the first value.
            return _diffusion_space(rv, _series_space(name, inputs[0]))
    return replace(unbounded, declared=False)


def censoring_bounds(rv: Variable) -> tuple[list[np.ndarray], Space] | None:
    """The lower and upper bounds of a ``pm.Censored``, and the sample space of the distribution that it censors.

    It is None for any other distribution, and if a bound depends on a parameter.
    """
    if family(rv) != "Censored":
        return None
    lower, upper = (_fixed_value(bound) for bound in rv.owner.inputs[-2:])
    if lower is None or upper is None:
        return None
    return [lower, upper], support_of(rv.owner.inputs[0], name="")


def with_constant(rv: Variable, logp: Variable) -> Variable:
    """PyMC's log density `logp` of `rv`, plus the normalising constant that PyMC leaves out if `rv` is a CAR."""
    if family(rv) != "CAR":
        return logp
    n_neighbours = adjacency(rv).sum(axis=-1)
    return logp + 0.5 * pt.log(n_neighbours / (2 * np.pi)).sum()


def adjacency(car: Variable) -> Variable:
    """The adjacency matrix W of a CAR, in dense form. PyMC needs that form anyway, for the eigenvalues."""
    matrix = parameters(car)[1]
    return dense_from_sparse(matrix) if isinstance(matrix.type, SparseTensorType) else matrix


def variance_of(sd: Variable) -> Variable:
    """The square of a standard deviation, or NaN where that is negative, since the model has no density there."""
    return pt.where(sd < 0, np.nan, sd.astype("float64") ** 2)


def _between(support: Space, lower: Variable | float, upper: Variable | float) -> Space:
    """The part of `support` between two bounds. If a bound depends on a parameter, it is `support` with an obstacle."""
    low = _fixed_value(lower)
    high = _fixed_value(upper)
    if low is None or high is None:
        return replace(support, obstacle=MOVING)
    if isinstance(support, Circle):  # An arc has two ends, so it is an ordinary interval.
        support = REAL
    for bound, value in ((pt.as_tensor(lower), low), (pt.as_tensor(upper), high)):
        # The space remembers a bound that comes from pm.Data, since the user may change that later.
        if any(isinstance(v, SharedVariable) and hasattr(v, "dtype") for v in ancestors([bound])):
            support = replace(support, sources=(*support.sources, (bound, value)))
    return replace(support, lower=np.maximum(support.lower, low), upper=np.minimum(support.upper, high))


def _mixture_space(components: list[Variable], name: str, *, discrete: bool) -> Space:
    """The smallest space that holds all the components of a mixture.

    A continuous mixture is smooth only if its components are, and all have the same support.
    """
    parts = [_component_space(component, name, components) for component in components]
    lows = [np.asarray(part.lower) for part in parts]
    highs = [np.asarray(part.upper) for part in parts]
    if len(parts) == 1:  # The mixture is given as one distribution, whose last axis runs over the components.
        lows = list(np.moveaxis(np.atleast_1d(lows[0]), -1, 0))
        highs = list(np.moveaxis(np.atleast_1d(highs[0]), -1, 0))
    lower = reduce(np.minimum, lows)
    upper = reduce(np.maximum, highs)
    obstacle = _first_obstacle(parts)
    kinds = {type(part) for part in parts}
    if not discrete and obstacle is None:
        same_ends = all(np.all(low == lower) for low in lows) and all(np.all(high == upper) for high in highs)
        if any(part.discrete for part in parts):
            obstacle = ATOM
        elif not same_ends or len(kinds) > 1:
            obstacle = "mixes components with different supports, so its density has a jump or a kink"
    general_kind = Integers if discrete else Interval
    kind = kinds.pop() if len(kinds) == 1 else general_kind
    sources = tuple(source for part in parts for source in part.sources)
    return kind(lower, upper, obstacle, declared=all(part.declared for part in parts), sources=sources)


def _component_space(rv: Variable, name: str, components: list[Variable]) -> Space:
    """The space of one component of a mixture. A Uniform(−π, π) is circular if another of the `components` is."""
    space = support_of(rv, name)
    is_uniform = family(unwrap(rv)) == "Uniform"
    is_whole_turn = is_uniform and np.allclose(-space.lower, np.pi) and np.allclose(space.upper, np.pi)
    if is_whole_turn and any(isinstance(support_of(other, name), Circle) for other in components):
        return CIRCLE
    return space


def _series_space(name: str, *pieces: Variable) -> Space:
    """The unbounded space of a series, given the distribution of its first value and, if it has one, of its steps."""
    parts = [REAL if family(piece) == "Flat" else support_of(piece, name) for piece in pieces]
    obstacle = _first_obstacle(parts)
    if obstacle is None and any(part.bounded for part in parts):
        obstacle = "is a series with a bounded first value or bounded steps"
    kind = type(parts[-1])
    return kind(obstacle=obstacle, declared=all(part.declared for part in parts))


def _diffusion_space(rv: Variable, space: Space) -> Space:
    """`space`, with an obstacle if the drift or the diffusion of a ``pm.EulerMaruyama`` has a kink or a jump."""
    past = pt.vector()
    # The equation's parameters come after the first value and the number of steps, and before the random generator.
    drift_and_diffusion = rv.owner.op.sde_fn(past, *(p[..., None] for p in rv.owner.inputs[2:-1]))
    is_rough = has_break([pt.as_tensor(graph) for graph in drift_and_diffusion], past)
    return replace(space, obstacle=space.obstacle or ROUGH_PAST) if is_rough else space


def _first_obstacle(spaces: list[Space]) -> str | None:
    return next((space.obstacle for space in spaces if space.obstacle), None)


def _shuffled(bound: Bound, op: DimShuffle) -> Bound:
    """A bound with its axes rearranged by `op`."""
    if np.ndim(bound) == 0:
        return bound
    padded = pt.atleast_Nd(pt.constant(bound), n=op.input_ndim)
    return evaluate([op(padded)])[0]


def _is_random(var: Variable) -> bool:
    return var.owner is not None and isinstance(var.owner.op, RandomVariable | SymbolicRandomVariable)


def _is_fixed(var: Variable) -> bool:
    """Whether a graph depends on nothing but constants and data."""
    for v in ancestors([var]):
        is_symbolic_input = v.owner is None and not isinstance(v, Constant | SharedVariable)
        if is_symbolic_input or _is_random(v):
            return False
    return True


def _fixed_value(bound: Variable | float) -> np.ndarray | None:
    """The present value of a bound, or None if it depends on a parameter."""
    bound = pt.as_tensor(bound)
    if not _is_fixed(bound):
        # A fixed bound may have been broadcast against a parameter, and then depends only on the parameter's shape.
        # PyTensor writes that as Second(parameter, bound), or else its rewrites can often work the shape out.
        while bound.owner and type(getattr(bound.owner.op, "scalar_op", None)).__name__ == "Second":
            bound = bound.owner.inputs[1]
        if not _is_fixed(bound):
            bound = rewrite_pregrad(clone_replace(bound))
    return np.asarray(bound.eval(mode="FAST_COMPILE"), float) if _is_fixed(bound) else None


def _last_length(var: Variable) -> float:
    """The length of the last axis."""
    if var.type.shape[-1] is not None:
        return var.type.shape[-1]
    (length,) = constant_fold([var.shape[-1]], raise_not_constant=False)
    return float(length.eval(mode="FAST_COMPILE") if isinstance(length, Variable) else length)
