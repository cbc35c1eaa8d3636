"""The joint score: each observation predicted from all the others, from the draws of one fit."""

from functools import partial

import numpy as np
import xarray as xr

from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.draws import Draws
from pymc_scores.predictive.estimators import estimator_for
from pymc_scores.predictive.integrands import Integrands
from pymc_scores.predictive.options import Options
from pymc_scores.predictive.outcomes import ScoredModel
from pymc_scores.predictive.tails import HEAVY, tail_shape, vanishing_noise
from pymc_scores.results.score import ScoreResult, build_result
from pymc_scores.results.terms import Terms
from pymc_scores.rules.choice import rule_notes

BATCHES = 16  # runs of consecutive draws, long enough to be nearly independent


def score_jointly(
    model: ScoredModel,
    draws: Draws,
    options: Options,
) -> ScoreResult:
    prepared, outcomes = model.prepared, model.outcomes
    timeline, graph = prepared.timeline(options.groups), prepared.graph
    likelihood = Likelihood(
        graph, model.differentiated, options.backend, "never" if prepared.discrete_latents else "if possible"
    )
    length = 1 if graph.whole else max(o.n_rows for o in prepared.observed)
    schedule = Schedule([o.rows * length // o.n_rows for o in prepared.observed], length)
    warnings = (
        model.warnings + model.unit_warnings + draws.warnings() + draws.stationarity_warnings(likelihood, schedule)
    )
    estimators = [estimator_for(prepared, outcome, likelihood, prepared.probes) for outcome in outcomes]

    average = partial(_average, [e.integrands for e in estimators], likelihood, schedule)
    batches = options.run([(average, theta) for theta in np.array_split(draws.theta, BATCHES)])
    means = [np.array([batch[k][0] for batch in batches]) for k in range(len(estimators))]
    statistics = [np.concatenate([batch[k][1] for batch in batches]) for k in range(len(estimators))]
    del batches
    values = np.concatenate([r.terms(own) for r, own in zip(estimators, means)], axis=1)

    warnings += [text for estimator in estimators for text in estimator.doubts]
    shapes = [tail_shape(statistic, np.full(len(statistic), 1 / len(statistic))) for statistic in statistics]
    for outcome, shape in zip(outcomes, shapes):
        warnings += vanishing_noise(prepared, outcome, likelihood, draws.theta[-1])
        if shape > HEAVY:
            warnings.append(
                f"The features of '{outcome.observed.name}' are heavy-tailed over the draws (Pareto k {shape:.2f}), so "
                "the score and its mcse are unreliable. Look for a scale near zero or an influential observation, and "
                "use a firmer prior or the prequential score."
            )
    steps = prepared.steps(timeline, timeline.natural)
    by_element = np.concatenate([np.repeat(steps[o.index], o.z[0].size) for o in outcomes])
    notes = model.notes + [note for o in outcomes for note in rule_notes(o.rule)]
    return build_result(
        "joint",
        [o.scored() for o in outcomes],
        Terms(values[None], by_element[None], 0),
        timeline.natural[None],
        groups=timeline.groups,
        draws=len(draws.theta),
        warnings=warnings,
        notes=notes,
        diagnostics=xr.Dataset(draws.convergence | {"pareto_k": np.fmax.reduce(shapes)} | prepared.marginalised),
    )


def _average(
    integrands: list[Integrands], likelihood: Likelihood, schedule: Schedule, theta: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each variable, the means over these draws, and each draw's statistic for the tail check."""
    weights, steps, found = np.full(len(theta), 1 / len(theta)), range(schedule.n_steps), []
    for own in integrands:
        means = own.empty_means(likelihood)
        with np.errstate(all="ignore"):
            found.append((means, own.accumulate(means, likelihood, schedule, theta, weights, steps)))
    return found
