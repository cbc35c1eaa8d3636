"""Iterated batch importance sampling for several models under one protocol, a stage to each function."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from pymc_scores.errors import Announcer, for_each
from pymc_scores.predictive.chains.run import Run, Runs
from pymc_scores.predictive.chains.sampler import Order, Sampler
from pymc_scores.predictive.integrate.marginalised import for_particles
from pymc_scores.predictive.integrate.sequential import Sequential, Sequentials
from pymc_scores.predictive.observers.base import Chain
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.read.candidate import Candidates
from pymc_scores.predictive.start.training import Start, proper_start
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.protocol.timeline import sorted_warnings

CHAINS = 8


def integrate_latents(candidates: Candidates, protocol: Protocol, compute: Compute) -> Sequentials:
    models = for_each(candidates, lambda _, candidate: for_particles(candidate, protocol, compute.backend))
    return for_each(models, lambda _, model: Sequential(model, protocol, compute.backend).require_steps_allowed())


def run_chains(models: Sequentials, protocol: Protocol, start: Start, compute: Compute, announce: Announcer) -> Runs:
    """Each model's chains in each order. What is doubtful already is announced before the long work."""
    planned = len(start.orders) + protocol.held_back
    count = compute.chains or (-(-CHAINS // planned) if protocol.pools_orders else CHAINS)
    shared_by = int(np.clip(planned * count // CHAINS, 1, 4)) if protocol.pools_orders else 1
    inspections = for_each(models, lambda name, model: model.inspected(start.checks[name][0].search.guesses[0][0]))
    for name, own in inspections.items():
        own.warnings.extend(
            _doubts(models[name], protocol, start, len(start.orders) if protocol.pools_orders else count)
        )
        announce(own.warnings, name)
    samplers = {
        name: m.sampler(name, inspections[name], compute.particles, shared_by, count) for name, m in models.items()
    }
    orders = {
        name: [model.order(rows, check, protocol) for rows, check in zip(start.orders, start.checks[name])]
        for name, model in models.items()
    }
    orders = {
        name: [replace(own[0], is_first=protocol.request.defaults.checks_fit), *own[1:]] for name, own in orders.items()
    }
    orders = with_modes(samplers, orders, compute)
    chains = sample(samplers, orders, count, compute)
    return {
        name: Run(model, protocol, start, inspections[name], samplers[name], orders[name], chains[name])
        for name, model in models.items()
    }


def with_more_orders(runs: Runs, protocol: Protocol, compute: Compute, announce: Announcer) -> Runs:
    """The runs of the protocol's first round, and those of its second."""
    models, first = {name: run.model for name, run in runs.items()}, next(iter(runs.values())).start
    rest = protocol.rounds()[1]
    rest = replace(rest, request=replace(rest.request, defaults=replace(rest.request.defaults, checks_fit=False)))
    if (start := proper_start(models, rest, first.length)).length > first.length:  # all the orders share one start
        return run_chains(models, protocol, proper_start(models, protocol, start.length), compute, announce)
    more = run_chains(models, rest, start, compute.reseeded(), announce)
    return {name: run.joined(more[name]) for name, run in runs.items()}


def with_modes(
    samplers: dict[Hashable, Sampler], orders: dict[Hashable, list[Order]], compute: Compute
) -> dict[Hashable, list[Order]]:
    """Each model's orders, with the modes that were found."""
    found = {name: orders[name] for name in samplers}
    for (name, sampler), parent in zip(samplers.items(), compute.seeds(len(samplers))[1:]):
        seed = parent.spawn(len(own := orders[name]) + 1)[-1]  # the others are for the chains
        if sampler.has_rival_modes(own[0], seed):
            quiet = replace(compute, progressbar=compute.progressbar and len(own) > 1)
            found[name] = quiet.run([(sampler.covering_modes, (order, seed)) for order in own])
    return found


def sample(
    samplers: dict[Hashable, Sampler], orders: dict[Hashable, list[Order]], count: int, compute: Compute
) -> dict[Hashable, list[list[Chain]]]:
    """`count` chains for each model and order."""
    tasks = [
        (sampler, (order, child))
        for (name, sampler), seed in zip(samplers.items(), compute.seeds(len(samplers))[1:])
        for order, parent in zip(orders[name], seed.spawn(len(orders[name])))
        for child in parent.spawn(count)
    ]
    chains = iter(compute.run(tasks))  # type: ignore[arg-type]
    return {name: [[next(chains) for _ in range(count)] for _ in orders[name]] for name in samplers}


def _doubts(model: Sequential, protocol: Protocol, start: Start, replicates: int) -> list[str]:
    texts = model.candidate.unit_warnings * (protocol.weights is None)
    for o in model.outcomes:
        texts += sorted_warnings(o.observed.name, o.z) if protocol.as_held and o.z.ndim == 1 else []
    if start.n_scored < 3 and protocol.request.start is None and protocol.request.defaults.spare:
        texts.append(
            f"The default start leaves only {start.n_scored} of the steps to score. A step is one index of the "
            "data's leading axis, or one group: put the longest axis first, or choose start= yourself."
        )
    if replicates < CHAINS:
        texts.append(f"An mcse from {replicates} chains or orders is itself uncertain. Use at least {CHAINS}.")
    return texts
