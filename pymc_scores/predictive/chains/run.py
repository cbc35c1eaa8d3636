"""Turn what the particle sampler recorded into each model's prequential score, diagnostics and check of fit.

The score predicts the data one *step* (a row, or a group of rows) at a time, after an unscored *start*, and may do so
in several *orders*. It is a sum of losses, or *terms*, with one for each *element* (each scalar) of the scored data. A
*chain* is one independent pass of the sampler through one order, stored as a dict of what was recorded on the way. The
sampler's own steps are called *ticks*. Under a local rule, such as Hyvärinen's, a tick is a step. Under the other rules
it is one row of one variable, so a step may take several.

An *outcome* describes one scored variable. Its data can appear on three scales: v is what the model observes, y is the
response that all the models share, and z is y on the scale that is scored. Along an axis of elements, the outcomes'
data are flattened and laid end to end. An outcome's `index` is its place among all the observed variables, scored or
not. Its data leave out missing values, so `observed.rows` gives the user's row number for each of their rows.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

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

ROUNDING = 1e-3  # A log probability may exceed zero by this much before it is taken for an error.
# A chain's log weight in a pool stays this close to the median. A step that surprises the sampler gives noisy weights,
# and one chain could otherwise decide its term alone.
MAX_LOG_WEIGHT = 0.5


@dataclass(frozen=True, eq=False)
class Run:
    """All the chains of one model, and the quantities that are computed from them."""

    model: Sequential  # the compiled model
    protocol: Protocol  # the steps, orders and weights that all the models share
    start: Start  # its length, and the orders of the rows as they were run
    inspection: Inspection  # the messages from the model's checks, and each outcome's estimator of its terms
    sampler: Sampler  # the particle sampler that ran the chains
    orders: list[Order]  # for each order, its ticks and what was known of its posteriors before sampling
    chains: list[list[Chain]]  # indexed as [order][chain]

    def _recorded(self, name: str) -> np.ndarray:
        """One entry of every chain's record, with shape (orders, chains, …)."""
        return np.array([[chain[name] for chain in own] for own in self.chains])

    def _by_outcome(self, array: np.ndarray) -> list[np.ndarray]:
        """An array whose last axis is of elements, split along that axis into one part for each outcome."""
        ends = np.cumsum([outcome.z.size for outcome in self.model.outcomes])
        return np.split(array, ends[:-1], axis=-1)

    @cached_property
    def _ticks_by_order(self) -> list[tuple[list[np.ndarray], np.ndarray]]:
        """For each order, the tick of each row of each observed variable, and the step of each tick."""
        return [self.model.ticks(order) for order in self.start.orders]

    @cached_property
    def _element_ticks(self) -> np.ndarray:
        """The tick at which each element arrives, with shape (orders, elements)."""
        by_order = []
        for row_ticks, _ in self._ticks_by_order:
            # A row of an outcome may hold several elements, which share its tick.
            by_outcome = [np.repeat(row_ticks[o.index], o.z[0].size) for o in self.model.outcomes]
            by_order.append(np.concatenate(by_outcome))
        return np.array(by_order)

    @property
    def _tick_steps(self) -> list[np.ndarray]:
        """For each order, the step to which each tick belongs."""
        return [steps for _, steps in self._ticks_by_order]

    @cached_property
    def steps(self) -> np.ndarray:
        """The step at which each element arrives, with shape (orders, elements)."""
        return np.array([steps[ticks] for ticks, steps in zip(self._element_ticks, self._tick_steps)])

    @property
    def _is_scored(self) -> np.ndarray:
        """Whether each element comes after the start, with shape (orders, elements)."""
        return self.steps >= self.start.length

    def _means(self, k: int) -> list[np.ndarray]:
        """For each order, the posterior means from which outcome `k` gets its terms, with a leading axis of chains."""
        return [np.array([chain["means"][k] for chain in own]) for own in self.chains]

    @cached_property
    def log_slopes(self) -> np.ndarray:
        """log|dv/dz| at each element, which turns a log density of v into one of z."""
        # An outcome's `slopes` are the derivatives of v in z, beginning with the first.
        return np.concatenate([np.log(np.abs(o.slopes[0])).ravel() for o in self.model.outcomes])

    @cached_property
    def log_terms(self) -> Terms:
        """The terms under the log rule, which are minus the log predictive densities of z.

        A tick has one predictive density, whose log is shared equally among its elements.
        """
        by_order = []
        for ticks, chains in zip(self._element_ticks, self.chains):
            elements_in_tick = np.bincount(ticks)[ticks]
            by_order.append([-chain["log_predictive"][ticks] / elements_in_tick for chain in chains])
        values = np.where(self._is_scored[:, None], np.array(by_order) - self.log_slopes, 0)
        # `errors` says where the Monte Carlo error is read from, and `is_series` whether the steps are in time order.
        return Terms(values, self.steps, self.start.length, self.protocol.errors, is_series=self.protocol.is_one_series)

    @cached_property
    def terms(self) -> Terms:
        """The terms under the chosen rule, before any weights.

        Each outcome has an *estimator*, which turns the chains' posterior means of its *integrands*, such as the slopes
        of the likelihood in the data, into terms.
        """
        if not self.inspection.estimators:  # Only the log rule has no estimators.
            self._require_probabilities()
            return self.log_terms
        log_weights = [
            self._by_outcome(_log_weights_of_chains(chains, ticks))
            for chains, ticks in zip(self.chains, self._element_ticks)
        ]
        is_scored = self._by_outcome(self._is_scored)
        by_outcome = []
        for k, estimator in enumerate(self.inspection.estimators):
            # The chains' `log_weights` are for means over the posterior after a tick. Densities are averaged over the
            # posterior before it, so their chains count equally.
            is_unweighted = isinstance(estimator.integrands, Densities)
            by_order = []
            for means, scored, weights in zip(self._means(k), is_scored[k], log_weights):
                by_order.append(estimator.terms(means, scored, log_weights=None if is_unweighted else weights[k]))
            by_outcome.append(by_order)
        return replace(self.log_terms, values=np.concatenate(by_outcome, axis=2))

    def _require_probabilities(self) -> None:
        """Refuse a model if, in some order, all its chains give a discrete value a predictive probability above 1."""
        # When the sampler moves its particles by an affine map, it adds a correction for the earlier steps' errors to
        # the current log predictive. That alone may take a probability past 1, so it is left out of this test.
        corrections = np.take_along_axis(self._recorded("correction"), self._element_ticks[:, None], axis=2)
        losses = self.log_terms.values + corrections.clip(min=0)
        for outcome, own_losses in zip(self.model.outcomes, self._by_outcome(losses)):
            if not outcome.support.discrete:
                continue
            is_above_one = (own_losses < -ROUNDING).all(axis=1).any(axis=0)
            if is_above_one.any():
                row = outcome.observed.rows[is_above_one.argmax() // outcome.z[0].size]
                name = outcome.observed.name
                raise ScoreError(
                    f"In row {row}, '{name}' gets a probability above 1. Its log density lacks a normaliser, or is "
                    "rounding error at these parameters: use firmer priors."
                )

    @property
    def information(self) -> np.ndarray:
        """The Fisher information of each element's predictive distribution, with shape (orders, chains, elements).

        The automatic weights are made from it. It is 1 for an outcome whose rule has no units to remove.
        """

        def of_chain(chain: Chain) -> np.ndarray:
            recorded = chain["information"]
            return np.hstack([recorded.get(o.index, np.ones(o.z.shape)).ravel() for o in self.model.outcomes])

        return np.array([[of_chain(chain) for chain in own] for own in self.chains])

    @property
    def start_fits(self) -> np.ndarray:
        """For each order, the posterior mean of the log likelihood of the start, as a density of z."""
        is_in_start = self.steps < self.start.length
        return self._recorded("start_fit").mean(axis=1) + is_in_start @ self.log_slopes

    @cached_property
    def warnings(self) -> list[str]:
        """The warnings on the model, on its estimators, on the sampler's health, and on Potentials taken for priors."""
        on_sampler = health.sampler_warnings(self.sampler, self.orders, self.chains, self._tick_steps)
        on_potentials = doubts_about_potentials(self.prior_effects, self.model.log_priors.unlabelled)
        return [*self.inspection.warnings, *self._first_estimator_warning(), *on_sampler, *on_potentials]

    def _first_estimator_warning(self) -> list[str]:
        """At most one warning from the estimators, such as that a grid misses part of a predictive distribution."""
        for k, estimator in enumerate(self.inspection.estimators):
            is_scored = self._by_outcome(self._is_scored)[k]
            for means, scored in zip(self._means(k), is_scored):
                texts = estimator.warnings(means, scored)
                if texts:
                    return texts[:1]
        return []

    @cached_property
    def prior_effects(self) -> dict[str, float]:
        """For each variable, about how much a prior twice as wide would change log p(the scored data | the start)."""
        # Each record holds the posterior means of the log priors, keyed by the number of ticks taken in.
        records = [chain["log_priors"] for own in self.chains for chain in own]
        given_start = np.mean([record[min(record)] for record in records], axis=0)
        given_all = np.mean([record[max(record)] for record in records], axis=0)
        return prior_effects(self.model.log_priors.names, given_start, given_all)

    @cached_property
    def conflict(self) -> Conflict:
        """The priors, if any, that keep the final posterior's mode far below the maximum of the likelihood."""
        posterior_mean = self.chains[0][0]["last_mean"]
        return conflict(self.sampler.posterior, self.model.log_priors, near=posterior_mean)

    def pit(self, rng: np.random.Generator) -> list[xr.Dataset]:
        """The probability integral transforms: each row's predictive distribution function at its observed value.

        There is one dataset for each order in which they can be computed. The list is empty if the first order, which
        is the one that the user is shown, is not among those.
        """
        if self.model.why_no_pit:
            return []
        # A count's transform is placed at random within the jump of the distribution function, alike in every order.
        uniforms = [rng.uniform(size=len(outcome.observed.data)) for outcome in self.model.outcomes]
        found = []
        for chains in self.chains:
            variables = {}
            for k, outcome in enumerate(self.model.outcomes):
                observed = outcome.observed
                # The "sides" are the predictive masses below, at and above each observed value.
                sides = np.mean([chain["sides"][k] for chain in chains], axis=0)
                values = transforms(sides, uniforms[k])
                if values is not None:
                    variables[observed.name] = laid_out(observed.layout, observed.positions, values)
            if len(variables) == len(self.model.outcomes):
                found.append(xr.Dataset(variables))
            elif not found:
                return []
        return found

    def result(self, terms: Terms, variables: list[Scored] | None = None) -> ScoreResult:
        """The result that the user gets for these `terms`, with this run's diagnostics and messages.

        `variables` describes what the terms score. By default that is each outcome under its own rule and scale.
        """
        model = self.model
        start = self.start
        shuffled = self.protocol.shuffled
        integrated_out = model.model.passes  # This describes the latent variables that the sampler did not see.
        return build_result(
            "prequential",
            # `atoms` labels which values have a probability and not a density. Compared models must agree on that.
            variables or [o.scored(model.atoms(o)) for o in model.outcomes],
            terms,
            start.orders,
            shuffled=shuffled,
            groups=model.timeline.groups,
            # This is the nominal number of particles in a chain, times the number of chains of one order.
            draws=self.sampler.population.base * len(self.chains[0]),
            sorted_by_predictor=start.is_sorted,
            diagnostics=health.by_step(self.chains, self._tick_steps, start.length, shuffled).assign(integrated_out),
            warnings=self.warnings,
            notes=self.inspection.notes + notes_on_score(self.prior_effects),
        )


def _log_weights_of_chains(chains: list[Chain], ticks: np.ndarray) -> np.ndarray:
    """The log weights with which the chains' posterior means are pooled, with shape (chains, elements).

    A chain's posterior mean after a tick is a ratio, whose divisor is its own estimate of the tick's predictive
    density. The noise in that divisor biases the mean. If each chain is weighted by its divisor, the pool is one ratio
    of sums, which is less biased. `ticks` holds the tick of each element. The "correction" is for the errors of earlier
    steps, and is no part of the divisor.
    """
    log_divisors = np.nan_to_num([(chain["log_predictive"] - chain["correction"])[ticks] for chain in chains])
    return (log_divisors - np.median(log_divisors, axis=0)).clip(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)


type Runs = dict[Hashable, Run]  # by the model's name


def results_of(runs: Runs) -> dict[Hashable, ScoreResult]:
    """Each model's score under the chosen rule, and under the weights that all the models share."""
    terms = for_each(runs, lambda _, run: run.terms)
    first = next(iter(runs.values()))
    weights = first.protocol.weights
    if first.model.informed:  # Some outcome gets automatic weights, which pool the information of all the models.
        information = np.array([run.information for run in runs.values()])
        start_fits = np.array([run.start_fits for run in runs.values()])
        log_terms = [run.log_terms for run in runs.values()]
        terms = weighted(terms, pooled_weights(information, log_terms, start_fits))
    elif isinstance(weights, np.ndarray):  # The user gave a weight for each row.
        terms = weighted(terms, weights[_element_rows(first.model)])
    return {name: run.result(terms[name]) for name, run in runs.items()}


def _element_rows(model: Sequential) -> np.ndarray:
    """The row of each element. Where the outcomes lie along different dimensions, their rows are numbered in turn."""
    rows = []
    for outcome in model.outcomes:
        dimension = model.candidate.dimensions[outcome.observed.name]
        own_rows = model.timeline.offsets[dimension] + outcome.observed.rows
        rows.append(np.repeat(own_rows, outcome.z[0].size))
    return np.concatenate(rows)


def log_results(runs: Runs) -> dict[Hashable, ScoreResult]:
    """Each model's unweighted log score for the shared response y, whichever rule the chains were run for."""
    first_outcomes = next(iter(runs.values())).model.outcomes
    log_dy_dz = np.concatenate([outcome.log_jacobian.ravel() for outcome in first_outcomes])

    def result(run: Run) -> ScoreResult:
        terms = run.log_terms
        is_scored = terms.steps >= terms.start
        terms = replace(terms, values=terms.values + np.where(is_scored[:, None], log_dy_dz, 0.0))
        variables = []
        for own, first in zip(run.model.outcomes, first_outcomes):
            y = on_scale(first.z, first.transform, backward=True)
            variables.append(replace(own, rule=Log(), transform=None, z=y).scored())
        return run.result(terms, variables)

    return {name: result(run) for name, run in runs.items()}


def checked_fits(
    runs: Runs, are_normalised: bool, compute: Compute
) -> tuple[dict[Hashable, list[xr.Dataset]], list[str]]:
    """Each model's probability integral transforms by order, and notes on the models that have none.

    `are_normalised` is whether every density has its normalising constant, without which there are no transforms.
    """
    if not are_normalised:
        return {}, ["The fit is not checked, since a density lacks a constant."]
    # All the models get the same seed, so that the random part of a count's transform does not set them apart.
    # It is the next seed after those of the models' samplers.
    seed = compute.seeds(len(runs) + 1)[-1]
    found = {}
    names_by_reason: dict[str, list[Hashable]] = {}
    for name, run in runs.items():
        by_order = run.pit(np.random.default_rng(seed))
        if by_order:
            found[name] = by_order
        else:
            reason = run.model.why_no_pit or "quadrature cannot follow its predictive densities"
            names_by_reason.setdefault(reason, []).append(name)
    notes = [f"The fit of {listed(names)} is not checked, since {reason}." for reason, names in names_by_reason.items()]
    return found, notes
