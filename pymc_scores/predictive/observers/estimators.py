"""For each kind of rule: which integrands to average, and how their means become a score."""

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

MAX_ALTERNATIVES = 2 * 10**7  # outcomes × observations of a Brier or Tsallis score
MAX_COUPLED = 2000  # values that can only be varied one at a time
QUADRATURE_NODES = 401
SLAB = 2**15  # observations to which a rule is applied at once
MOST_MISSED = 0.01  # of a predictive's mass, by the grid of outcomes
STEEPEST = 1e87  # a node whose cell is wider lies where the density has underflowed


@dataclass(frozen=True, eq=False)
class Estimator:
    """`formula` maps the integrands' means, and the `constants`, all with observations last, to the scores."""

    outcome: Outcome
    integrands: Integrands
    formula: Callable[..., Variable]
    constants: list[np.ndarray] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # about the rule, at typical parameters

    @cached_property
    def _function(self) -> NumPyFunction:
        rows = (c.size // self.outcome.z.size for c in self.constants)
        inputs = [
            pt.dtensor3(),
            *(pt.tensor(dtype=c.dtype.name, shape=(n, None)) for c, n in zip(self.constants, rows)),
        ]
        return NumPyFunction(inputs, [self.formula(*inputs)])

    def terms(
        self, means: np.ndarray, scored: np.ndarray | None = None, log_weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Jackknife pseudo-values of each observation's score, from the means of each replicate.

        Their mean is the score of the pooled integrands, less the bias that a nonlinear rule would add.
        `log_weights` weight each replicate's mean for each observation in the pool.
        """
        count = len(means)
        size = self.outcome.z.size
        means = means.reshape(count, -1, size)
        constants = [c.reshape(-1, size) for c in self.constants]
        terms = np.zeros((count, size))
        elements = np.arange(size) if scored is None else np.flatnonzero(scored)
        for slab in np.array_split(elements, 1 + len(elements) * means.shape[1] // SLAB):
            own = means[:, :, slab].swapaxes(0, 1)
            w = np.full((count, 1), 1 / count) if log_weights is None else softmax(log_weights[:, slab], axis=0)
            pooled = (w * own).sum(axis=1, keepdims=True)
            left_out = np.concatenate([pooled, (pooled - w * own) / (1 - w) if count > 1 else own], axis=1)
            (scores,) = self._function(left_out, *(c[:, slab] for c in constants))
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
        """Any doubts, or whether the grid of outcomes held all of the predictive distribution."""
        if not isinstance(self.integrands, Densities):
            return self.doubts
        pooled = means.mean(axis=0).reshape(self.integrands.count, -1)
        miss = np.abs((pooled[1:] * self.constants[0].reshape(len(pooled) - 1, -1)).sum(axis=0) - 1)[scored].max()
        if miss < MOST_MISSED:
            return []
        return [
            f"The {type(self.outcome.rule).__name__} score of '{self.outcome.observed.name}' sums over a grid that "
            f'misses {miss:.0%} of a predictive distribution. Use a later start, or rule="log".'
        ]


def estimators_for(
    outcomes: list[Outcome], model: Marginalised, likelihood: Likelihood, thetas: np.ndarray
) -> list[Estimator]:
    """One for each outcome, by the nearest class of its rule. The log rule needs none: the sampler gives its terms."""
    builders = (next(ESTIMATORS[c] for c in type(o.rule).__mro__ if c in ESTIMATORS) for o in outcomes)
    return [build(o.rule, o, model, likelihood, thetas) for build, o in zip(builders, outcomes) if build]


def _from_slopes(
    rule: DerivativeRule, outcome: Outcome, model: Marginalised, likelihood: Likelihood, thetas: np.ndarray
) -> Estimator:
    def formula(means: Variable, z: Variable, dv: Variable) -> Variable:
        return rule.score(z, *change_scale(means[0], means[1] - means[0] ** 2, dv))

    stretch = outcome.slopes[0] ** 2 if np.ptp(outcome.slopes[0]) else None
    slopes = Slopes(outcome.index, _colours(likelihood, outcome.index, thetas), stretch)
    return Estimator(outcome, slopes, formula, [outcome.z.astype(float), outcome.slopes])


def _from_ratios(rule: RatioRule, outcome: Outcome, model: Marginalised, *_: object) -> Estimator:
    def formula(means: Variable, y: Variable, inside: Variable, ends: Variable) -> Variable:
        ratio, within = ({k: v[i] for i, k in enumerate(rule.offsets)} for v in (means, inside))
        return rule.between(ends[0], ends[1]).score(y, ratio, within)

    z = outcome.z
    others = np.array([outcome.z + k for k in rule.offsets])
    inside = outcome.support.contains(others)
    ends = np.array([outcome.support.lower, outcome.support.upper], float)
    return Estimator(outcome, _ratios(model, outcome, np.where(inside, others, z)), formula, [z, inside, ends])


def _from_all_outcomes(rule: Tsallis, outcome: Outcome, model: Marginalised, *_: object) -> Estimator:
    def from_densities(means: Variable, widths: Variable) -> Variable:
        return rule.score(pt.log(means[0]), (means[1:] ** (1 + rule.power) * widths[:, None]).sum(axis=0))

    def from_ratios(means: Variable, widths: Variable) -> Variable:
        total = (means * widths[:, None]).sum(axis=0)
        return rule.score(-pt.log(total), ((means / total) ** (1 + rule.power) * widths[:, None]).sum(axis=0))

    term = model.graph.terms[outcome.index]
    is_sequential = model.candidate.kind == "prequential"
    if term.alone is not None or (is_sequential and term.logp.ndim < outcome.z.ndim):
        raise ScoreError(
            f"The {type(rule).__name__} score takes one number at a time, and '{term.observed.name}' is multivariate. "
            'Use rule="log".'
        )
    others, widths = _states(outcome) if outcome.support.discrete else _nodes(outcome)
    if is_sequential and not any(o.rule.is_local for o in model.outcomes):  # then each tick is one row
        densities = Densities(outcome.index, np.concatenate([outcome.z[None], others]))
        return Estimator(outcome, densities, from_densities, [widths])
    return Estimator(outcome, _ratios(model, outcome, others), from_ratios, [widths])


def _from_weighted_slopes(
    rule: Weighted, outcome: Outcome, model: Marginalised, likelihood: Likelihood, thetas: np.ndarray
) -> Estimator:
    """A weight may read a whole row, so it is worked out beforehand."""
    weight = Weight(outcome.observed.name, rule, outcome.z, outcome.support)
    index = outcome.index

    def slopes_at(values: np.ndarray) -> list[np.ndarray]:
        arguments = likelihood.arguments()
        arguments[2 * index + 1] = values
        return [likelihood.slopes(index, thetas[:1], arguments, np.zeros(values.shape))[0][0]]

    def from_slopes(means: Variable, w: Variable, dw: Variable) -> Variable:
        return rule._from_weights(w, dw, means[0], means[1] - means[0] ** 2)

    constants = [np.broadcast_to(part, outcome.z.shape) for part in (weight.values, weight.slopes)]
    slopes = Slopes(index, _colours(likelihood, index, thetas), None)
    return Estimator(outcome, slopes, from_slopes, constants, weight.doubts(slopes_at))


ESTIMATORS: dict[type[Rule], Callable[..., Estimator] | None] = {
    DerivativeRule: _from_slopes,
    Weighted: _from_weighted_slopes,
    RatioRule: _from_ratios,
    Tsallis: _from_all_outcomes,
    Log: None,
}


def _colours(likelihood: Likelihood, index: int, thetas: np.ndarray) -> np.ndarray:
    y = likelihood.data[index]
    shape = y.shape if likelihood.whole else y.shape[1:]
    if np.prod(shape) == 1:
        return np.zeros(shape, int)
    every = 1 if likelihood.whole else 1 + len(y) // 64
    arguments = likelihood.arguments(slice(None, None, every))

    def product(probe: np.ndarray) -> np.ndarray:
        return likelihood.slopes(index, thetas, arguments, np.broadcast_to(probe * 1.0, y[::every].shape))[1]

    return find_colours(product, shape)


def _ratios(model: Marginalised, outcome: Outcome, alternatives: np.ndarray) -> Ratios:
    o = outcome.observed
    graph = model.graph
    readers = {
        i: np.arange(len(o.rows)) if np.array_equal(o.rows, other.rows) else pd.Index(o.rows).get_indexer(other.rows)
        for i, other in enumerate(model.observed)
        if not graph.whole and depends_on([other.logp], o.value)
    }
    elementwise = o.is_elementwise and len(readers) == 1
    if not elementwise and (size := o.data.size if graph.whole else o.data[0].size) > MAX_COUPLED:
        raise ScoreError(
            f"'{o.name}' has {size:,} discrete values that depend on each other, and the limit is {MAX_COUPLED:,}. "
            "Return one log density for each independent observation."
        )
    return Ratios(outcome.index, alternatives.astype(o.data.dtype), readers, elementwise, model.discrete_latents)


def _require_room(outcome: Outcome, count: float) -> None:
    if count * outcome.z.size > MAX_ALTERNATIVES:
        raise ScoreError(
            f"The {type(outcome.rule).__name__} score of '{outcome.observed.name}' needs {count:,.0f} outcomes for "
            f"each of {outcome.z.size:,} observations, and the limit is {MAX_ALTERNATIVES:,} in all. "
            'Use rule="hyvarinen" or rule="log".'
        )


def _states(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Every outcome that matters, and 1 where it is in an observation's support."""
    y = outcome.z
    support = outcome.support
    reach = 30 + 2 * np.ptp(y) + 10 * np.sqrt(np.abs(y).max())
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
    """Quadrature nodes and weights that resolve a predictive density of any width near each observation."""
    _require_room(outcome, QUADRATURE_NODES)
    support = outcome.support
    centre = np.nan_to_num(on_scale(support.canonical(outcome.z), support.scale), posinf=20, neginf=-20)
    z, spacing = sinh_nodes(centre, 1e-4 * (centre.std() or 1.0), 16, QUADRATURE_NODES)
    nodes, slope, _ = support.scale.inverse(z)
    usable = support.contains(nodes) & (slope < STEEPEST)
    return np.where(usable, nodes, outcome.z), np.where(usable, slope, 0) * spacing
