"""Iterated batch importance sampling for several models under one protocol.

`plan_scoring` does all that comes before the sampler, and `run_chains` does the rest.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np

from pymc_scores.errors import for_each, for_one
from pymc_scores.graph.likelihood import Likelihood
from pymc_scores.predictive.chains.posterior import Order
from pymc_scores.predictive.chains.run import Run, Runs
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.integrate.marginalised import for_particles
from pymc_scores.predictive.integrate.sequential import Inspection, Sequential, Sequentials
from pymc_scores.predictive.observers.base import Chain
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.start.training import Start, proper_start
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.protocol.timeline import sorted_warnings
from pymc_scores.results.cautions import deviance_scale
from pymc_scores.workers.pool import Workers

CHAINS = 8
# Sorted rows move a flexible model's posterior far at every step. The bias of its chains, which falls as 1/particles,
# can then exceed their mcse. So they are run again with more if that mcse is over NOISY, on the scale of a deviance.
NOISY = 0.2
MORE_PARTICLES = 4
MOST_SHARING = 4  # however many orders there are, a chain keeps at least a quarter of the usual particles

type Samplers = dict[Hashable, Sampler]
type Orders = dict[Hashable, list[Order]]


@dataclass(frozen=True, eq=False)
class Scoring:
    """Models that are ready for the sampler: compiled, inspected, and with a start that leaves them all proper."""

    models: Sequentials
    protocol: Protocol
    start: Start
    inspections: dict[Hashable, Inspection]
    samplers: Samplers
    has_rival_modes: dict[Hashable, bool]  # for the models that were searched
    chains: int  # for each order
    compute: Compute

    @property
    def warnings(self) -> dict[Hashable, list[str]]:
        """What is doubtful about each model already, and should be said before the long work."""
        return {name: inspection.warnings for name, inspection in self.inspections.items()}


def plan_scoring(candidates: Candidates, protocol: Protocol, compute: Compute, workers: Workers) -> Scoring:
    """Integrate out the latents that the protocol allows, compile what is left, and find the start."""
    marginalised = for_each(candidates, lambda _, candidate: for_particles(candidate, protocol, compute.backend))
    models = for_each(marginalised, lambda _, own: Sequential(own, protocol, compute.backend).require_steps_allowed())
    tasks = [(partial(for_one, name, function=_compile), model) for name, model in models.items()]
    for model, likelihood in zip(models.values(), workers.prepare_graphs(tasks)):
        model.likelihood = likelihood
    return _from_start(models, protocol, proper_start(models, protocol, workers), compute, workers)


def _compile(name: Hashable, model: Sequential) -> Likelihood:
    return model.likelihood


def _from_start(models: Sequentials, protocol: Protocol, start: Start, compute: Compute, workers: Workers) -> Scoring:
    chains = compute.chains or CHAINS
    shared_by = 1
    replicates = chains
    if protocol.pools_orders:
        planned_orders = len(start.orders) + protocol.held_back
        chains = compute.chains or ceil(CHAINS / planned_orders)
        shared_by = int(np.clip(planned_orders * chains // CHAINS, 1, MOST_SHARING))
        replicates = len(start.orders)

    def inspect(name: Hashable, model: Sequential) -> Inspection:
        best_guess, _ = start.launches[name][0].guesses[0]
        found = model.inspected(best_guess)
        return replace(found, warnings=found.warnings + _doubts(model, protocol, start, replicates))

    inspections = for_each(models, inspect)
    samplers = {
        name: model.sampler(name, inspections[name], compute.particles, shared_by, chains)
        for name, model in models.items()
    }
    # The parts of a mixture trade places freely while the rows are few, and the particles follow them from there. How
    # well they do shows in the spread of the orders. The Bayes factor, which ranks, makes a search of its own.
    may_skip = protocol.request.is_second_opinion and protocol.pools_orders
    searched = {name: own for name, own in samplers.items() if not (may_skip and models[name].is_mixture)}
    has_rival_modes = search_for_rival_modes(searched, _orders(models, start), compute, workers)
    return Scoring(models, protocol, start, inspections, samplers, has_rival_modes, chains, compute)


def run_chains(scoring: Scoring, workers: Workers) -> Runs:
    """Each model's chains in each order."""
    orders = _orders(scoring.models, scoring.start)
    for own in orders.values():
        own[0] = replace(own[0], is_first=True)
    orders = with_modes(scoring.samplers, orders, scoring.has_rival_modes, scoring.compute, workers)
    chains = sample(scoring.samplers, orders, scoring.chains, scoring.compute, workers)
    runs = {
        name: Run(
            model=model,
            protocol=scoring.protocol,
            start=scoring.start,
            inspection=scoring.inspections[name],
            sampler=scoring.samplers[name],
            orders=orders[name],
            chains=chains[name],
        )
        for name, model in scoring.models.items()
    }
    if not scoring.start.is_sorted or scoring.compute.particles is not None:
        return runs
    noisy = for_each(runs, lambda _, run: _is_noisy(run))
    larger = {name: run.sampler.enlarged(MORE_PARTICLES) for name, run in runs.items() if noisy[name]}
    for name, again in sample(larger, orders, scoring.chains, scoring.compute.reseeded(1), workers).items():
        runs[name] = replace(runs[name], sampler=larger[name], chains=again)
    return runs


def _is_noisy(run: Run) -> bool:
    rule = "local" if run.inspection.estimators else "log"
    return deviance_scale(run.terms, rule, unit_free=False) * run.terms.mcse > NOISY


def with_more_orders(runs: Runs, scoring: Scoring, protocol: Protocol, total: int, workers: Workers) -> Runs:
    """The runs in the first `total` of the protocol's orders."""
    done = next(iter(runs.values()))
    start = proper_start(scoring.models, protocol.part(len(done.orders), total), workers, done.start)
    # The further chains must repeat neither the first ones nor those of the Bayes factor.
    compute = scoring.compute.reseeded(total)
    if start.length > done.start.length:
        # All the orders share one start, so those that are done must be done again.
        protocol = protocol.part(0, total)
        start = proper_start(scoring.models, protocol, workers, start)
        return run_chains(_from_start(scoring.models, protocol, start, compute, workers), workers)
    samplers = {name: run.sampler for name, run in runs.items()}
    orders = with_modes(samplers, _orders(scoring.models, start), scoring.has_rival_modes, compute, workers)
    chains = sample(samplers, orders, len(done.chains[0]), compute, workers)
    return {
        name: replace(
            run, start=run.start.joined(start), orders=run.orders + orders[name], chains=run.chains + chains[name]
        )
        for name, run in runs.items()
    }


def _orders(models: Sequentials, start: Start) -> Orders:
    return {
        name: [model.order(rows, start.length, launch) for rows, launch in zip(start.orders, start.launches[name])]
        for name, model in models.items()
    }


def _seeds_for_modes(orders: Orders, compute: Compute) -> dict[Hashable, np.random.SeedSequence]:
    """Each model's seed has a child for each order, which its chains use, and one more for its modes."""
    _, *seeds = compute.seeds(len(orders))
    return {name: seed.spawn(len(own) + 1)[-1] for (name, own), seed in zip(orders.items(), seeds)}


def search_for_rival_modes(
    samplers: Samplers, orders: Orders, compute: Compute, workers: Workers
) -> dict[Hashable, bool]:
    """Whether each model's posterior has several modes, by a quick search in the first order."""
    seeds = _seeds_for_modes(orders, compute)
    tasks = [(sampler.has_rival_modes, (orders[name][0], seeds[name])) for name, sampler in samplers.items()]
    return dict(zip(samplers, workers.prepare(tasks)))


def with_modes(
    samplers: Samplers, orders: Orders, has_rival_modes: Mapping[Hashable, bool], compute: Compute, workers: Workers
) -> Orders:
    """Each model's orders. Those of a model with rival modes gain the modes that a thorough search finds."""
    seeds = _seeds_for_modes(orders, compute)
    found = dict(orders)
    for name, sampler in samplers.items():
        if has_rival_modes.get(name):
            cover = sampler.covering_modes
            found[name] = workers.run([(cover, (order, seeds[name])) for order in orders[name]])
    return found


def sample(
    samplers: Samplers, orders: Orders, count: int, compute: Compute, workers: Workers
) -> dict[Hashable, list[list[Chain]]]:
    """`count` chains for each model and order."""
    tasks = [
        (sampler, (order, child))
        for (name, sampler), seed in zip(samplers.items(), compute.seeds(len(samplers))[1:])
        for order, parent in zip(orders[name], seed.spawn(len(orders[name])))
        for child in parent.spawn(count)
    ]
    chains = iter(workers.run(tasks))
    return {name: [[next(chains) for _ in range(count)] for _ in orders[name]] for name in samplers}


def _doubts(model: Sequential, protocol: Protocol, start: Start, replicates: int) -> list[str]:
    texts = list(model.candidate.unit_warnings) if protocol.weights is None else []
    for o in model.outcomes:
        if protocol.as_held and o.z.ndim == 1:
            texts += sorted_warnings(o.observed.name, o.z)
    if start.n_scored < 3 and protocol.request.start is None and protocol.request.purpose != "training":
        texts.append(
            f"The default start leaves only {start.n_scored} of the steps to score. A step is one index of the "
            "data's leading axis, or one group: put the longest axis first, or choose start= yourself."
        )
    if replicates < CHAINS:
        texts.append(f"An mcse from {replicates} chains or orders is itself uncertain. Use at least {CHAINS}.")
    return texts
