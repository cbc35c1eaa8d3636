"""Integrate out the Normal group effects of a Poisson, binomial or negative binomial mixed model.

An example is y ~ Poisson(exp(x·β + u[group])) with u ~ Normal(0, σ). Given the rows of its group that came before it, a
row's density is the ratio of two integrals over that group's effect: one with the row, and one without.

`quadrature.py` does such integrals for any likelihood, but only for a whole group at once. For these three families,
compiled loops are several times as fast, and so can afford an integral for each row.

A model is held as its `Factors`: the log densities of its variables, as PyTensor graphs. This file reads the family,
the linear predictor η and the groups from those graphs. If all is as expected, it puts the integrals of `glmm_ops.py`
in place of the effects. Otherwise it returns the model unchanged, and the effects are left to other methods.
"""

from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.gradient import pushforward
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.tensor.shape import SpecifyShape

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified, simplified_together
from pymc_scores.graph.certificate import Pieces, random_points, rewritten
from pymc_scores.graph.factors import Factors, Marginal, Observed, Parameter
from pymc_scores.graph.families import family, parameters
from pymc_scores.graph.links import with_exact_tails
from pymc_scores.graph.operations import depends_on, has_break, operation
from pymc_scores.marginalise.discrete import discrete
from pymc_scores.marginalise.glmm_ops import LogPredictives, WeightedTotal
from pymc_scores.marginalise.quadrature import MIN_UNITS
from pymc_scores.marginalise.units import readers

# An integral costs about as much as twenty evaluations of a group's rows. To predict single rows, that is repaid only
# if the effects are many, their groups are small, and few parameters are left for the particle sampler.
MANY_GROUPS = 20
SMALL_GROUP = 16  # rows, on average
FEW_PARAMETERS = 16
HUGE_COUNT = 100_000  # Beyond this, rounding would swamp the differences between the densities of neighbouring counts.


class NotCanonical(Exception):
    """The likelihood is not of a family handled here, or the effect does not enter through a log or logit link."""


@dataclass(frozen=True, eq=False)
class Counts:
    """A likelihood in the form that `glmm_integrals.py` takes. Both graphs have one element for each row."""

    family: str  # "POISSON", "BINOMIAL" or "NEGATIVE_BINOMIAL"
    predictor: Variable  # η
    size: Variable  # the trials of a binomial, or the α of a negative binomial; a Poisson ignores it

    def log_constant(self, value: Variable, size: Variable) -> Variable:
        """The term of the log density that is free of η. It is −∞ outside the support."""
        value = value.astype("float64")
        term = -pt.gammaln(value + 1)
        if self.family == "BINOMIAL":
            term += pt.gammaln(size + 1) - pt.gammaln(size - value + 1)
        if self.family == "NEGATIVE_BINOMIAL":
            term += pt.where(size > 0, pt.gammaln(size + value) - pt.gammaln(size), -np.inf)
        return term

    def log_density(self, value: Variable, predictor: Variable) -> Variable:
        """The log density of every row, in the form that the compiled loops use: y·η − cumulant(η) + constant."""
        trials = self.size + value if self.family == "NEGATIVE_BINOMIAL" else self.size
        cumulant = pt.exp(predictor) if self.family == "POISSON" else trials * pt.softplus(predictor)
        return value * predictor - cumulant + self.log_constant(value, self.size)


def without_count_effects(factors: Factors, scored: list[str], *, for_single_rows: bool) -> Factors:
    """The model without its largest set of such effects, or as it was if it has none.

    `scored` names the observed variables that are to be predicted. If the model is wanted `for_single_rows`, as it is
    for a score, effects are kept where the particle sampler does better.
    """
    latents = [p for p in factors.parameters if p.role == "latent" and family(p.dist) == "Normal" and not p.transformed]
    if not latents or discrete(factors):  # A model with a discrete free variable is left as it is.
        return factors
    latent = max(latents, key=lambda p: p.size)
    # The effects must number at least MIN_UNITS, and be read by just one variable: a vector with a PyMC distribution.
    observed = readers(factors, [latent], scored)
    if latent.size < MIN_UNITS or len(observed) != 1 or observed[0].dist is None or observed[0].data.ndim != 1:
        return factors
    if for_single_rows and not _suits_single_rows(factors, latent, observed[0]):
        return factors
    try:
        return _integrated(factors, latent, observed[0], as_counts(observed[0], [latent]))
    except NotCanonical:
        return factors


def _suits_single_rows(factors: Factors, latent: Parameter, observed: Observed) -> bool:
    """Whether an integral for each row is both accurate, and faster than sampling the effects."""
    others = sum(p.size for p in factors.parameters) - latent.size
    has_small_groups = latent.size >= MANY_GROUPS and len(observed.data) <= SMALL_GROUP * latent.size
    return has_small_groups and others <= FEW_PARAMETERS and observed.data.max() <= HUGE_COUNT


def _integrated(factors: Factors, latent: Parameter, observed: Observed, counts: Counts) -> Factors:
    """The model without `latent`. It is unchanged if the data are predictors too, or η is not linear in the effects."""
    if depends_on([counts.predictor, counts.size, latent.logp], *(o.value for o in factors.observed)):
        return factors

    # The effects are location + scale·z for a standard Normal z, so the predictor is offset + slope·z.
    shape = latent.initial.shape
    location, scale = (pt.broadcast_to(v, shape).astype(latent.value.dtype) for v in parameters(latent.dist))
    offset = clone_replace(counts.predictor, {latent.value: location})
    # A pushforward is a directional derivative: here, the change in η when each effect moves by its scale.
    slope = pushforward(counts.predictor, latent.value, scale, "ignore")
    offset, slope = simplified_together([offset, slope])
    if depends_on([slope, counts.size], latent.value):
        return factors
    groups = _groups(factors, latent, counts.predictor)

    # `pieces` holds our log p(y, effects) at one random z. `rewritten` compares it with the model's own, and returns
    # the model unchanged if the two differ, as they do if a row reads several effects.
    z = np.random.default_rng(0).normal(0, 2, shape)
    log_prior = (-(z**2) / 2 - np.log(2 * np.pi) / 2 - pt.log(scale)).sum()
    log_likelihood = counts.log_density(observed.value, offset + slope * z.ravel()[groups]).sum()
    pieces = Pieces(log_prior + log_likelihood, {latent.value: location + scale * z})
    marginal = observed.with_marginal(_marginal(observed, counts, offset, slope, groups), latent.name)
    return rewritten(factors, [latent], [marginal], "by quadrature", pieces)


def _groups(factors: Factors, latent: Parameter, predictor: Variable) -> np.ndarray:
    """The effect that each row reads, if it reads only one.

    When effect g moves by g, its rows move g times as far as when every effect moves by 1. A row that does not move can
    go with any group, provided that it would not move at other parameters either. That is in doubt if η has a kink in
    them, as in effect × max(t − c, 0), and `NotCanonical` is then raised.
    """
    numbers = np.arange(latent.size, dtype=latent.value.dtype).reshape(latent.initial.shape)
    moves = [pushforward(predictor, latent.value, pt.constant(by), "ignore") for by in (numbers, np.ones_like(numbers))]
    by_number, by_one = evaluate(moves, random_points(factors, count=1)[0])
    if (by_one == 0).any() and any(has_break([predictor], p.value) for p in factors.parameters):
        raise NotCanonical
    with np.errstate(all="ignore"):
        return np.nan_to_num(by_number / by_one).round().clip(0, latent.size - 1).astype(np.int64)


def _marginal(observed: Observed, counts: Counts, offset: Variable, slope: Variable, groups: np.ndarray) -> Marginal:
    """Graphs for the log density of any rows given those that came before them, and for a weighted sum of those."""
    rows, value = observed.new_rows()  # These stand for the numbers of the rows that are asked for, and their values.
    arrivals = pt.lvector()  # This stands for the step at which each row of the data arrives.
    weights = pt.dvector()
    data = pt.constant(observed.data)
    inputs = [offset, slope, counts.size, data, pt.constant(groups), arrivals]
    size = counts.size[rows]
    logp = LogPredictives(counts.family)(*inputs, rows, value) + counts.log_constant(value, size)
    all_weights = pt.zeros(len(groups), dtype="float64")[rows].set(weights)
    total, *_ = WeightedTotal(counts.family)(*inputs, all_weights)
    total += pt.dot(counts.log_constant(data[rows], size), weights)
    return Marginal(rows, value, logp, weights=weights, total=total, arrivals=arrivals)


def as_counts(observed: Observed, latents: list[Parameter]) -> Counts:
    """Read the family, predictor and size from the parameters of PyMC's distribution, or raise `NotCanonical`."""
    name = family(observed.dist)
    if name not in ("Poisson", "Bernoulli", "Binomial", "NegBinomial"):
        raise NotCanonical
    # The last parameter is the mean or the probability, and any before it is the size. `with_exact_tails` removes the
    # guard by which Bambi holds a probability just off 0 and 1, which would hide the link.
    *sizes, last = (with_exact_tails(v) for v in parameters(observed.dist))
    size = sizes[0] if sizes else pt.constant(1.0)
    if name == "Poisson":
        kind = "POISSON"
        predictor = _logarithm(last, [p.value for p in latents])
    elif name == "NegBinomial":
        kind = "NEGATIVE_BINOMIAL"
        # PyMC's p is α/(μ + α), so its log odds are minus those of the count's own probability.
        (log_odds,) = _inputs_of(simplified(last), ps.math.Sigmoid)
        predictor = -log_odds
    else:
        kind = "BINOMIAL"
        (predictor,) = _inputs_of(simplified(last), ps.math.Sigmoid)
    if predictor.ndim != 1 or size.ndim > 1:
        raise NotCanonical
    shape = observed.data.shape
    return Counts(kind, simplified(predictor.astype("float64")), pt.broadcast_to(size, shape).astype("float64"))


def _logarithm(mean: Variable, latents: list[Variable]) -> Variable:
    """The log of a product in which the latents enter only through exp, as in exposure × exp(η)."""
    if not depends_on([mean], *latents):
        return pt.log(mean.astype("float64"))
    node = _unwrapped(mean).owner
    if node and isinstance(operation(node), ps.Mul):
        return pt.add(*(_logarithm(factor, latents) for factor in node.inputs))
    if node and isinstance(operation(node), ps.TrueDiv):
        return _logarithm(node.inputs[0], latents) - _logarithm(node.inputs[1], latents)
    (exponent,) = _inputs_of(mean, ps.Exp)
    return exponent


def _inputs_of(variable: Variable, kind: type) -> list[Variable]:
    """The inputs of the operation that made the variable, which must be of this kind."""
    node = _unwrapped(variable).owner
    if node is None or not isinstance(operation(node), kind):
        raise NotCanonical
    return node.inputs


def _unwrapped(variable: Variable) -> Variable:
    """The variable before the operations that change none of its values."""
    while variable.owner and isinstance(operation(variable.owner), ps.Identity | ps.Cast | ViewOp | SpecifyShape):
        variable = variable.owner.inputs[0]
    return variable
