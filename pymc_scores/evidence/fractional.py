"""O'Hagan's fractional evidence, log m(1) − log m(b) for m(b) = ∫πLᵇ."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from math import ceil

import numpy as np

from pymc_scores.errors import by_model, for_one
from pymc_scores.evidence.tempered import MAX_CHAINS, PARTICLES, Tempered, gain_of_chains
from pymc_scores.predictive.chains.posterior import Order
from pymc_scores.predictive.observers.health import sampler_warnings
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.prequential import CHAINS, Orders, Samplers, sample, search_for_rival_modes, with_modes
from pymc_scores.protocol.evidence import EvidenceRequest, choose_fractions
from pymc_scores.results.evidence import Evidence, Fractions, from_fractions, multiples
from pymc_scores.results.priors import doubts_about_potentials, prior_effects
from pymc_scores.smc.masses import Masses
from pymc_scores.smc.proposal import Proposal
from pymc_scores.workers.pool import Workers

WANTED_ERROR = 0.085  # the Monte Carlo error of a log factor, past which the noisy models get more chains
MARGIN = 1.2  # on that error, since it is itself estimated from a few chains
COSTLY_EFFORT = 0.4  # of the usual draws, where each needs its latents integrated out
SHORT_BURN_IN = 13  # moves, for particles that start from a proposal which is known to fit their first posterior
MAX_EFFORT = 16  # the importance samples grow with chains= and particles=, up to this many times their usual size


@dataclass(frozen=True, eq=False)
class FractionalPlan:
    models: dict[Hashable, Tempered]
    fractions: Fractions
    powers: dict[Hashable, list[float]]  # each model's fractions, their multiples, and 1, in rising order
    samplers: Samplers
    orders: Orders
    has_rival_modes: dict[Hashable, bool]
    compute: Compute

    @property
    def warnings(self) -> dict[Hashable, list[str]]:
        return {name: model.warnings for name, model in self.models.items()}


def plan_fractional(
    models: dict[Hashable, Tempered],
    request: EvidenceRequest,
    compute: Compute,
    workers: Workers,
    *,
    has_rival_modes: Mapping[Hashable, bool],
) -> FractionalPlan:
    """Choose the fractions, and find where each tempered posterior lies. Of some models the modes may be known."""
    fractions = choose_fractions(
        request,
        sizes={name: model.size for name, model in models.items()},
        observations={name: model.observations for name, model in models.items()},
        improper=lambda name, power: models[name].improper(power),
    )
    powers = {
        name: [*sorted({times * b for b in _fractions_of(name, fractions) for times in multiples(fractions)}), 1.0]
        for name in models
    }
    samplers = {name: model.sampler(powers[name], compute.particles) for name, model in models.items()}
    tasks = [(partial(for_one, name, model), partial(_orders, powers[name])) for name, model in models.items()]
    orders = dict(zip(models, workers.prepare(tasks)))
    # A model that the score's search found to have one mode is not searched again.
    unknown = {name: sampler for name, sampler in samplers.items() if has_rival_modes.get(name, True)}
    has_rivals = dict.fromkeys(models, False) | search_for_rival_modes(unknown, orders, compute, workers)
    return FractionalPlan(models, fractions, powers, samplers, orders, has_rivals, compute)


def _fractions_of(name: Hashable, fractions: Fractions) -> set[float]:
    return {b for pair, b in fractions.items() if name in pair}


def _orders(powers: list[float], name: Hashable, model: Tempered) -> list[Order]:
    return [model.order(powers)]


def fractional_evidence(plan: FractionalPlan, workers: Workers) -> Evidence:
    """Each m(b) comes from one importance sample where that will do, and otherwise from particles taken from b to 1."""
    models = plan.models
    powers = plan.powers
    compute = plan.compute
    orders = with_modes(plan.samplers, plan.orders, plan.has_rival_modes, compute, workers)
    sampled = _importance_samples(plan, orders, workers)
    log_masses = {name: own for name, own in sampled.items() if len(own.statistics) == len(powers[name])}
    left = {name: sampler for name, sampler in plan.samplers.items() if name not in log_masses}
    for name in left:
        proposal = sampled[name].first_proposal if name in sampled else None
        if proposal is not None:
            left[name] = replace(left[name], burn_in=SHORT_BURN_IN)
            orders[name] = [_starting_from(proposal, orders[name][0])]
    chains = sample(left, orders, compute.chains or CHAINS, compute, workers)

    def gain(name: Hashable, b: float) -> np.ndarray:
        """Replicates of log m(1) − log m(b), on the scale of the common response."""
        k = powers[name].index(b)
        shift = (1 - b) * models[name].log_jacobian
        if name in log_masses:
            return log_masses[name].logs[:, -1] - log_masses[name].logs[:, k] + shift
        return gain_of_chains(chains[name][0], k) + shift

    def effects(name: Hashable, b: float) -> dict[str, float]:
        if name in log_masses:
            means = log_masses[name].statistics
        else:
            means = np.mean([list(chain["log_priors"].values()) for chain in chains[name][0]], axis=0)
        return prior_effects(models[name].log_priors.names, means[powers[name].index(b)], means[-1])

    sizes = {name: model.size for name, model in models.items()}
    fits = {name: model.fit for name, model in models.items()}
    evidence = from_fractions(sizes, plan.fractions, gain, fits, effects)

    error = max(evidence.error(a, b) for a, b in combinations(models, 2))
    if error > WANTED_ERROR and left and not (compute.chains or compute.particles):
        spreads = {name: gain(name, powers[name][0]).std() for name in left}
        noisy = {name: sampler for name, sampler in left.items() if spreads[name] > max(spreads.values()) / 2}
        wanted = min(CHAINS * (MARGIN * error / WANTED_ERROR) ** 2, MAX_CHAINS)
        # An even number keeps two cores busy to the end.
        count = 2 * ceil(wanted / 2) - CHAINS
        for name, (more,) in sample(noisy, orders, count, compute.reseeded(2), workers).items():
            chains[name][0] += more
        evidence = from_fractions(sizes, plan.fractions, gain, fits, effects)

    warnings = {name: list(own) for name, own in plan.warnings.items()}
    for name, sampler in left.items():
        warnings[name] += sampler_warnings(sampler, orders[name], chains[name], [np.arange(len(powers[name]))])
        if orders[name][0].parts:
            warnings[name].append(
                "Under a fraction of the likelihood, some parameter roams over the whole of its wide prior, and the "
                "particles may not have followed it. The Bayes factor may be off by more than its mcse. Use priors of "
                "a width that you believe."
            )
    for name, model in models.items():
        warnings[name] += doubts_about_potentials(evidence.prior_effects[name], model.log_priors.unlabelled)
    notes = by_model({name: model.notes for name, model in models.items()})
    return replace(evidence, warnings=warnings, notes=notes)


def _starting_from(proposal: Proposal, order: Order) -> Order:
    """The order with a fitted proposal in place of its guesses at the first posterior."""
    guesses = list(zip(proposal.shapes, np.log(proposal.shares)))
    if order.straightened is None or order.parts:
        return replace(order, guesses=guesses, straightened=None)
    funnel, _ = order.straightened  # The proposal was fitted in this funnel's coordinates.
    return replace(order, straightened=(funnel, guesses))


def _importance_samples(plan: FractionalPlan, orders: Orders, workers: Workers) -> dict[Hashable, Masses]:
    """For each model with one mode, replicates of log m(b) at each power, as far as the weights stay even enough."""
    compute = plan.compute
    effort = np.clip((compute.chains or CHAINS) * (compute.particles or PARTICLES) / CHAINS / PARTICLES, 1, MAX_EFFORT)
    tasks = {}
    for (name, (order,)), seed in zip(orders.items(), compute.reseeded(1).seeds(len(orders))):
        if not order.multimodality.modes:
            # The other powers serve the table of sensitivity, which needs less precision.
            own_effort = effort * COSTLY_EFFORT if plan.models[name].is_costly else effort
            precise = [plan.powers[name].index(b) for b in (*_fractions_of(name, plan.fractions), 1)]
            tasks[name] = (
                plan.samplers[name].log_masses,
                (order, len(plan.powers[name]), precise, own_effort, plan.models[name].log_priors, seed),
            )
    found = dict(zip(tasks, workers.run(list(tasks.values()))))
    return {name: masses for name, masses in found.items() if masses is not None}
