"""Evidence from training samples: log m(y) − log m(y_ℓ), which is minus the log score after the start ℓ."""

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
    """Log scores in the protocol's orders, after starts that are minimal unless their size was given."""
    asked = protocol.request
    order = None
    if asked.order is not None:
        # The protocol's orders are of rows, even where the user's are of groups.
        order = protocol.orders if protocol.shuffled else protocol.orders[0]
    request = Request(rule="log", start=asked.start, order=order, shuffles=asked.shuffles, purpose="training")
    candidates, protocol = settle(candidates, reading, request, compute)
    return plan_scoring(candidates, protocol, compute, workers)


def training_evidence(scoring: Scoring, workers: Workers) -> Evidence:
    runs = run_chains(scoring, workers)
    results = results_of(runs)
    effects = {name: run.prior_effects for name, run in runs.items()}
    warnings: dict[Hashable, tuple[str, ...]] = {name: result.warnings for name, result in results.items()}
    return replace(
        from_training(paired(results)),
        cautions=scoring.protocol.cautions,
        warnings=warnings,
        notes=by_model({name: run.conflict.notes + run.inspection.notes for name, run in runs.items()}),
        prior_effects=effects,
        prior_shifts=effects,
        training=_training_rows(scoring),
    )


def _training_rows(scoring: Scoring) -> np.ndarray:
    """A row of indices for each training sample. Groups may differ in size, so the rows are padded with −1."""
    timeline = scoring.protocol.timeline
    start = scoring.start
    samples = [order[(timeline.steps(order)[order] < start.length) & timeline.present[order]] for order in start.orders]
    rows = np.full((len(samples), max(map(len, samples))), -1)
    for row, sample in zip(rows, samples):
        row[: len(sample)] = sample
    return rows
