"""Turn posterior means into scores, for each kind of scoring rule.

A rule is applied to the predictive density q, which has no closed form. But what the rule needs of q can be written
through posterior means of functions of the parameters, called integrands. For example, let g and h be the first and
second derivatives of the log likelihood in an observed value. Then (log q)′ = E[g] and (log q)″ = E[h + g²] − E[g]²,
under the posterior that includes that value. Rules for counts need ratios of probabilities instead, and the Brier and
Tsallis rules need q on a grid.

An `Estimator` pairs the integrands of one scored variable with the formula that turns their means into scores. The
variable's `Outcome` holds its rule, its support and its data z on the scale that is scored. The model itself
observes the data as v, and the outcome's `slopes` are the first three derivatives of v in z.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from scipy.special import softmax

from pymc_scores.backend.colouring import find_colours
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.checks.weights import Weight
from pymc_scores.errors import ScoreError
from pymc_scores.graph.likelihood import Likelihood
from pymc_scores.graph.operations import depends_on
from pymc_scores.predictive.integrate.marginalised import Marginalised
from pymc_scores.predictive.observers.integrands import Densities, Integrands, Ratios, Slopes
from pymc_scores.predictive.read.outcomes import Outcome
from pymc_scores.rules import DerivativeRule, Log, RatioRule, Rule, Tsallis, Weighted
from pymc_scores.spaces.scales import change_scale, on_scale, sinh_nodes

MAX_ALTERNATIVES = 2 * 10**7  # the most grid points × observations of a Brier or Tsallis score, which are all stored
MAX_COUPLED = 2000  # the most discrete values that depend on each other, since each needs its own evaluation
SLAB = 2**15  # a rule is applied to about this many means of each replicate at once, which bounds the memory
COLOURED_ROWS = 64  # about this many rows are examined to find which values in a row interact

# The grid of a Brier or Tsallis score.
MOST_MISSED = 0.01  # a grid that misses this share of a predictive distribution's mass gets a warning
# Unbounded counts are summed beyond the data's extremes by the total of these three margins.
FIXED_MARGIN = 30
MARGIN_IN_RANGES = 2  # times the range of the data
MARGIN_IN_POISSON_SDS = 10  # times the root of the largest count
QUADRATURE_NODES = 401  # for each continuous observation
FINEST_WIDTH = 1e-4  # the nodes resolve a density as narrow as this share of the data's standard deviation
NODE_REACH = 16  # they extend to sinh(16) times that width, which is over 400 standard deviations
AT_BOUND = 20  # on a log or logit scale, this stands in for the infinite position of a value at a bound
STEEPEST = 1e87  # a node at which the map from that scale is steeper lies where the density has underflowed


@dataclass(frozen=True, eq=False)
class Estimator:
    """How one variable's scores are found from posterior means.

    `formula` builds the PyTensor graph of the scores. It takes the means, with shape (integrands, replicates, values),
    and then each of the `constants`, with shape (any, values). A replicate is one chain, or one batch of draws.
    """

    outcome: Outcome
    integrands: Integrands
    formula: Callable[..., Variable]
    constants: list[np.ndarray] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # warnings about the rule, found at typical parameters

    @cached_property
    def _function(self) -> NumPyFunction:
        """The formula, compiled."""
        inputs = [pt.dtensor3()]
        for constant in self.constants:
            inputs.append(pt.tensor(dtype=constant.dtype.name, shape=(constant.size // self.outcome.z.size, None)))
        return NumPyFunction(inputs, [self.formula(*inputs)])

    def terms(
        self, means: np.ndarray, scored: np.ndarray | None = None, log_weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Jackknife pseudo-values of each value's score, with shape (replicates, values).

        Their mean is the score of the pooled means, less the bias that a nonlinear rule would add, and their spread
        gives the Monte Carlo error. `means` has a leading axis of replicates. Values outside the mask `scored` get 0.
        `log_weights`, with shape (replicates, values), weights the replicates in the pool.
        """
        count = len(means)
        size = self.outcome.z.size
        means = means.reshape(count, -1, size)
        constants = [c.reshape(-1, size) for c in self.constants]
        terms = np.zeros((count, size))
        elements = np.arange(size) if scored is None else np.flatnonzero(scored)
        for slab in np.array_split(elements, 1 + len(elements) * means.shape[1] // SLAB):
            by_replicate = means[:, :, slab].swapaxes(0, 1)
            shares = np.full((count, 1), 1 / count) if log_weights is None else softmax(log_weights[:, slab], axis=0)
            pooled = (shares * by_replicate).sum(axis=1, keepdims=True)
            without_each = (pooled - shares * by_replicate) / (1 - shares) if count > 1 else by_replicate
            (scores,) = self._function(np.concatenate([pooled, without_each], axis=1), *(c[:, slab] for c in constants))
            terms[:, slab] = count * scores[0] - (count - 1) * scores[1:]
        finite = np.isfinite(terms).all(axis=0)
        if not finite.all():
            o = self.outcome.observed
            raise ScoreError(
                f"The score of '{o.name}' is not finite in row {o.rows[finite.argmin() // o.data[0].size]}: the "
                "predictive density is zero or not smooth at or beside that value. Check the row, name the sample "
                'space with support=, or use rule="log".'
            )
        return terms

    def warnings(self, means: np.ndarray, scored: np.ndarray) -> list[str]:
        """The `doubts` or, for a rule that sums over a grid, a warning if the grid misses some predictive mass."""
        if not isinstance(self.integrands, Densities):
            return self.doubts
        pooled = means.mean(axis=0).reshape(self.integrands.count, -1)
        on_grid = pooled[1:]  # The first density is that at the observed value.
        widths = self.constants[0].reshape(len(on_grid), -1)
        miss = np.abs((on_grid * widths).sum(axis=0) - 1)[scored].max()
        if miss < MOST_MISSED:
            return []
        return [
            f"The {type(self.outcome.rule).__name__} score of '{self.outcome.observed.name}' sums over a grid that "
            f'misses {miss:.0%} of a predictive distribution. Use a later start, or rule="log".'
        ]


def estimators_for(
    outcomes: list[Outcome], model: Marginalised, likelihood: Likelihood, thetas: np.ndarray
) -> list[Estimator]:
    """An estimator for each scored variable, but none under the log rule, whose terms the sampler gives directly.

    `model` is the model after latent variables are integrated out, and `likelihood` is its compiled form. `thetas`
    holds a few typical parameter vectors.
    """
    estimators = []
    for outcome in outcomes:
        kind_of_rule = next(parent for parent in type(outcome.rule).__mro__ if parent in ESTIMATORS)
        build = ESTIMATORS[kind_of_rule]
        if build is not None:
            estimators.append(build(outcome.rule, outcome, model, likelihood, thetas))
    return estimators


def _from_slopes(
    rule: DerivativeRule, outcome: Outcome, model: Marginalised, likelihood: Likelihood, thetas: np.ndarray
) -> Estimator:
    """For a rule that needs (log q)′ and (log q)″. They are found in the model's variable v, and then carried to z."""

    def formula(means: Variable, z: Variable, dv: Variable) -> Variable:
        return rule.score(z, *change_scale(means[0], means[1] - means[0] ** 2, dv))

    # This factor takes g² from the scale of v to that of z, for the check on the integrands' tails. It is left out if
    # it is the same for all the values.
    stretch = outcome.slopes[0] ** 2 if np.ptp(outcome.slopes[0]) else None
    slopes = Slopes(outcome.index, _colours(likelihood, outcome.index, thetas), stretch)
    return Estimator(outcome, slopes, formula, [outcome.z.astype(float), outcome.slopes])


def _from_ratios(rule: RatioRule, outcome: Outcome, model: Marginalised, *_: object) -> Estimator:
    """For a rule for counts, which needs q(y + k)/q(y) for each of a few offsets k."""

    def formula(means: Variable, y: Variable, inside: Variable, ends: Variable) -> Variable:
        ratio_by_offset = {k: means[i] for i, k in enumerate(rule.offsets)}
        inside_by_offset = {k: inside[i] for i, k in enumerate(rule.offsets)}
        # `between` gives the bounds of the support to a rule that needs them.
        return rule.between(ends[0], ends[1]).score(y, ratio_by_offset, inside_by_offset)

    z = outcome.z
    others = np.array([z + k for k in rule.offsets])
    inside = outcome.support.contains(others)
    ends = np.array([outcome.support.lower, outcome.support.upper], float)
    return Estimator(outcome, _ratios(model, outcome, np.where(inside, others, z)), formula, [z, inside, ends])


def _from_all_outcomes(rule: Tsallis, outcome: Outcome, model: Marginalised, *_: object) -> Estimator:
    """For the Brier or Tsallis rule, which needs q(y) and ∫q^(1 + power). The integral is a sum over a grid."""

    def from_densities(means: Variable, widths: Variable) -> Variable:
        return rule.score(pt.log(means[0]), (means[1:] ** (1 + rule.power) * widths[:, None]).sum(axis=0))

    def from_ratios(means: Variable, widths: Variable) -> Variable:
        # The means are q(y′)/q(y) on the grid. Since q integrates to 1, their integral is 1/q(y).
        total = (means * widths[:, None]).sum(axis=0)
        return rule.score(-pt.log(total), ((means / total) ** (1 + rule.power) * widths[:, None]).sum(axis=0))

    term = model.graph.terms[outcome.index]
    is_sequential = model.candidate.kind == "prequential"
    # A term has `alone` if its rows only share a joint density, as those of a group or of a vector with gaps do.
    if term.alone is not None or (is_sequential and term.logp.ndim < outcome.z.ndim):
        raise ScoreError(
            f"The {type(rule).__name__} score takes one number at a time, and '{term.observed.name}' is multivariate. "
            'Use rule="log".'
        )
    others, widths = _states(outcome) if outcome.support.discrete else _nodes(outcome)
    if is_sequential and not any(o.rule.is_local for o in model.outcomes):
        # The sampler then takes one row at a time, so it has the posterior just before each, and can average densities.
        densities = Densities(outcome.index, np.concatenate([outcome.z[None], others]))
        return Estimator(outcome, densities, from_densities, [widths])
    return Estimator(outcome, _ratios(model, outcome, others), from_ratios, [widths])


def _from_weighted_slopes(
    rule: Weighted, outcome: Outcome, model: Marginalised, likelihood: Likelihood, thetas: np.ndarray
) -> Estimator:
    """For the weighted Hyvärinen rule. Its weight function may read a whole row, so it is evaluated beforehand."""
    weight = Weight(outcome.observed.name, rule, outcome.z, outcome.support)
    index = outcome.index

    def slopes_at(values: np.ndarray) -> list[np.ndarray]:
        """The gradient of the log likelihood in the data at these values, for the first typical parameter vector."""
        arguments = likelihood.arguments()
        arguments[2 * index + 1] = values  # The arguments are the rows and the values of each variable in turn.
        gradients = likelihood.slopes(index, thetas[:1], arguments, np.zeros(values.shape))[0]
        return [gradients[0]]

    def from_slopes(means: Variable, w: Variable, dw: Variable) -> Variable:
        return rule._from_weights(w, dw, means[0], means[1] - means[0] ** 2)

    constants = [np.broadcast_to(part, outcome.z.shape) for part in (weight.values, weight.slopes)]
    slopes = Slopes(index, _colours(likelihood, index, thetas), stretch=None)
    return Estimator(outcome, slopes, from_slopes, constants, weight.doubts(slopes_at))


# The function that builds the estimator for each kind of rule. A subclass of a rule takes that of its nearest parent.
ESTIMATORS: dict[type[Rule], Callable[..., Estimator] | None] = {
    DerivativeRule: _from_slopes,
    Weighted: _from_weighted_slopes,
    RatioRule: _from_ratios,
    Tsallis: _from_all_outcomes,
    Log: None,
}


def _colours(likelihood: Likelihood, index: int, thetas: np.ndarray) -> np.ndarray:
    """Label the values of one variable so that no two with the same label have a mixed second derivative.

    One Hessian-vector product then gives the second derivatives of all the values with one label, or colour. The labels
    have the shape of one row, or of all the data if the likelihood is evaluated only as a whole.
    """
    y = likelihood.data[index]
    shape = y.shape if likelihood.whole else y.shape[1:]
    if np.prod(shape) == 1:
        return np.zeros(shape, int)
    every = 1 if likelihood.whole else 1 + len(y) // COLOURED_ROWS
    arguments = likelihood.arguments(slice(None, None, every))

    def product(probe: np.ndarray) -> np.ndarray:
        probes = np.broadcast_to(np.asarray(probe, float), y[::every].shape)
        _, hessian_times_probe = likelihood.slopes(index, thetas, arguments, probes)
        return hessian_times_probe

    return find_colours(product, shape)


def _ratios(model: Marginalised, outcome: Outcome, alternatives: np.ndarray) -> Ratios:
    """The integrands p(y′|θ)/p(y|θ), for the other values y′ in `alternatives`, which has a leading axis of them."""
    o = outcome.observed
    graph = model.graph
    # Changing y changes its own density, and that of each variable that depends on it. For each such reader, we record
    # which row of y lies behind each of its rows. A graph that is evaluated only as a whole needs no such record.
    readers = {}
    for i, other in enumerate(model.observed):
        if graph.whole or not depends_on([other.logp], o.value):
            continue
        has_same_rows = np.array_equal(o.rows, other.rows)
        readers[i] = np.arange(len(o.rows)) if has_same_rows else pd.Index(o.rows).get_indexer(other.rows)
    elementwise = o.is_elementwise and len(readers) == 1
    size = o.data.size if graph.whole else o.data[0].size
    if not elementwise and size > MAX_COUPLED:
        raise ScoreError(
            f"'{o.name}' has {size:,} discrete values that depend on each other, and the limit is {MAX_COUPLED:,}. "
            "Return one log density for each independent observation."
        )
    return Ratios(outcome.index, alternatives.astype(o.data.dtype), readers, elementwise, model.discrete_latents)


def _require_room(outcome: Outcome, count: float) -> None:
    """Refuse a grid of `count` points for each observation if it is too large."""
    if count * outcome.z.size > MAX_ALTERNATIVES:
        raise ScoreError(
            f"The {type(outcome.rule).__name__} score of '{outcome.observed.name}' needs {count:,.0f} outcomes for "
            f"each of {outcome.z.size:,} observations, and the limit is {MAX_ALTERNATIVES:,} in all. "
            'Use rule="hyvarinen" or rule="log".'
        )


def _states(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The grid for discrete data and its weights, each with shape (grid, *data).

    A point outside an observation's support has weight 0, and holds the observed value so that it can be evaluated.
    """
    y = outcome.z
    support = outcome.support
    reach = FIXED_MARGIN + MARGIN_IN_RANGES * np.ptp(y) + MARGIN_IN_POISSON_SDS * np.sqrt(np.abs(y).max())
    low = np.min(support.lower)
    high = np.max(support.upper)
    if not np.isfinite(high - low):
        low = max(low, np.floor(y.min() - reach))
        high = min(high, y.max() + reach)
    _require_room(outcome, high - low + 1)
    states = np.arange(low, high + 1).reshape(-1, *(1,) * y.ndim)
    inside = support.contains(states)
    return np.where(inside, states, y).astype(y.dtype), inside.astype(float)


def _nodes(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The grid for continuous data and its quadrature weights, each with shape (grid, *data).

    The support is mapped onto the real line. There the nodes are dense at each observation and thin out exponentially,
    so that they resolve predictive densities of very different widths.
    """
    _require_room(outcome, QUADRATURE_NODES)
    support = outcome.support
    # `canonical` wraps angles into the range from −π to π, and leaves the values on an interval as they are.
    centre = np.nan_to_num(on_scale(support.canonical(outcome.z), support.scale), posinf=AT_BOUND, neginf=-AT_BOUND)
    z, spacing = sinh_nodes(centre, FINEST_WIDTH * (centre.std() or 1.0), NODE_REACH, QUADRATURE_NODES)
    nodes, slope, _ = support.scale.inverse(z)
    usable = support.contains(nodes) & (slope < STEEPEST)
    return np.where(usable, nodes, outcome.z), np.where(usable, slope, 0) * spacing
