"""From the chains of all models to their terms, weights and results."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError, for_each
from pymc_scores.predictive.chains.posterior import Order
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.integrate.sequential import Inspection, Sequential
from pymc_scores.predictive.observers import health
from pymc_scores.predictive.observers.base import Chain
from pymc_scores.predictive.observers.integrands import Densities
from pymc_scores.predictive.observers.pit import transforms
from pymc_scores.predictive.observers.priors import conflict
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.start.training import Start
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.protocol.weights import pooled_weights, weighted
from pymc_scores.results.priors import Conflict, doubts_about_potentials, notes_on_score, prior_effects
from pymc_scores.results.score import Scored, ScoreResult, build_result, laid_out
from pymc_scores.results.terms import Terms
from pymc_scores.results.text import listed
from pymc_scores.rules import Log
from pymc_scores.spaces.scales import on_scale

ROUNDING = 1e-3  # the most by which a log probability may exceed zero


@dataclass(frozen=True, eq=False)
class Run:
    """One model's chains, by order."""

    model: Sequential
    protocol: Protocol
    start: Start
    inspection: Inspection
    sampler: Sampler
    orders: list[Order]
    chains: list[list[Chain]]

    def kept(self, name: str) -> np.ndarray:
        """What an observer kept, by order and chain."""
        return np.array([[chain[name] for chain in own] for own in self.chains])

    @cached_property
    def _ticks(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The tick of each element scored, by order; and for each order the user's step of each tick."""
        pairs = [self.model.ticks(order) for order in self.start.orders]
        outcomes = self.model.outcomes
        ticks = [np.concatenate([np.repeat(own[o.index], o.z[0].size) for o in outcomes]) for own, _ in pairs]
        return np.array(ticks), [steps for _, steps in pairs]

    @cached_property
    def steps(self) -> np.ndarray:
        return np.array([steps[ticks] for ticks, steps in zip(*self._ticks)])

    @property
    def _elements(self) -> list[np.ndarray]:
        """Whether each element is scored, by order, for each variable."""
        ends = np.cumsum([o.z.size for o in self.model.outcomes])
        return np.split(self.steps >= self.start.length, ends[:-1], axis=1)

    def _means(self, k: int) -> list[np.ndarray]:
        return [np.array([chain["means"][k] for chain in own]) for own in self.chains]

    @cached_property
    def log_slopes(self) -> np.ndarray:
        """log|dv/dz| of each element."""
        return np.concatenate([np.log(np.abs(o.slopes[0])).ravel() for o in self.model.outcomes])

    @cached_property
    def log_terms(self) -> Terms:
        """On the scale scored. A tick's log predictive is shared equally among its elements."""
        values = np.array(
            [
                [-chain["log_predictive"][ticks] / np.bincount(ticks)[ticks] for chain in own]
                for ticks, own in zip(self._ticks[0], self.chains)
            ]
        )
        scored = (self.steps >= self.start.length)[:, None]
        errors = self.protocol.errors
        values = np.where(scored, values - self.log_slopes, 0)
        return Terms(values, self.steps, self.start.length, errors, is_series=self.protocol.is_one_series)

    @cached_property
    def terms(self) -> Terms:
        if not self.inspection.estimators:
            self._require_probabilities()
            return self.log_terms
        ends = np.cumsum([o.z.size for o in self.model.outcomes])[:-1]
        weights = [
            np.split(self._evidence(own, ticks), ends, axis=1) for own, ticks in zip(self.chains, self._ticks[0])
        ]
        parts = [
            [
                estimator.terms(means, scored, None if isinstance(estimator.integrands, Densities) else own[k])
                for means, scored, own in zip(self._means(k), self._elements[k], weights)
            ]
            for k, estimator in enumerate(self.inspection.estimators)
        ]
        return replace(self.log_terms, values=np.concatenate(parts, axis=2))

    @staticmethod
    def _evidence(chains: list[Chain], ticks: np.ndarray) -> np.ndarray:
        """The log weight of each chain's posterior after each element's step.

        A chain divides by its own estimate of the predictive density, which biases its means. Pooled with these
        weights, the chains share one divisor. The bound keeps a long tempering from leaving one chain to decide.
        """
        levels = np.nan_to_num([(chain["log_predictive"] - chain["correction"])[ticks] for chain in chains])
        return (levels - np.median(levels, axis=0)).clip(-0.5, 0.5)

    def _require_probabilities(self) -> None:
        ends = np.cumsum([o.z.size for o in self.model.outcomes])
        # A transport puts the earlier steps' errors right at its own step, which may take that past 1.
        slack = np.take_along_axis(self.kept("correction"), self._ticks[0][:, None], axis=2).clip(0)
        for outcome, values in zip(self.model.outcomes, np.split(self.log_terms.values + slack, ends[:-1], axis=2)):
            if outcome.support.discrete and (excess := (values < -ROUNDING).all(axis=1).any(axis=0)).any():
                row = outcome.observed.rows[excess.argmax() // outcome.z[0].size]
                name = outcome.observed.name
                raise ScoreError(
                    f"In row {row}, '{name}' gets a probability above 1. Its log density lacks a normaliser, or is "
                    "rounding error at these parameters: use firmer priors."
                )

    @property
    def information(self) -> np.ndarray:
        """(orders, chains, elements); 1 under a rule that has no units."""

        def of(chain: Chain) -> np.ndarray:
            return np.hstack(
                [chain["information"].get(o.index, np.ones(o.z.shape)).ravel() for o in self.model.outcomes]
            )

        return np.array([[of(chain) for chain in own] for own in self.chains])

    @property
    def start_fits(self) -> np.ndarray:
        """For each order, on the scale scored."""
        return self.kept("start_fit").mean(axis=1) + (self.steps < self.start.length) @ self.log_slopes

    @cached_property
    def warnings(self) -> list[str]:
        grids = (
            text
            for k, estimator in enumerate(self.inspection.estimators)
            for means, scored in zip(self._means(k), self._elements[k])
            for text in estimator.warnings(means, scored)
        )
        sampler = health.sampler_warnings(self.sampler, self.orders, self.chains, self._ticks[1])
        potentials = doubts_about_potentials(self.prior_effects, self.model.log_priors.unlabelled)
        return [*self.inspection.warnings, *islice(grids, 1), *sampler, *potentials]

    @cached_property
    def prior_effects(self) -> dict[str, float]:
        """On the log evidence given the start."""
        means = [chain["log_priors"] for own in self.chains for chain in own]
        before, after = (np.mean([own[pick(own)] for own in means], axis=0) for pick in (min, max))
        return prior_effects(self.model.log_priors.names, before, after)

    @cached_property
    def conflict(self) -> Conflict:
        return conflict(self.sampler.posterior, self.model.log_priors, self.chains[0][0]["last_mean"])

    def pit(self, rng: np.random.Generator) -> list[xr.Dataset]:
        """The probability integral transforms in each order in which they can be had."""
        if self.model.why_no_pit:
            return []
        # A count has the same place within its probability in every order.
        uniforms = [rng.uniform(size=len(outcome.observed.data)) for outcome in self.model.outcomes]
        found = []
        for chains in self.chains:
            variables = {}
            for k, o in enumerate(outcome.observed for outcome in self.model.outcomes):
                sides = np.mean([chain["sides"][k] for chain in chains], axis=0)
                values = transforms(sides, uniforms[k])
                if values is not None:
                    variables[o.name] = laid_out(o.layout, o.positions, values)
            if len(variables) == len(uniforms):
                found.append(xr.Dataset(variables))
            elif not found:  # the first order is the one that is shown
                return []
        return found

    def result(self, terms: Terms, variables: list[Scored] | None = None) -> ScoreResult:
        model = self.model
        start = self.start
        shuffled = self.protocol.shuffled
        return build_result(
            "prequential",
            variables or [o.scored(model.atoms(o)) for o in model.outcomes],
            terms,
            start.orders,
            shuffled=shuffled,
            groups=model.timeline.groups,
            draws=self.sampler.population.base * len(self.chains[0]),
            sorted_by_predictor=start.is_sorted,
            diagnostics=health.by_step(self.chains, self._ticks[1], start.length, shuffled).assign(model.model.passes),
            warnings=self.warnings,
            notes=self.inspection.notes + notes_on_score(self.prior_effects),
        )


type Runs = dict[Hashable, Run]


def results_of(runs: Runs) -> dict[Hashable, ScoreResult]:
    """Each model's score, under the weights that they all share."""
    terms = for_each(runs, lambda _, run: run.terms)
    own = list(runs.values())
    model = own[0].model
    weights = own[0].protocol.weights
    if model.informed:
        information = np.array([r.information for r in own])
        fits = np.array([r.start_fits for r in own])
        terms = weighted(terms, pooled_weights(information, [r.log_terms for r in own], fits))
    elif isinstance(weights, np.ndarray):
        offsets = (model.timeline.offsets[model.candidate.dimensions[o.observed.name]] for o in model.outcomes)
        rows = [np.repeat(offset + o.observed.rows, o.z[0].size) for o, offset in zip(model.outcomes, offsets)]
        terms = weighted(terms, weights[np.concatenate(rows)])
    return {name: run.result(terms[name]) for name, run in runs.items()}


def log_results(runs: Runs) -> dict[Hashable, ScoreResult]:
    """The log scores of runs under any rule, on the scale of the first model's response."""
    outcomes = next(iter(runs.values())).model.outcomes
    log_jacobian = np.concatenate([o.log_jacobian.ravel() for o in outcomes])

    def result(run: Run) -> ScoreResult:
        terms = run.log_terms
        terms = replace(terms, values=terms.values + log_jacobian * (terms.steps >= terms.start)[:, None])
        variables = [
            replace(own, rule=Log(), transform=None, z=on_scale(first.z, first.transform, backward=True)).scored()
            for own, first in zip(run.model.outcomes, outcomes)
        ]
        return run.result(terms, variables)

    return {name: result(run) for name, run in runs.items()}


def checked_fits(
    runs: Runs, are_normalised: bool, compute: Compute
) -> tuple[dict[Hashable, list[xr.Dataset]], list[str]]:
    """Each model's probability integral transforms by order, and notes on those that have none."""
    if not are_normalised:
        return {}, ["The fit is not checked, since a density lacks a constant."]
    seed = compute.seeds(len(runs) + 1)[-1]  # the same places within a count's probability, for all the models
    found = {name: run.pit(np.random.default_rng(seed)) for name, run in runs.items()}
    lost = "quadrature cannot follow its predictive densities"
    reasons = {name: runs[name].model.why_no_pit or lost for name, own in found.items() if not own}
    groups = {reason: [name for name in reasons if reasons[name] == reason] for reason in reasons.values()}
    notes = [f"The fit of {listed(names)} is not checked, since {reason}." for reason, names in groups.items()]
    return {name: own for name, own in found.items() if own}, notes
