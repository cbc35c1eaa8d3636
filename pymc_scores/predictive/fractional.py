"""log m(y) − log ∫πLᵇ, by tempering the likelihood from the power b to 1."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from pymc_scores.errors import Announcer, ScoreError, for_each
from pymc_scores.graph.likelihood import Schedule
from pymc_scores.predictive.chain import Chain, Course, Job
from pymc_scores.predictive.diagnostics import sampler_warnings
from pymc_scores.predictive.options import Options
from pymc_scores.predictive.posterior import FractionalPosterior
from pymc_scores.predictive.prequential import CHAINS, Problems, with_modes
from pymc_scores.predictive.problem import PrequentialProblem
from pymc_scores.predictive.propriety import ProprietyCheck
from pymc_scores.predictive.workers import Task
from pymc_scores.validation import generator


def fractional_evidence(
    problems: Problems, fraction: float, options: Options, announce: Announcer
) -> dict[Hashable, tuple[np.ndarray, list[str]]]:
    """For each model, each chain's estimate and the warnings."""
    seeds = np.random.SeedSequence(generator(options.random_seed).integers(2**63, size=2).tolist()).spawn(len(problems))
    jobs, count = (
        for_each(problems, lambda name, problem: _job(name, problem, fraction, options)),
        options.chains or CHAINS,
    )
    tasks, courses = list[Task[Chain]](), {}
    for (name, (job, course, doubts)), seed in zip(jobs.items(), seeds):
        announce(doubts, name)
        (courses[name],) = with_modes(job, [course], seed, options)
        tasks += [(job, (courses[name], child)) for child in seed.spawn(count)]
    chains, found = iter(options.run(tasks)), {}
    for name, (job, _, doubts) in jobs.items():
        own = [next(chains) for _ in range(count)]
        log_jacobian = sum(np.log(np.abs(o.slopes[0])).sum() for o in problems[name].outcomes)
        values = np.array([chain.by_step["log_predictive"][1] for chain in own]) + (1 - fraction) * log_jacobian
        found[name] = values, doubts + sampler_warnings(job, [courses[name]], [own], [np.arange(2)])
    return found


def _job(
    name: Hashable, problem: PrequentialProblem, fraction: float, options: Options
) -> tuple[Job, Course, list[str]]:
    if len(problem.prepared.scored) < len(problem.prepared.observed):
        raise ScoreError(
            'The fractional factor takes the whole likelihood. Leave out var_names=, or use method="intrinsic".'
        )
    likelihood = problem.likelihood
    schedule = Schedule([np.zeros(len(y), int) for y in likelihood.data], 2)
    posterior = FractionalPosterior(likelihood, schedule, fraction)
    check = ProprietyCheck(posterior, 1, problem.names)
    search = check.by_search()
    if improper := search.improper or check.by_profile(search.guesses[0][0]).improper:
        raise ScoreError(
            f"With a fraction {fraction:.3g} of the likelihood, the posterior of {improper} is improper or "
            "unidentified. Use a larger fraction=, or a proper prior."
        )
    plan = problem.plan(search.guesses[0][0])
    job = replace(problem.job(name, plan, options.particles), posterior=posterior.with_centring(False))
    return job, Course(schedule, 1, search.guesses), problem.model.warnings + plan.warnings
