"""From the chains of all models to their terms, weights and results."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Literal

import numpy as np

from pymc_scores.errors import ScoreError, for_each
from pymc_scores.predictive import diagnostics
from pymc_scores.predictive.chain import Chain, Course, Job
from pymc_scores.predictive.integrands import Densities
from pymc_scores.predictive.problem import Plan, PrequentialProblem
from pymc_scores.results.score import Scored, ScoreResult, build_result
from pymc_scores.results.terms import Terms
from pymc_scores.results.weights import Weights, is_auto, pooled_weights, weights_by_row
from pymc_scores.rules import Log
from pymc_scores.spaces.scales import on_scale


@dataclass(frozen=True, eq=False)
class Run:
    """One model's chains, by order."""

    problem: PrequentialProblem
    plan: Plan
    job: Job
    courses: list[Course]
    chains: list[list[Chain]]
    orders: np.ndarray
    start: int
    shuffled: bool
    errors: Literal["own", "orders"]
    doubts: list[str]  # that were known before sampling

    @cached_property
    def _ticks(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The tick of each element scored, by order; and for each order the user's step of each tick."""
        pairs, outcomes = [self.problem.ticks(order) for order in self.orders], self.problem.outcomes
        ticks = [np.concatenate([np.repeat(own[o.index], o.z[0].size) for o in outcomes]) for own, _ in pairs]
        return np.array(ticks), [steps for _, steps in pairs]

    @cached_property
    def steps(self) -> np.ndarray:
        return np.array([steps[ticks] for ticks, steps in zip(*self._ticks)])

    @property
    def size(self) -> float:
        return float(np.mean([[chain.size for chain in own] for own in self.chains]).clip(0))

    @property
    def _elements(self) -> list[np.ndarray]:
        """Whether each element is scored, by order, for each variable."""
        ends = np.cumsum([o.z.size for o in self.problem.outcomes])
        return np.split(self.steps >= self.start, ends[:-1], axis=1)

    def _means(self, k: int) -> list[np.ndarray]:
        return [np.array([chain.means[k] for chain in own]) for own in self.chains]

    @cached_property
    def log_slopes(self) -> np.ndarray:
        """log|dv/dz| of each element."""
        return np.concatenate([np.log(np.abs(o.slopes[0])).ravel() for o in self.problem.outcomes])

    @cached_property
    def log_terms(self) -> Terms:
        """On the scale scored. A tick's log predictive is shared equally among its elements."""
        values = np.array(
            [
                [-chain.by_step["log_predictive"][ticks] / np.bincount(ticks)[ticks] for chain in own]
                for ticks, own in zip(self._ticks[0], self.chains)
            ]
        )
        scored = (self.steps >= self.start)[:, None]
        return Terms(np.where(scored, values - self.log_slopes, 0), self.steps, self.start, self.errors)

    @cached_property
    def terms(self) -> Terms:
        if not self.plan.estimators:
            self._require_probabilities()
            return self.log_terms
        ends = np.cumsum([o.z.size for o in self.problem.outcomes])[:-1]
        weights = [
            np.split(self._evidence(own, ticks), ends, axis=1) for own, ticks in zip(self.chains, self._ticks[0])
        ]
        parts = [
            [
                estimator.terms(means, scored, None if isinstance(estimator.integrands, Densities) else own[k])
                for means, scored, own in zip(self._means(k), self._elements[k], weights)
            ]
            for k, estimator in enumerate(self.plan.estimators)
        ]
        return replace(self.log_terms, values=np.concatenate(parts, axis=2))

    @staticmethod
    def _evidence(chains: list[Chain], ticks: np.ndarray) -> np.ndarray:
        """The log weight of each chain's posterior after each element's step.

        A chain divides by its own estimate of the predictive density, which biases its means. Pooled with these
        weights, the chains share one divisor. The bound keeps a long tempering from leaving one chain to decide.
        """
        levels = np.nan_to_num([chain.by_step["log_predictive"][ticks] for chain in chains])
        return (levels - np.median(levels, axis=0)).clip(-0.5, 0.5)

    def _require_probabilities(self) -> None:
        ends = np.cumsum([o.z.size for o in self.problem.outcomes])
        for outcome, values in zip(self.problem.outcomes, np.split(self.log_terms.values, ends[:-1], axis=2)):
            if outcome.support.discrete and (excess := (values < -1e-3).all(axis=1).any(axis=0)).any():
                row, name = outcome.observed.rows[excess.argmax() // outcome.z[0].size], outcome.observed.name
                raise ScoreError(
                    f"In row {row}, '{name}' gets a probability above 1. Its log density lacks a normaliser, or is "
                    "rounding error at these parameters: use firmer priors."
                )

    @property
    def information(self) -> np.ndarray:
        """(orders, chains, elements); 1 under a rule that has no units."""
        places = {o.index: k for k, o in enumerate(self.problem.informed)}

        def of(chain: Chain) -> np.ndarray:
            parts = (
                chain.information[places[o.index]] if o.index in places else np.ones(o.z.shape)
                for o in self.problem.outcomes
            )
            return np.concatenate([part.ravel() for part in parts])

        return np.array([[of(chain) for chain in own] for own in self.chains])

    @property
    def start_fits(self) -> np.ndarray:
        """For each order, on the scale scored."""
        fits = np.mean([[chain.start_fit for chain in own] for own in self.chains], axis=1)
        return fits + (self.steps < self.start) @ self.log_slopes

    @cached_property
    def warnings(self) -> list[str]:
        grids = (
            text
            for k, estimator in enumerate(self.plan.estimators)
            for means, scored in zip(self._means(k), self._elements[k])
            for text in estimator.warnings(means, scored)
        )
        sampler = diagnostics.sampler_warnings(self.job, self.courses, self.chains, self._ticks[1])
        return [*self.doubts, *islice(grids, 1), *sampler]

    def result(self, terms: Terms, variables: list[Scored] | None = None, *, is_sorted: bool = False) -> ScoreResult:
        problem = self.problem
        return build_result(
            "prequential",
            variables or [o.scored(problem.atoms(o)) for o in problem.outcomes],
            terms,
            self.orders,
            shuffled=self.shuffled,
            groups=problem.timeline.groups,
            draws=self.job.population.base * len(self.chains[0]),
            sorted_by_predictor=is_sorted,
            diagnostics=diagnostics.by_step(self.chains, self._ticks[1], self.start, self.shuffled).assign(
                problem.prepared.marginalised
            ),
            warnings=self.warnings,
            notes=self.plan.notes,
        )


def weighted_terms(runs: Mapping[Hashable, Run], weights: Weights) -> dict[Hashable, Terms]:
    """Each model's terms, under weights that they all share."""
    terms, first = for_each(runs, lambda _, run: run.terms), next(iter(runs.values()))
    if is_auto(weights) and first.problem.informed:
        own = list(runs.values())
        information, fits = np.array([r.information for r in own]), np.array([r.start_fits for r in own])
        factors = pooled_weights(information, [r.log_terms for r in own], fits)
    elif weights is None or is_auto(weights):
        return terms
    else:
        problem, by_row = first.problem, weights_by_row(weights, first.problem.timeline)
        offsets = (problem.timeline.offsets[problem.prepared.graph.dimensions[o.index]] for o in problem.outcomes)
        rows = np.concatenate(
            [np.repeat(offset + o.observed.rows, o.z[0].size) for o, offset in zip(problem.outcomes, offsets)]
        )
        factors = np.broadcast_to(by_row[rows], (len(first.orders), 1, len(rows)))
    return {name: own.weighted(factors) for name, own in terms.items()}


def log_results(runs: Mapping[Hashable, Run]) -> dict[Hashable, ScoreResult]:
    """The log scores of runs under a local rule, on the scale of the first model's response."""
    outcomes = next(iter(runs.values())).problem.outcomes
    log_jacobian = np.concatenate([o.log_jacobian.ravel() for o in outcomes])

    def result(run: Run) -> ScoreResult:
        terms = run.log_terms
        terms = replace(terms, values=terms.values + log_jacobian * (terms.steps >= terms.start)[:, None])
        variables = [
            replace(own, rule=Log(), transform=None, z=on_scale(first.z, first.transform, backward=True)).scored()
            for own, first in zip(run.problem.outcomes, outcomes)
        ]
        return run.result(terms, variables)

    return {name: result(run) for name, run in runs.items()}
