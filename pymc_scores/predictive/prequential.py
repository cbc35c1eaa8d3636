"""Iterated batch importance sampling for several models under one protocol, a stage to each function."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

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
    orders = _orders(models, protocol, start, compute)
    orders = {
        name: [replace(own[0], is_first=protocol.request.defaults.checks_fit), *own[1:]] for name, own in orders.items()
    }
    orders = with_modes(samplers, orders, compute)
    chains = sample(samplers, orders, count, compute)
    return {
        name: Run(model, protocol, start, inspections[name], samplers[name], orders[name], chains[name])
        for name, model in models.items()
    }


def with_more_orders(runs: Runs, protocol: Protocol, total: int, compute: Compute, announce: Announcer) -> Runs:
    """The runs in the first `total` of the protocol's orders."""
    models, first = {name: run.model for name, run in runs.items()}, next(iter(runs.values()))
    rest = protocol.part(len(first.orders), total)
    if (start := proper_start(models, rest, compute, first.start)).length > first.start.length:
        protocol = protocol.part(0, total)  # all the orders share one start
        return run_chains(models, protocol, proper_start(models, protocol, compute, start), compute, announce)
    samplers, orders = {name: run.sampler for name, run in runs.items()}, _orders(models, rest, start, compute)
    orders = with_modes(samplers, orders, compute, {name: run.is_multimodal for name, run in runs.items()})
    chains = sample(samplers, orders, len(first.chains[0]), compute)
    return {
        name: replace(
            run, start=run.start.joined(start), orders=run.orders + orders[name], chains=run.chains + chains[name]
        )
        for name, run in runs.items()
    }


def _orders(models: Sequentials, protocol: Protocol, start: Start, compute: Compute) -> dict[Hashable, list[Order]]:
    def orders(name: Hashable, model: Sequential) -> list[Order]:
        return [model.order(rows, check, protocol) for rows, check in zip(start.orders, start.checks[name])]

    # Only the funnels of minimal starts take long.
    return (for_each if protocol.request.defaults.spare else compute.for_each)(models, orders)


def with_modes(
    samplers: dict[Hashable, Sampler],
    orders: dict[Hashable, list[Order]],
    compute: Compute,
    known: Mapping[Hashable, bool] | None = None,
) -> dict[Hashable, list[Order]]:
    """Each model's orders, with the modes that were found. Of some it may be `known` whether they have several."""
    parents, known = dict(zip(samplers, compute.seeds(len(samplers))[1:])), known or {}
    seeds = {name: parents[name].spawn(len(orders[name]) + 1)[-1] for name in samplers}  # the others are for the chains
    unknown = {
        name: partial(samplers[name].has_rival_modes, orders[name][0], seeds[name])
        for name in samplers
        if name not in known
    }
    with compute.prepare(list(unknown.values())) as results:
        has_rivals = {**known, **dict(zip(unknown, results))}
    found = dict(orders)
    for name in filter(has_rivals.get, samplers):
        quiet = replace(compute, progressbar=compute.progressbar and len(orders[name]) > 1)
        found[name] = quiet.run([(samplers[name].covering_modes, (order, seeds[name])) for order in orders[name]])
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
