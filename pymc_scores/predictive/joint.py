"""The joint score: each observation predicted from all the others, from the draws of one fit."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError, for_each
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.integrate.marginalised import Marginalised, for_draws
from pymc_scores.predictive.observers.estimators import estimators_for
from pymc_scores.predictive.observers.integrands import Integrands
from pymc_scores.predictive.observers.tails import HEAVY, tail_shape, vanishing_noise
from pymc_scores.predictive.options import Compute, Models, Reading, entries_of
from pymc_scores.predictive.read.agreement import agree
from pymc_scores.predictive.read.draws import Draws
from pymc_scores.predictive.read.settle import read_models
from pymc_scores.results.score import ScoreResult, build_result
from pymc_scores.results.terms import Terms
from pymc_scores.rules.choice import RuleLike
from pymc_scores.workers.pool import Workers

BATCHES = 16  # runs of consecutive draws, long enough to be nearly independent


def joint_scores(models: Models, reading: Reading, rule: RuleLike, compute: Compute) -> dict[Hashable, ScoreResult]:
    fits = {name: idata for name, (_, idata) in entries_of(models).items() if idata is not None}
    if len(fits) < len(models):
        raise ScoreError("The joint score needs posterior draws. Pass each model as (model, idata).")
    with compute.workers(default_cores=1) as workers:
        found = for_each(read_models(models, reading), lambda _, candidate: for_draws(candidate))
        draws = for_each(found, lambda name, model: Draws(model.candidate, model.graph.vector, fits[name]))
        probed = for_each(found, lambda name, m: replace(m.candidate, draws=m.with_latents(draws[name].spread_out(3))))
        for name, candidate in agree(probed, rule, reading).items():
            found[name].candidate = candidate
        return for_each(found, lambda name, model: _score(model, draws[name], compute, workers))


def _score(model: Marginalised, draws: Draws, compute: Compute, workers: Workers) -> ScoreResult:
    candidate = model.candidate
    outcomes = model.outcomes
    graph = model.graph
    timeline = model.candidate.timeline
    differentiated = [o.index for o in outcomes if o.rule.differentiates]
    likelihood = Likelihood(
        graph, differentiated, compute.backend, "never" if model.discrete_latents else "if possible"
    )
    length = 1 if graph.whole else max(o.n_rows for o in model.observed)
    schedule = Schedule([o.rows * length // o.n_rows for o in model.observed], length)
    warnings = candidate.warnings + candidate.unit_warnings + draws.warnings()
    warnings += draws.stationarity_warnings(likelihood, schedule)
    estimators = estimators_for(outcomes, model, likelihood, draws.spread_out(3))

    average = partial(_average, [e.integrands for e in estimators], likelihood, schedule)
    batches = workers.run([(average, theta) for theta in np.array_split(draws.theta, BATCHES)])
    means = [np.array([batch[k][0] for batch in batches]) for k in range(len(estimators))]
    statistics = [np.concatenate([batch[k][1] for batch in batches]) for k in range(len(estimators))]
    del batches
    values = np.concatenate([r.terms(own) for r, own in zip(estimators, means)], axis=1)

    warnings += [text for estimator in estimators for text in estimator.doubts]
    shapes = [tail_shape(statistic, np.full(len(statistic), 1 / len(statistic))) for statistic in statistics]
    for outcome, shape in zip(outcomes, shapes):
        warnings += vanishing_noise(graph.vector.parameters, outcome, likelihood, draws.theta[-1])
        if shape > HEAVY:
            warnings.append(
                f"The features of '{outcome.observed.name}' are heavy-tailed over the draws (Pareto k {shape:.2f}), so "
                "the score and its mcse are unreliable. Look for a scale near zero or an influential observation, and "
                "use a firmer prior or the prequential score."
            )
    by_element = np.hstack([np.repeat(candidate.steps_of(o.observed)(timeline.natural), o.z[0].size) for o in outcomes])
    return build_result(
        "joint",
        [o.scored() for o in outcomes],
        Terms(values[None], by_element[None], 0, is_series=candidate.series is not None),
        timeline.natural[None],
        groups=timeline.groups,
        draws=len(draws.theta),
        warnings=warnings,
        notes=candidate.notes,
        diagnostics=xr.Dataset(draws.convergence | {"pareto_k": np.fmax.reduce(shapes)} | model.passes),
    )


def _average(
    integrands: list[Integrands], likelihood: Likelihood, schedule: Schedule, theta: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each variable, the means over these draws, and each draw's statistic for the tail check."""
    weights = np.full(len(theta), 1 / len(theta))
    steps = range(schedule.n_steps)
    found = []
    for own in integrands:
        means = own.empty_means(likelihood)
        with np.errstate(all="ignore"):
            found.append((means, own.accumulate(means, likelihood, schedule, theta, weights, steps)))
    return found
