"""The sample space of each PyMC distribution, and whether a local rule is proper on it."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.pytensorf import constant_fold, rewrite_pregrad
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import SpecifyShape

from pymc_scores.errors import ScoreError
from pymc_scores.rules.choice import DataKind


@dataclass(frozen=True, eq=False)
class Space:
    """A sample space. The bounds broadcast against the data, and include their ends for integers."""

    kind: DataKind = "continuous"
    lower: Any = -np.inf
    upper: Any = np.inf
    obstacle: str | None = None  # why only the log rule is valid, as a predicate of the variable
    declared: bool = field(default=True, kw_only=True)  # False if nothing says what the support is
    # The (graph, value) of each bound that was read from pm.Data, and so may change.
    sources: tuple[tuple[Variable, np.ndarray], ...] = field(default=(), kw_only=True)

    @property
    def discrete(self) -> bool:
        return self.kind in ("counts", "categories")

    @property
    def binary(self) -> bool:
        return self.discrete and bool(np.all(np.subtract(self.upper, self.lower) <= 1))

    def contains(self, y: np.ndarray) -> np.ndarray:
        """Whether each value can be scored: the ends of a continuous support are infinitely far away."""
        if self.discrete:
            return (y >= self.lower) & (y <= self.upper) & (y == np.round(y))
        return (y > self.lower) & (y < self.upper)

    def __str__(self) -> str:
        bounds = f"{np.min(self.lower):g}, {np.max(self.upper):g}"
        return f"the integers in [{bounds}]" if self.discrete else f"({bounds})"


REAL, POSITIVE, UNIT = Space(), Space(lower=0.0), Space(lower=0.0, upper=1.0)
COUNTS = Space("counts", 0.0)
_NAMED = {"real": REAL, "positive": POSITIVE, "unit": UNIT, "circular": Space("circular"), "counts": COUNTS}

KINK = "has a kink in its density"
ATOM = "has an atom (a value with a probability of its own) among continuous data"
MOVING = "has a support that moves with a parameter"
CONSTRAINED = "has coordinates that are tied by a constraint"

# Keyed by the class name of the Op, since PyMC builds some of these classes at run time.
_FIXED: dict[str, Space] = {
    name: support
    for names, support in [
        ("Normal StudentT Cauchy Logistic Gumbel Moyal ExGaussian SkewNormal SkewStudentT", REAL),
        ("MvNormal MvStudentT PrecisionMvNormal MatrixNormal KroneckerNormal CAR GARCH11", REAL),
        ("Exponential Gamma InvGamma LogNormal WeibullBeta HalfNormal HalfCauchy HalfStudentT", POSITIVE),
        ("Beta Kumaraswamy LogitNormal", UNIT),
        ("VonMises", _NAMED["circular"]),
        ("Poisson NegBinomial DiscreteWeibull", COUNTS),
        ("Geometric", Space("counts", 1.0)),
        ("Bernoulli", Space("categories", 0.0, 1.0)),
        ("Laplace AsymmetricLaplace Triangular Interpolated", Space(obstacle=KINK)),
        ("Rice PolyaGamma", replace(POSITIVE, obstacle="has a density without a second derivative in PyMC")),
        ("Dirichlet StickBreakingWeights ZeroSumNormal", Space(obstacle=CONSTRAINED)),
        ("Wishart LKJCorr _LKJCholeskyCov", Space(obstacle=CONSTRAINED)),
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


def parse_support(support: Any) -> Space:
    """Read the ``support=`` argument."""
    if isinstance(support, Space):
        return support
    if isinstance(support, str) and support in _NAMED:
        return _NAMED[support]
    if isinstance(support, range) and support.step == 1 and len(support) > 1:
        return Space("counts", float(support[0]), float(support[-1]))
    if isinstance(support, tuple | list) and len(support) == 2:
        lower, upper = (np.asarray(end if b is None else b, float) for b, end in zip(support, (-np.inf, np.inf)))
        if np.all(lower < upper):
            return Space("continuous", lower, upper)
    raise ScoreError(
        f"support={support!r} is not a sample space. Use one of {list(_NAMED)}, a pair (lower, upper) with "
        "lower < upper, or a range of consecutive integers."
    )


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
    while isinstance(rv.owner.op, DimShuffle):
        rv = rv.owner.inputs[0]
    rv = unwrap(rv)
    kind, inputs = family(rv), rv.owner.inputs
    discrete = not rv.dtype.startswith("float")
    base = Space("counts") if discrete else REAL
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
            return Space("categories", 0.0, _last_length(inputs[-1]) - 1.0)
        case "DiracDelta":
            return _between(base, inputs[-1], inputs[-1]) if discrete else Space(obstacle=ATOM)
        case "Censored":
            return replace(base, obstacle="is censored, which puts an atom at each bound")
        case "Mixture" | "_Hurdle":
            return _mixture([support_of(c, name) for c in inputs[2:]], discrete, shared_axis=len(inputs) == 3)
        case "AutoRegressive":
            return _series(name, inputs[2])
        case "RandomWalk":
            return _series(name, *inputs[:2])
        case "EulerMaruyama":
            return _series(name, inputs[0])
    return replace(base, declared=False)


def narrowest(supports: list[Space]) -> Space:
    """The sample space that several models of the same data have in common."""
    kinds = {s.kind for s in supports}
    kind = next(k for k in ("categories", "counts", "continuous", "circular") if k in kinds)
    lower, upper = (
        reduce(np.maximum, (s.lower for s in supports)),
        reduce(np.minimum, (s.upper for s in supports)),
    )
    return Space(kind, lower, upper)  # type: ignore[arg-type]


def _is_random(var: Variable) -> bool:
    return var.owner is not None and isinstance(var.owner.op, RandomVariable | SymbolicRandomVariable)


def _fixed_value(bound: Any) -> np.ndarray | None:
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


def _between(support: Space, lower: Any, upper: Any) -> Space:
    low, high = _fixed_value(lower), _fixed_value(upper)
    if low is None or high is None:
        return replace(support, obstacle=MOVING)
    kind = "continuous" if support.kind == "circular" else support.kind
    for bound, value in ((pt.as_tensor(lower), low), (pt.as_tensor(upper), high)):
        if any(isinstance(v, SharedVariable) and hasattr(v, "dtype") for v in ancestors([bound])):
            support = replace(support, sources=(*support.sources, (bound, value)))
    return replace(support, kind=kind, lower=np.maximum(support.lower, low), upper=np.minimum(support.upper, high))


def _mixture(parts: list[Space], discrete: bool, shared_axis: bool) -> Space:
    lows, highs = [np.asarray(p.lower) for p in parts], [np.asarray(p.upper) for p in parts]
    if shared_axis:  # one distribution whose last axis runs over the components
        lows, highs = (list(np.moveaxis(np.atleast_1d(b[0]), -1, 0)) for b in (lows, highs))
    lower, upper = reduce(np.minimum, lows), reduce(np.maximum, highs)
    obstacle = next((p.obstacle for p in parts if p.obstacle), None)
    kinds = {p.kind for p in parts}
    if not discrete and obstacle is None:
        same_ends = all(np.all(b == lower) for b in lows) and all(np.all(b == upper) for b in highs)
        if any(p.discrete for p in parts):
            obstacle = ATOM
        elif not same_ends or len(kinds) > 1:
            obstacle = "mixes components with different supports, so its density has a jump or a kink"
    kind = kinds.pop() if len(kinds) == 1 else ("counts" if discrete else "continuous")
    sources = tuple(source for p in parts for source in p.sources)
    return Space(kind, lower, upper, obstacle, declared=all(p.declared for p in parts), sources=sources)


def _series(name: str, *pieces: Variable) -> Space:
    parts = [REAL if family(piece) == "Flat" else support_of(piece, name) for piece in pieces]
    obstacle = next((p.obstacle for p in parts if p.obstacle), None)
    if any(np.isfinite(p.lower).any() or np.isfinite(p.upper).any() for p in parts):
        obstacle = obstacle or "is a series with a bounded first value or bounded steps"
    return Space(parts[-1].kind, obstacle=obstacle, declared=all(p.declared for p in parts))
