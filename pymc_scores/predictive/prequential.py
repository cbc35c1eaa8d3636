"""Prepare and run the particle sampler that gives several models their prequential scores.

A prequential score predicts the data one *step* (a row, or a group of rows) at a time from the steps before it. The
first steps, the *start*, only make the posterior proper, and the whole may be repeated in several *orders* of the rows.
The *protocol* holds the steps, orders and weights that all the models share. The posterior after each step comes from
iterated batch importance sampling (Chopin 2002), in which weighted draws, or *particles*, follow it as the data arrive.
A *chain* is one independent pass of that sampler through one order, and a `Run` holds all of one model's chains.

`plan_scoring` compiles the models, finds the start, and checks whether a posterior has several modes. `run_chains` then
samples, and `with_more_orders` adds orders to runs that proved too noisy.

`for_each` and `for_one` call a function with a model's name and its entry, and put that name into any error message.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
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
from pymc_scores.smc.population import MAX_MOVES_OF_MIXTURE
from pymc_scores.workers.pool import Workers

CHAINS = 8  # A model gets this many chains by default. Their spread gives the Monte Carlo error (mcse).
MOST_SHARING = 4  # However many orders there are, a chain keeps at least a quarter of the usual particles.
FEWEST_SCORED = 3  # A default start that leaves fewer steps than this gets a warning.

# Rows that are sorted by a predictor move a flexible model's posterior far at every step. The bias of its chains, which
# falls as 1/particles, can then exceed their mcse. So if that mcse is over NOISY, on the scale of a deviance, the
# chains are run again with MORE_PARTICLES times as many particles.
NOISY = 0.2
MORE_PARTICLES = 4

# Both are keyed by the model's name. An `Order` is one order of the rows, with guesses at the posterior of its start.
type Samplers = dict[Hashable, Sampler]
type Orders = dict[Hashable, list[Order]]


@dataclass(frozen=True, eq=False)
class Scoring:
    """Models that are ready for the sampler: compiled, checked, and with a start that leaves them all proper."""

    models: Sequentials  # the compiled models, by name
    protocol: Protocol
    start: Start  # its length, and the orders with the rows that it needs moved to the front
    inspections: dict[Hashable, Inspection]  # what the checks of each model found, at typical parameters
    samplers: Samplers
    has_rival_modes: dict[Hashable, bool]  # whether the posterior has several modes, for the models that were searched
    chains: int  # the number for each model and order
    compute: Compute  # the seed, and the user's numbers of particles and chains

    @property
    def warnings(self) -> dict[Hashable, list[str]]:
        """Each model's warnings, as far as they are known before sampling."""
        return {name: inspection.warnings for name, inspection in self.inspections.items()}


def plan_scoring(candidates: Candidates, protocol: Protocol, compute: Compute, workers: Workers) -> Scoring:
    """Compile the models, which are the `candidates`, and find their start. Nothing is sampled yet.

    Latent variables, such as random effects, are first integrated out where the protocol's steps and orders allow it.
    """
    marginalised = for_each(candidates, lambda _, candidate: for_particles(candidate, protocol, compute.backend))
    # `require_steps_allowed` returns the model, or refuses groups of rows in which a time series cannot be predicted.
    models = for_each(marginalised, lambda _, own: Sequential(own, protocol, compute.backend).require_steps_allowed())
    # A likelihood may be compiled in another process, so it is stored on this process's model afterwards.
    tasks = [(partial(for_one, name, function=_compile), model) for name, model in models.items()]
    for model, likelihood in zip(models.values(), workers.prepare_graphs(tasks)):
        model.likelihood = likelihood
    start = proper_start(models, protocol, workers)
    return _scoring_from(models, protocol, start, compute, workers)


def _compile(name: Hashable, model: Sequential) -> Likelihood:
    """The model's likelihood, which is compiled when it is first read."""
    return model.likelihood


def _scoring_from(models: Sequentials, protocol: Protocol, start: Start, compute: Compute, workers: Workers) -> Scoring:
    """Check each compiled model near its posterior given the start, build its sampler, and search for other modes."""
    if protocol.pools_orders:
        # A comparison over several orders reads its Monte Carlo error from their spread. So the default chains are
        # divided among the orders. If there are many more orders than chains, each has one, with fewer particles:
        # the usual number is divided by `shared_by`.
        planned_orders = len(start.orders) + protocol.held_back  # This counts those that may be run later.
        chains = compute.chains or ceil(CHAINS / planned_orders)
        shared_by = int(np.clip(planned_orders * chains // CHAINS, 1, MOST_SHARING))
        replicates = len(start.orders)
    else:
        chains = compute.chains or CHAINS
        shared_by = 1
        replicates = chains

    def inspect(name: Hashable, model: Sequential) -> Inspection:
        launch = start.launches[name][0]  # This says where the posterior given the start lies, in the first order.
        best_guess, _ = launch.guesses[0]  # A guess pairs a Normal approximation to one mode with its log mass.
        found = model.inspected(best_guess)
        return replace(found, warnings=found.warnings + _warnings_on_settings(model, protocol, start, replicates))

    inspections = for_each(models, inspect)
    samplers = {
        name: model.sampler(name, inspections[name], compute.particles, shared_by, chains)
        for name, model in models.items()
    }
    # A mixture gets less effort if its score is only a second opinion beside a Bayes factor, and is averaged over
    # several orders. It is not searched for modes, and its particles make fewer moves. Its components swap labels
    # freely while the rows are few, and the particles follow them from there. How well they do shows in the spread of
    # the orders. The Bayes factor, which ranks the models, makes a search of its own.
    spares_mixtures = protocol.request.is_second_opinion and protocol.pools_orders
    spared = [name for name, model in models.items() if spares_mixtures and model.is_mixture]
    for name in spared:
        population = replace(samplers[name].population, max_moves=MAX_MOVES_OF_MIXTURE)
        samplers[name] = replace(samplers[name], population=population)
    searched = {name: own for name, own in samplers.items() if name not in spared}
    has_rival_modes = search_for_rival_modes(searched, _orders(models, start), compute, workers)
    return Scoring(models, protocol, start, inspections, samplers, has_rival_modes, chains, compute)


def run_chains(scoring: Scoring, workers: Workers) -> Runs:
    """Run the sampler through every order, and return each model's chains."""
    orders = _orders(scoring.models, scoring.start)
    # The check of fit finds P(Y ≤ y | the earlier rows) for each row. The user sees those values for the first order
    # only, so the sampler spends more particles on them there.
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

    # Sorted rows can bias the chains, and the user has left the number of particles open: see NOISY.
    is_noisy = for_each(runs, lambda _, run: _is_noisy(run))
    larger = {name: run.sampler.enlarged(MORE_PARTICLES) for name, run in runs.items() if is_noisy[name]}
    repeated = sample(larger, orders, scoring.chains, scoring.compute.reseeded(stream=1), workers)
    for name, new_chains in repeated.items():
        runs[name] = replace(runs[name], sampler=larger[name], chains=new_chains)
    return runs


def _is_noisy(run: Run) -> bool:
    """Whether the score's Monte Carlo error is over NOISY, on the scale of a deviance (twice a log likelihood)."""
    # The estimators find a local rule's terms from the particles. The log rule needs none, since the sampler itself
    # gives the log predictive densities.
    rule = "local" if run.inspection.estimators else "log"
    # `unit_free=False` has the factor for a local rule estimated from the size of its terms, whatever their weights.
    return deviance_scale(run.terms, rule, unit_free=False) * run.terms.mcse > NOISY


def with_more_orders(runs: Runs, scoring: Scoring, protocol: Protocol, total: int, workers: Workers) -> Runs:
    """The runs, extended so that they cover the first `total` of the protocol's orders."""
    done = next(iter(runs.values()))  # All the models have the same orders and start, so any one will do.
    new_orders = protocol.part(len(done.orders), total)
    # The new start is no shorter than the `earlier` one.
    start = proper_start(scoring.models, new_orders, workers, earlier=done.start)
    # The new chains must repeat the random numbers of neither the earlier ones nor those of the Bayes factor.
    compute = scoring.compute.reseeded(stream=total)
    if start.length > done.start.length:
        # A new order needs a longer start. All the orders share one length, so the earlier ones must be run again.
        all_orders = protocol.part(0, total)
        start = proper_start(scoring.models, all_orders, workers, earlier=start)
        return run_chains(_scoring_from(scoring.models, all_orders, start, compute, workers), workers)

    samplers = {name: run.sampler for name, run in runs.items()}
    orders = with_modes(samplers, _orders(scoring.models, start), scoring.has_rival_modes, compute, workers)
    chains_per_order = len(done.chains[0])
    chains = sample(samplers, orders, chains_per_order, compute, workers)
    return {
        name: replace(
            run, start=run.start.joined(start), orders=run.orders + orders[name], chains=run.chains + chains[name]
        )
        for name, run in runs.items()
    }


def _orders(models: Sequentials, start: Start) -> Orders:
    """The start's orders of the rows, in the form that each model's sampler takes."""
    return {
        name: [model.order(rows, start.length, launch) for rows, launch in zip(start.orders, start.launches[name])]
        for name, model in models.items()
    }


def _seeds_for_modes(orders: Orders, compute: Compute) -> dict[Hashable, np.random.SeedSequence]:
    """A seed for each model's search for modes, independent of those of its chains.

    `sample` spawns one child of the model's seed for each order, so the search takes the next child.
    """
    _, *seeds = compute.seeds(len(orders))  # The first seed is the one that shuffles the rows.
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
    """Each model's orders, with the modes that its chains must cover attached where it has several.

    The modes come from a thorough search in each order. The orders of the other models are returned as they are.
    """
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
    """Run `count` independent chains for each model and order. The result is indexed as [model][order][chain]."""
    _, *model_seeds = compute.seeds(len(samplers))  # The first seed is the one that shuffles the rows.
    tasks = []
    for (name, sampler), model_seed in zip(samplers.items(), model_seeds):
        for order, order_seed in zip(orders[name], model_seed.spawn(len(orders[name]))):
            tasks += [(sampler, (order, chain_seed)) for chain_seed in order_seed.spawn(count)]
    finished = iter(workers.run(tasks))  # The chains come back in the order of the tasks.
    return {name: [list(islice(finished, count)) for _ in orders[name]] for name in samplers}


def _warnings_on_settings(model: Sequential, protocol: Protocol, start: Start, replicates: int) -> list[str]:
    """The warnings about a score's units, sorted data, too few steps scored, and too few chains or orders.

    `replicates` is the number of chains or orders whose spread gives the Monte Carlo error.
    """
    texts = list(model.candidate.unit_warnings) if protocol.weights is None else []
    for outcome in model.outcomes:
        # The rows are `as_held` if they keep their own order only by default. `z` holds a scored variable's data.
        if protocol.as_held and outcome.z.ndim == 1:
            texts += sorted_warnings(outcome.observed.name, outcome.z)
    # If the purpose is "training", the start is the training sample of a Bayes factor.
    if start.n_scored < FEWEST_SCORED and protocol.request.start is None and protocol.request.purpose != "training":
        texts.append(
            f"The default start leaves only {start.n_scored} of the steps to score. A step is one index of the "
            "data's leading axis, or one group: put the longest axis first, or choose start= yourself."
        )
    if replicates < CHAINS:
        texts.append(f"An mcse from {replicates} chains or orders is itself uncertain. Use at least {CHAINS}.")
    return texts
