"""Partial and intrinsic Bayes factors, which spend a few rows on making improper priors proper.

Under an improper prior the marginal likelihood m(y) has an arbitrary constant. It cancels in m(y)/m(y_ℓ), where y_ℓ is
a training sample of a few rows. The log of that ratio is the sum of the log predictive densities of the other rows,
each given those before it. That is minus a prequential log score whose start, the first rows that are not scored, is
y_ℓ. So this file only sets up that score and runs it.

One order of the rows gives a partial Bayes factor. The mean of its log over random orders, each with its own training
sample, gives the geometric intrinsic Bayes factor of Berger and Pericchi (1996).
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from pymc_scores.errors import by_model
from pymc_scores.predictive.chains.run import results_of
from pymc_scores.predictive.options import Compute, Reading
from pymc_scores.predictive.prequential import Scoring, plan_scoring, run_chains
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.read.settle import settle
from pymc_scores.protocol.protocol import Protocol, Request
from pymc_scores.results.evidence import Evidence, from_training
from pymc_scores.results.pairing import paired
from pymc_scores.workers.pool import Workers


def plan_training(
    candidates: Candidates, reading: Reading, protocol: Protocol, compute: Compute, workers: Workers
) -> Scoring:
    """Compile the models for a log score, and choose the training samples. Nothing is sampled yet.

    The samples are as small as leaves every model proper, unless the user gave start=. `candidates` are the models as
    they were read, under the options in `reading`. A protocol says how the rows are taken and scored. `protocol` is the
    comparison's, from which the user's start, order and shuffles are taken to make a new one for the log score.
    """
    asked = protocol.request
    order = None
    if asked.order is not None:
        # The protocol's orders are of rows, even where the user's are of groups.
        order = protocol.orders if protocol.shuffled else protocol.orders[0]
    request = Request(rule="log", start=asked.start, order=order, shuffles=asked.shuffles, purpose="training")
    candidates, protocol = settle(candidates, reading, request, compute)
    return plan_scoring(candidates, protocol, compute, workers)


def training_evidence(scoring: Scoring, workers: Workers) -> Evidence:
    """Run the particle sampler, and return each model's log evidence given the training samples."""
    runs = run_chains(scoring, workers)
    results = results_of(runs)
    # A prior's effect is about how far the model's log evidence would move if that prior were twice as wide. No model's
    # value is reached through another's here, so these effects are also the shifts in the values that are reported.
    effects = {name: run.prior_effects for name, run in runs.items()}
    warnings: dict[Hashable, tuple[str, ...]] = {name: result.warnings for name, result in results.items()}
    return replace(
        from_training(paired(results)),
        cautions=scoring.protocol.cautions,
        warnings=warnings,
        # The notes are on priors that conflict with the likelihood, and on what the checks of each model found.
        notes=by_model({name: run.conflict.notes + run.inspection.notes for name, run in runs.items()}),
        prior_effects=effects,
        prior_shifts=effects,
        training=_training_rows(scoring),
    )


def _training_rows(scoring: Scoring) -> np.ndarray:
    """The indices of the data's rows in each training sample, with shape (orders, rows of the largest sample).

    Where the data arrive in groups of different sizes, the samples differ in size, and are padded with −1.
    """
    timeline = scoring.protocol.timeline
    samples = []
    for order in scoring.start.orders:
        # The start is counted in steps, each of one row or one group. Both masks are indexed by the row in the data.
        is_in_start = timeline.steps(order) < scoring.start.length
        is_training = is_in_start & timeline.present  # A row whose response is missing trains nothing.
        samples.append(order[is_training[order]])
    rows = np.full((len(samples), max(map(len, samples))), -1)
    for row, sample in zip(rows, samples):
        row[: len(sample)] = sample
    return rows
