"""Compute the prequential scores for `select`, in only as many random orders as its decision needs.

A prequential score predicts the data one *step* (a row, or a group of rows) at a time, after an unscored *start*, and
adds up the losses, or *terms*. It depends on the *order* of the steps, so it is averaged over random orders. A model's
*run* holds the output of the particle sampler in all the orders so far.

A few orders are run first. The Monte Carlo variance of a gap between two scores falls as 1/orders, so if its error is
twice what can be allowed, four times as many orders are run, up to the number in the plan. How much error is allowed
depends on whether the scores rank the models or only give a second opinion on Bayes factors (the *evidence*). The same
runs also give each model's log score, and a test of its fit from its probability integral transforms (PIT).

The `Plan` says what the comparison will compute. Its `scoring` holds the models compiled for the sampler, its
`protocol` holds all the orders that may be run, and its `evidence` is None unless Bayes factors are to be computed.
The log scores and the test of fit need `are_normalised`, which says that every density has its normalising constant.
"""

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
from pymc_scores.results.cautions import RULED_OUT, deviance_scale
from pymc_scores.results.evidence import Evidence
from pymc_scores.results.fit import uniformity_p
from pymc_scores.results.pairing import Difference, paired
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.selection import Details
from pymc_scores.results.terms import Terms
from pymc_scores.results.verdict import Scores
from pymc_scores.workers.pool import Workers

# A gap in score is settled once it is this many Monte Carlo errors wide. The first applies where the scores rank the
# models: with 8 orders, a true tie passes it once in 200 times. The second applies where they are a second opinion.
LEAD_TO_RANK = 4
LEAD_TO_ADVISE = 2
# For a second opinion, a gap is also settled once its Monte Carlo error is under this share of its standard error due
# to the data. It then adds only 5% to the whole error, so more orders would tell little more.
MINOR_ERROR = 1 / 3
TIE = 2  # The data do not tell two scores apart if their gap is under this many standard errors.
# Where the scores rank, a gap of up to FAR_BEHIND also needs a Monte Carlo error under PRECISE. Both are on the scale
# of a deviance, which is twice a difference of log likelihoods.
PRECISE = 1.0
FAR_BEHIND = 20.0


def prequential_scores(plan: Plan, evidence: Evidence | None, workers: Workers) -> Scores:
    """Every model's score, log score and p-value of fit, with the warnings and notes on them.

    `evidence` holds the Bayes factors, if there are any. It bears only on how many orders are run.
    """
    if plan.scoring is None:  # No scores are wanted, or the start would take all the rows.
        return Scores(notes=[*plan.notes, "The fit is not checked, since no row is predicted."])
    runs = run_chains(plan.scoring, workers)
    runs = _with_enough_orders(runs, plan.scoring, plan, evidence, workers)
    results = results_of(runs)
    logs, why_no_logs = _log_scores(runs, results, plan, workers) if plan.are_normalised else ({}, [])
    pits, why_no_pits = checked_fits(runs, plan.are_normalised, plan.options.compute)
    first_order_pits = {name: by_order[0] for name, by_order in pits.items()}
    start = next(iter(runs.values())).start  # All the models share it.

    # A result's notes are those of the model's inspection, plus some on the priors that move its score. Bayes factors
    # come with their own notes on the priors, so beside them only the inspection's are kept.
    if plan.evidence:
        notes_by_model = by_model({name: run.inspection.notes for name, run in runs.items()})
    else:
        notes_by_model = by_model({name: result.notes for name, result in results.items()})
    return Scores(
        terms=paired(results),
        log_terms=paired(logs) if logs else {},
        fit_p={name: _p_value_of_fit(by_order) for name, by_order in pits.items()},
        cautions=plan.cautions + start.cautions(len(runs)),
        warnings={name: [*result.warnings, *logs.get(name, result).warnings] for name, result in results.items()},
        notes=[*plan.notes, *why_no_logs, *why_no_pits, *notes_by_model],
        details=partial(Details, results, logs, first_order_pits),
    )


def _p_value_of_fit(pit_by_order: list[xr.Dataset]) -> float:
    """The p-value of a test that one model's transforms, of all its variables together, are uniform."""
    rows = []
    for pit in pit_by_order:
        rows.append(np.hstack([variable.values.ravel() for variable in pit.values()]))
    return uniformity_p(np.array(rows))


def _with_enough_orders(runs: Runs, scoring: Scoring, plan: Plan, evidence: Evidence | None, workers: Workers) -> Runs:
    """The runs, extended by further orders until the gaps in score are settled or the plan has no orders left."""
    available = len(plan.protocol.orders)
    while _count_orders(runs) < available:
        done = _count_orders(runs)
        terms = paired(results_of(runs))
        multiple = _multiple_to_advise(terms, evidence) if evidence else _multiple_to_rank(terms, plan)
        if multiple < 1:
            break
        # At least one order is added, and orders are run FIRST_ORDERS at a time.
        wanted = min(max(done * multiple, done + 1), available)
        in_whole_batches = FIRST_ORDERS * ceil(wanted / FIRST_ORDERS)
        runs = with_more_orders(runs, scoring, plan.protocol, in_whole_batches, workers)
    return runs


def _count_orders(runs: Runs) -> int:
    """The number of orders that have been run, which is the same for all the models."""
    return len(next(iter(runs.values())).orders)


def _multiple_to_advise(terms: Mapping[Hashable, Terms], evidence: Evidence) -> float:
    """How many times as many orders would settle whether the most probable model also has the lowest score.

    `evidence.values` holds each model's log evidence. A rival can be ruled out only if twice the log Bayes factor
    against it exceeds `RULED_OUT`. A gap's `se` is its standard error due to the data, and `mcse` its Monte Carlo
    error.
    """
    most_probable = max(evidence.values, key=evidence.values.__getitem__)
    gaps = {name: Difference(own, terms[most_probable]) for name, own in terms.items() if name != most_probable}

    def multiple(name: Hashable) -> float:
        gap = gaps[name]
        se = np.nan_to_num(gap.se)
        allowed_error = max(abs(gap.total) / LEAD_TO_ADVISE, MINOR_ERROR * se)
        # The model with the lowest score is never ruled out, so the sign of a gap may decide a rival's fate. If the
        # Bayes factor keeps the rival in any case, it is enough to know that the data do not tell the two scores apart.
        stays_anyway = 2 * (evidence.values[most_probable] - evidence.values[name]) <= RULED_OUT
        if stays_anyway:
            allowed_error = max(allowed_error, (TIE * se - abs(gap.total)) / LEAD_TO_ADVISE)
        return (gap.mcse / allowed_error) ** 2 if allowed_error > 0 else 0.0

    # One rival with a clearly lower score proves a disagreement, while agreement needs every gap to be settled.
    for_lower_scores = [multiple(name) for name, gap in gaps.items() if gap.total < 0]
    return min(for_lower_scores) if for_lower_scores else max(map(multiple, gaps))


def _multiple_to_rank(terms: Mapping[Hashable, Terms], plan: Plan) -> float:
    """How many times as many orders would settle every model's gap from the lowest score."""
    lowest, *others = sorted(terms.values(), key=lambda own: own.total)
    summary = plan.summary  # It names the rule and the weights in use. Automatic weights remove the units of the data.
    to_deviance = deviance_scale(lowest, summary.rule, unit_free=summary.weights == "auto")

    def multiple(other: Terms) -> float:
        difference = Difference(other, lowest)
        gap = to_deviance * difference.total
        error = to_deviance * difference.mcse
        allowed_error = gap / LEAD_TO_RANK if gap > FAR_BEHIND else min(gap / LEAD_TO_RANK, PRECISE)
        return (error / allowed_error) ** 2 if allowed_error > 0 and np.isfinite(error) else np.inf

    return max(map(multiple, others))


def _log_scores(
    runs: Runs, results: dict[Hashable, ScoreResult], plan: Plan, workers: Workers
) -> tuple[dict[Hashable, ScoreResult], list[str]]:
    """Each model's unweighted log score in the orders and start of `runs`, and a note if there can be none.

    `results` are the scores of those runs under the plan's own rule.
    """
    first = next(iter(runs.values()))
    is_log_rule = not first.inspection.estimators  # Only the log rule has no estimators.
    has_user_weights = isinstance(first.protocol.weights, np.ndarray)
    if is_log_rule and not has_user_weights:
        return results, []
    # Under any rule, the sampler records the log predictive density of whatever it takes in at once. That is the
    # density wanted if it takes each row of each variable on its own, or if all the observed variables are scored.
    if first.model.by_rows or all(len(own.scored) == len(own.observed) for own in plan.candidates.values()):
        return log_results(runs), []
    # Otherwise var_names= left some variables unscored, and the recorded densities include theirs. So the sampler must
    # run again, under the log rule.
    order = first.start.orders if first.protocol.shuffled else first.start.orders[0]
    request = Request(rule="log", start=first.start.length, order=order, purpose="comparison")
    compute = plan.options.compute
    try:
        candidates, protocol = settle(plan.candidates, plan.options.reading, request, compute)
        scoring = plan_scoring(candidates, protocol, compute, workers)
        return results_of(run_chains(scoring, workers)), []
    except ScoreError as error:
        return {}, [f"There are no log scores. {error}"]
