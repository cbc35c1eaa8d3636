"""The joint score: each observation is predicted from all the others, with the draws of one fit.

A local scoring rule needs only derivatives or ratios of the predictive density at the observed value. For a
leave-one-out predictive, these follow from posterior means under all the data, so nothing is refitted. For example, if
g is the derivative of the log likelihood in yᵢ, the derivative of log p(yᵢ | the other data) is E[g]. The functions
that are averaged, such as g, are called integrands. The draws are split into batches, and the spread of the score over
the batches gives its Monte Carlo error.
"""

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
from pymc_scores.predictive.read.candidate import Candidate
from pymc_scores.predictive.read.draws import Draws
from pymc_scores.predictive.read.settle import read_models
from pymc_scores.results.score import ScoreResult, build_result
from pymc_scores.results.terms import Terms
from pymc_scores.rules.choice import RuleLike
from pymc_scores.workers.pool import Workers

BATCHES = 16  # the draws are cut into this many runs, which are long enough to be nearly independent
TYPICAL_DRAWS = 3  # the model is examined at this many draws, to learn its sample space and which values interact


def joint_scores(models: Models, reading: Reading, rule: RuleLike, compute: Compute) -> dict[Hashable, ScoreResult]:
    """The joint score of each ``(model, idata)`` pair, all under one rule and on one scale."""
    fits = {name: idata for name, (_, idata) in entries_of(models).items() if idata is not None}
    if len(fits) < len(models):
        raise ScoreError("The joint score needs posterior draws. Pass each model as (model, idata).")
    with compute.workers(default_cores=1) as workers:
        # Latent variables are integrated out where that is possible, and only the draws of the rest are read.
        marginalised = for_each(read_models(models, reading), lambda _, candidate: for_draws(candidate))
        draws = for_each(marginalised, lambda name, model: Draws(model.candidate, model.graph.vector, fits[name]))

        def with_typical_draws(name: Hashable, model: Marginalised) -> Candidate:
            return replace(model.candidate, draws=model.with_latents(draws[name].spread_out(TYPICAL_DRAWS)))

        # `agree` settles the rule, the sample space and the scale, and refuses models that cannot share them.
        for name, candidate in agree(for_each(marginalised, with_typical_draws), rule, reading).items():
            marginalised[name].candidate = candidate
        return for_each(marginalised, lambda name, model: _score(model, draws[name], compute, workers))


def _score(model: Marginalised, draws: Draws, compute: Compute, workers: Workers) -> ScoreResult:
    """One model's joint score, with its diagnostics and warnings."""
    candidate = model.candidate  # This is the model as it was read, with its latents.
    outcomes = model.outcomes  # There is one for each scored variable, with its rule and its transformed data z.
    timeline = candidate.timeline  # It groups the rows into steps, and its `natural` is their default order.
    likelihood, schedule = _compiled(model, compute.backend)
    warnings = candidate.warnings + candidate.unit_warnings + draws.warnings()
    warnings += draws.stationarity_warnings(likelihood, schedule)
    estimators = estimators_for(outcomes, model, likelihood, draws.spread_out(TYPICAL_DRAWS))

    average = partial(_average, [estimator.integrands for estimator in estimators], likelihood, schedule)
    batches = workers.run([(average, theta) for theta in np.array_split(draws.theta, BATCHES)])
    # Each batch has a pair (means, sizes) for each scored variable. They are regrouped by variable.
    means = [np.array([batch[k][0] for batch in batches]) for k in range(len(estimators))]
    sizes = [np.concatenate([batch[k][1] for batch in batches]) for k in range(len(estimators))]
    del batches  # They can be large, and have been copied.
    # These are jackknife pseudo-values of each value's score, with the shape (batches, values).
    values = np.concatenate([estimator.terms(own) for estimator, own in zip(estimators, means)], axis=1)

    warnings += [text for estimator in estimators for text in estimator.doubts]
    pareto_ks = [tail_shape(by_draw, np.full(len(by_draw), 1 / len(by_draw))) for by_draw in sizes]
    for outcome, pareto_k in zip(outcomes, pareto_ks):
        warnings += vanishing_noise(model.graph.vector.parameters, outcome, likelihood, draws.theta[-1])
        if pareto_k > HEAVY:
            warnings.append(
                f"The quantities that the score of '{outcome.observed.name}' averages are heavy-tailed over the draws "
                f"(Pareto k {pareto_k:.2f}), so the score and its mcse are unreliable. Look for a scale near zero or "
                "an influential observation, and use a firmer prior or the prequential score."
            )

    # The values of one row, or of one group of rows, make one step. The standard error is taken over the steps.
    step_of_value = []
    for outcome in outcomes:
        step_of_row = candidate.steps_of(outcome.observed)(timeline.natural)
        step_of_value.append(np.repeat(step_of_row, outcome.z[0].size))
    # A result has a first axis for the orders of the rows. The joint score has just one, so [None] adds that axis.
    return build_result(
        "joint",
        [outcome.scored() for outcome in outcomes],
        Terms(values[None], np.hstack(step_of_value)[None], start=0, is_series=candidate.series is not None),
        timeline.natural[None],
        groups=timeline.groups,
        draws=len(draws.theta),
        warnings=warnings,
        notes=candidate.notes,
        # `convergence` has r_hat, the bulk ESS and the divergences, and `passes` says what was integrated out.
        diagnostics=xr.Dataset(draws.convergence | {"pareto_k": np.fmax.reduce(pareto_ks)} | model.passes),
    )


def _compiled(model: Marginalised, backend: str | None) -> tuple[Likelihood, Schedule]:
    """The compiled likelihood, and a schedule that serves only to evaluate it a few rows at a time."""
    differentiated = [o.index for o in model.outcomes if o.rule.differentiates]
    # The gradient in the parameters is needed only to test that the draws belong to the model.
    likelihood = Likelihood(
        model.graph, differentiated, backend, gradient="never" if model.discrete_latents else "if possible"
    )
    # A likelihood that cannot be split by rows is one step. Otherwise each variable's rows are spread evenly.
    n_steps = 1 if model.graph.whole else max(o.n_rows for o in model.observed)
    step_of_each_row = [o.rows * n_steps // o.n_rows for o in model.observed]
    return likelihood, Schedule(step_of_each_row, n_steps)


def _average(
    integrands: list[Integrands], likelihood: Likelihood, schedule: Schedule, theta: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each variable: its integrands' means over one batch of draws, and their size at each draw.

    The sizes show whether the means are heavy-tailed.
    """
    weights = np.full(len(theta), 1 / len(theta))
    steps = range(schedule.n_steps)
    found = []
    for own in integrands:
        means = own.empty_means(likelihood)
        with np.errstate(all="ignore"):
            sizes = own.accumulate(means, likelihood, schedule, theta, weights, steps)
        found.append((means, sizes))
    return found
