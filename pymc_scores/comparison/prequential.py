"""Run the prequential scores of a plan for a selection: the scores, the log scores and the checks of fit."""

from collections.abc import Hashable, Mapping
from functools import partial
from math import ceil

import numpy as np
import xarray as xr

from pymc_scores.comparison.plan import Plan
from pymc_scores.errors import ScoreError, by_model
from pymc_scores.predictive.chains.run import Runs, checked_fits, log_results, results_of
from pymc_scores.predictive.prequential import Scoring, plan_scoring, run_chains, with_more_orders
from pymc_scores.predictive.read.settle import settle
from pymc_scores.protocol.protocol import FIRST_ORDERS, Request
from pymc_scores.results.cautions import deviance_scale
from pymc_scores.results.evidence import Evidence
from pymc_scores.results.fit import uniformity_p
from pymc_scores.results.pairing import Difference, paired
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import Details
from pymc_scores.results.terms import Terms
from pymc_scores.results.verdict import Scores
from pymc_scores.workers.pool import Workers

# The orders stop once the lowest score leads every other by this many Monte Carlo errors. With 8 orders, a true tie
# passes the first once in 200 times. The second serves where the Bayes factors rank and the score is a second opinion.
LEAD_TO_RANK = 4
LEAD_TO_ADVISE = 2
# A Monte Carlo error of this share of the standard error adds 5% to the whole error. A gap that it leaves open is a
# tie.
MINOR_ERROR = 1 / 3
# On the scale of a deviance, a gap under the second of these also needs a Monte Carlo error under the first.
PRECISE = 1.0
FAR_BEHIND = 20.0


def prequential_scores(plan: Plan, evidence: Evidence | None, workers: Workers) -> Scores:
    """The `evidence` says which model the scores must agree or disagree with, and so how many orders they need."""
    if plan.scoring is None:
        return Scores(notes=[*plan.notes, "The fit is not checked, since no row is predicted."])
    runs = _with_enough_orders(run_chains(plan.scoring, workers), plan.scoring, plan, evidence, workers)
    results = results_of(runs)
    logs, why_no_logs = _log_scores(runs, results, plan, workers) if plan.are_normalised else ({}, [])
    pit, why_no_pit = checked_fits(runs, plan.are_normalised, plan.options.compute)
    start = next(iter(runs.values())).start
    # Beside a Bayes factor, it is the priors that move that factor which are worth a note.
    notes_by_model = by_model(
        {name: (run.inspection if plan.evidence else results[name]).notes for name, run in runs.items()}
    )
    return Scores(
        terms=paired(results),
        log_terms=paired(logs) if logs else {},
        fit_p={name: uniformity_p(np.array([_flattened(each) for each in own])) for name, own in pit.items()},
        cautions=plan.cautions + start.cautions(len(runs)),
        warnings={name: [*result.warnings, *logs.get(name, result).warnings] for name, result in results.items()},
        notes=[*plan.notes, *why_no_logs, *why_no_pit, *notes_by_model],
        details=partial(Details, results, logs, {name: own[0] for name, own in pit.items()}),
    )


def _flattened(dataset: xr.Dataset) -> np.ndarray:
    return np.hstack([variable.values.ravel() for variable in dataset.values()])


def _with_enough_orders(runs: Runs, scoring: Scoring, plan: Plan, evidence: Evidence | None, workers: Workers) -> Runs:
    """The runs, with as many more of the protocol's orders as the verdict needs."""
    most = len(plan.protocol.orders)
    while (done := len(next(iter(runs.values())).orders)) < most:
        terms = paired(results_of(runs))
        effort = _effort_to_advise(terms, evidence) if evidence else _effort_to_rank(terms, plan)
        if effort < 1:
            break
        wanted = min(max(done * effort, done + 1), most)
        runs = with_more_orders(runs, scoring, plan.protocol, FIRST_ORDERS * ceil(wanted / FIRST_ORDERS), workers)
    return runs


def _effort_to_advise(terms: Mapping[Hashable, Terms], evidence: Evidence) -> float:
    """How many times as many orders would settle whether the most probable model also has the lowest score."""
    leader = max(evidence.values, key=evidence.values.__getitem__)
    gaps = [Difference(own, terms[leader]) for name, own in terms.items() if name != leader]

    def effort(gap: Difference) -> float:
        allowed = max(abs(gap.total) / LEAD_TO_ADVISE, MINOR_ERROR * np.nan_to_num(gap.se))
        return (gap.mcse / allowed) ** 2 if allowed > 0 else 0.0

    # One model that clearly has a lower score is enough for a disagreement.
    ahead = [effort(gap) for gap in gaps if gap.total < 0]
    return min(ahead) if ahead else max(map(effort, gaps))


def _effort_to_rank(terms: Mapping[Hashable, Terms], plan: Plan) -> float:
    """How many times as many orders would make the Monte Carlo error of every gap small enough."""
    lowest, *others = sorted(terms.values(), key=lambda own: own.total)
    summary = plan.summary
    scale = deviance_scale(lowest, summary.rule, unit_free=summary.weights == "auto")

    def effort(other: Terms) -> float:
        difference = Difference(other, lowest)
        gap = scale * difference.total
        error = scale * difference.mcse
        allowed = gap / LEAD_TO_RANK if gap > FAR_BEHIND else min(gap / LEAD_TO_RANK, PRECISE)
        return (error / allowed) ** 2 if allowed > 0 and np.isfinite(error) else np.inf

    return max(map(effort, others))


def _log_scores(
    runs: Runs, results: dict[Hashable, ScoreResult], plan: Plan, workers: Workers
) -> tuple[dict[Hashable, ScoreResult], list[str]]:
    """The log scores on the same orders and start, or a note on why there are none."""
    first = next(iter(runs.values()))
    if not first.inspection.estimators and not isinstance(first.protocol.weights, np.ndarray):
        return results, []
    if first.model.by_rows or all(len(own.scored) == len(own.observed) for own in plan.candidates.values()):
        return log_results(runs), []
    # Under var_names=, a local rule's step also holds the variables that are conditioned on, so its predictive density
    # is not the one wanted. The log scores then need chains of their own.
    order = first.start.orders if first.protocol.shuffled else first.start.orders[0]
    request = Request(rule="log", start=first.start.length, order=order, purpose="comparison")
    compute = plan.options.compute
    try:
        candidates, protocol = settle(plan.candidates, plan.options.reading, request, compute)
        return results_of(run_chains(plan_scoring(candidates, protocol, compute, workers), workers)), []
    except ScoreError as error:
        return {}, [f"There are no log scores. {error}"]
