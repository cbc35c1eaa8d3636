"""Fractional Bayes factors of PyMC models.

With prior π and likelihood L, let m(b) = ∫πLᵇ for a small *fraction* b. A model's *gain* is log m(1) − log m(b), in
which an improper prior's constant cancels. The log Bayes factor of two models is the difference of their gains, at a
fraction that is chosen for that pair.

`plan_fractional` chooses the fractions. `fractional_evidence` then estimates each m(b) by importance sampling. If that
fails, or the model has several modes, it runs *chains*: independent runs of a particle sampler that raises the power
from the smallest fraction to 1. To the sampler such a route is an `Order`, with a step for each power. Either method
gives several independent estimates, the *replicates*, whose spread is the Monte Carlo error.

A `Tempered` is one model, compiled so that its likelihood can be raised to any power. Its `size` is the number of its
identified parameters, without latents, and its `fit` is the log likelihood at the posterior mode. `Compute` holds the
user's options for the sampler, in which `chains` and `particles` are None unless the user set them. Its `reseeded`
gives the same options with an independent seed for each number `stream`.

An `Order` also holds what is known of the posteriors beforehand:

- `guesses`, a Normal approximation to each mode of the first posterior, with its log mass;
- `straightened`, if that posterior is a funnel: coordinates in which it is nearly Normal, and the guesses in those;
- `parts`, which is empty unless the posterior has wide plateaus beside its peak.

O'Hagan (1995). Fractional Bayes factors for model comparison. JRSS B 57, 99–138.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import numpy as np

from pymc_scores.errors import by_model, for_one
from pymc_scores.evidence.tempered import MAX_CHAINS, PARTICLES, Tempered, gain_of_chains
from pymc_scores.predictive.chains.posterior import Order
from pymc_scores.predictive.observers.base import Chain
from pymc_scores.predictive.observers.health import sampler_warnings
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.prequential import CHAINS, Orders, Samplers, sample, search_for_rival_modes, with_modes
from pymc_scores.protocol.evidence import EvidenceRequest, choose_fractions
from pymc_scores.results.evidence import Evidence, Fractions, from_fractions, multiples
from pymc_scores.results.priors import doubts_about_potentials, prior_effects
from pymc_scores.smc.masses import Masses
from pymc_scores.smc.proposal import Proposal
from pymc_scores.workers.pool import Workers

WANTED_ERROR = 0.085  # If a log factor against the best model has a larger Monte Carlo error, more chains are run.
MARGIN = 1.2  # The error is multiplied by this when chains are added, since it is itself estimated from a few chains.
COSTLY_EFFORT = 0.4  # A model gets this share of the usual draws if each draw needs its latents integrated out.
SHORT_BURN_IN = 13  # The least number of MCMC moves, if the particles start from a proposal that is known to fit.
MAX_EFFORT = 16  # The importance samples grow with chains= and particles=, up to this many times their usual size.


@dataclass(frozen=True, eq=False)
class FractionalPlan:
    """All that is settled before any sampling. Each dictionary has the models' names as its keys."""

    models: dict[Hashable, Tempered]
    fractions: Fractions  # the fraction of each pair of models
    # Each model's fractions, the multiples of them that the table of sensitivity shows, and 1, in rising order.
    powers: dict[Hashable, list[float]]
    samplers: Samplers
    orders: Orders
    has_rival_modes: dict[Hashable, bool]  # whether a quick search found more than one mode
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
    """Choose the fractions, and find where each model's posterior lies under the smallest.

    `has_rival_modes` says, for the models that were searched already for their scores, whether they have several modes.
    """
    fractions = choose_fractions(
        request,
        sizes={name: model.size for name, model in models.items()},
        observations={name: model.observations for name, model in models.items()},
        improper=lambda name, power: models[name].improper(power),
    )
    powers = {name: _powers_of(name, fractions) for name in models}
    samplers = {name: model.sampler(powers[name], compute.particles) for name, model in models.items()}
    tasks = [(partial(for_one, name, model), partial(_orders, powers[name])) for name, model in models.items()]
    orders = dict(zip(models, workers.prepare(tasks)))
    # A model that the score's search found to have one mode is not searched again.
    unknown = {name: sampler for name, sampler in samplers.items() if has_rival_modes.get(name, True)}
    has_rivals = dict.fromkeys(models, False) | search_for_rival_modes(unknown, orders, compute, workers)
    return FractionalPlan(models, fractions, powers, samplers, orders, has_rivals, compute)


def _fractions_of(name: Hashable, fractions: Fractions) -> set[float]:
    return {b for pair, b in fractions.items() if name in pair}


def _powers_of(name: Hashable, fractions: Fractions) -> list[float]:
    below_one = {times * b for b in _fractions_of(name, fractions) for times in multiples(fractions)}
    return [*sorted(below_one), 1.0]


def _orders(powers: list[float], name: Hashable, model: Tempered) -> list[Order]:
    """The sampler takes a list of orders for each model, and here there is only one."""
    return [model.order(powers)]


def fractional_evidence(plan: FractionalPlan, workers: Workers) -> Evidence:
    """The models' Bayes factors, with their errors, the effects of their priors, and any warnings."""
    compute = plan.compute
    orders = with_modes(plan.samplers, plan.orders, plan.has_rival_modes, compute, workers)
    sampled = _importance_samples(plan, orders, workers)
    # `statistics` has a row for each power that importance sampling reached. A model for which it stopped short is left
    # to the particle sampler, which can still start from the proposal that was fitted at the first power.
    masses = {name: own for name, own in sampled.items() if len(own.statistics) == len(plan.powers[name])}
    samplers = {name: sampler for name, sampler in plan.samplers.items() if name not in masses}
    for name in samplers:
        proposal = sampled[name].first_proposal if name in sampled else None
        if proposal is not None:
            samplers[name] = replace(samplers[name], burn_in=SHORT_BURN_IN)
            orders[name] = [_starting_from(proposal, orders[name][0])]
    by_order = sample(samplers, orders, compute.chains or CHAINS, compute, workers)
    estimates = _Estimates(plan, masses, chains={name: chains for name, (chains,) in by_order.items()})
    evidence = estimates.evidence()

    # The probabilities, and the factors in the table, depend only on each model's factor against the most probable.
    most_probable = max(evidence.values, key=evidence.values.__getitem__)
    error = max(evidence.error(name, most_probable) for name in plan.models if name != most_probable)
    is_effort_given = compute.chains or compute.particles
    if error > WANTED_ERROR and samplers and not is_effort_given:
        noisy = {name: samplers[name] for name in estimates.noisiest()}
        further = sample(noisy, orders, _further_chains(error), compute.reseeded(stream=2), workers)
        for name, (more,) in further.items():
            estimates.chains[name] += more
        evidence = estimates.evidence()

    warnings = {name: list(own) for name, own in plan.warnings.items()}
    for name, sampler in samplers.items():
        steps = np.arange(len(plan.powers[name]))
        warnings[name] += sampler_warnings(sampler, orders[name], [estimates.chains[name]], [steps])
        if orders[name][0].parts:  # The posterior has a wide plateau beside its peak.
            warnings[name].append(
                "Under a fraction of the likelihood, some parameter roams over the whole of its wide prior, and the "
                "particles may not have followed it. The Bayes factor may be off by more than its mcse. Use priors of "
                "a width that you believe."
            )
    # An `unlabelled` Potential was taken for a prior without the user saying so, which matters if its effect is large.
    for name, model in plan.models.items():
        warnings[name] += doubts_about_potentials(evidence.prior_effects[name], model.log_priors.unlabelled)
    notes = by_model({name: model.notes for name, model in plan.models.items()})
    return replace(evidence, warnings=warnings, notes=notes)


@dataclass(frozen=True, eq=False)
class _Estimates:
    """What has been sampled so far. Each model is in either `masses` or `chains`."""

    plan: FractionalPlan
    masses: dict[Hashable, Masses]  # from importance sampling
    chains: dict[Hashable, list[Chain]]  # from the particle sampler

    def evidence(self) -> Evidence:
        sizes = {name: model.size for name, model in self.plan.models.items()}
        fits = {name: model.fit for name, model in self.plan.models.items()}
        return from_fractions(sizes, self.plan.fractions, self.gain, fits, self.effects)

    def gain(self, name: Hashable, b: float) -> np.ndarray:
        """Replicates of log m(1) − log m(b). A model of a function of the data, such as log y, gets its Jacobian."""
        k = self.plan.powers[name].index(b)
        shift = (1 - b) * self.plan.models[name].log_jacobian
        if name in self.masses:
            logs = self.masses[name].logs  # (replicates, powers)
            return logs[:, -1] - logs[:, k] + shift
        return gain_of_chains(self.chains[name], k) + shift

    def effects(self, name: Hashable, b: float) -> dict[str, float]:
        """Each prior's effect on the gain, from the posterior means of its log density at the powers b and 1."""
        if name in self.masses:
            means = self.masses[name].statistics
        else:
            means = np.mean([list(chain["log_priors"].values()) for chain in self.chains[name]], axis=0)
        k = self.plan.powers[name].index(b)
        return prior_effects(self.plan.models[name].log_priors.names, means[k], means[-1])

    def noisiest(self) -> list[Hashable]:
        """The models whose gains have over half of the largest spread. The others add little to the error."""
        spreads = {name: self.gain(name, self.plan.powers[name][0]).std() for name in self.chains}
        return [name for name, spread in spreads.items() if spread > max(spreads.values()) / 2]


def _further_chains(error: float) -> int:
    """How many chains to add to the first `CHAINS`, to bring this error down to `WANTED_ERROR`."""
    wanted = min(CHAINS * (MARGIN * error / WANTED_ERROR) ** 2, MAX_CHAINS)
    even = 2 * ceil(wanted / 2)  # An even number keeps two cores busy to the end.
    return even - CHAINS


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
    all_particles = (compute.chains or CHAINS) * (compute.particles or PARTICLES)
    effort = np.clip(all_particles / (CHAINS * PARTICLES), 1, MAX_EFFORT)
    tasks = {}
    for (name, (order,)), seed in zip(orders.items(), compute.reseeded(stream=1).seeds(len(orders))):
        if not order.multimodality.modes:
            own_effort = effort * COSTLY_EFFORT if plan.models[name].is_costly else effort
            # The powers that are not listed here serve only the table of sensitivity, which needs less precision.
            precise = [plan.powers[name].index(b) for b in (*_fractions_of(name, plan.fractions), 1)]
            tasks[name] = (
                plan.samplers[name].log_masses,
                (order, len(plan.powers[name]), precise, own_effort, plan.models[name].log_priors, seed),
            )
    found = dict(zip(tasks, workers.run(list(tasks.values()))))
    return {name: masses for name, masses in found.items() if masses is not None}
