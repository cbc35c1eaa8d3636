"""Models with their latents integrated out, under powers of their likelihood."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_scores.errors import Improper, for_one
from pymc_scores.evidence.observations import count_observations
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.chains.posterior import Order, TemperedPosterior
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.integrate.marginalised import for_tempering
from pymc_scores.predictive.integrate.sequential import Sequential, Sequentials
from pymc_scores.predictive.observers.base import Evidence
from pymc_scores.predictive.observers.health import Health
from pymc_scores.predictive.observers.integrands import Means
from pymc_scores.predictive.observers.priors import PriorMeans, conflict
from pymc_scores.predictive.read.candidate import Candidate, Candidates
from pymc_scores.predictive.start.examiner import explained
from pymc_scores.predictive.start.propriety import ProprietyCheck
from pymc_scores.protocol.evidence import NoFraction
from pymc_scores.protocol.protocol import Protocol, Request
from pymc_scores.results.pairing import different_spaces, incomparable
from pymc_scores.results.text import listed
from pymc_scores.rules import Log
from pymc_scores.smc.population import Population
from pymc_scores.workers.pool import Task, Workers

PARTICLES = 512
MARGINAL_PARTICLES = 256  # where latents are integrated out, which makes each particle costly
PARTICLES_PER_PARAMETER = 8  # at the least
BURN_IN = 85  # a small power has long tails, into which the particles spread too slowly for a short window to show it


class LatentsLeft(NoFraction):
    """Some model's latents cannot be integrated out."""


class Tempered:
    """One model under powers of its likelihood. The first `head` rows, which start a series, are never tempered.

    It keeps no graph, and can be sent to another process.
    """

    def __init__(self, name: Hashable, model: Sequential, head: int) -> None:
        self.likelihood = model.likelihood
        self.names = model.names
        self.head = head
        self.spaces = [(o.observed.name, o.space + model.atoms(o)) for o in model.outcomes]
        self._is_discrete = any(o.support.discrete for o in model.outcomes)
        self._is_costly = any(o.marginal for o in model.model.observed)
        # The head is step 0 and the other rows are step 1. Without a head, all the rows are step 0.
        self._steps = [np.where(o.rows >= head, int(head > 0), 0) for o in model.model.observed]
        self._least_proper_power = 1.0

        whole = self._whole = self._check(1.0)
        self.mode, _ = whole.search.guesses[0]
        for fault in (whole.by_count(), whole.by_rank(whole.flat, near=self.mode), whole.search):
            if fault.improper and fault.hopeless:
                raise Improper(explained(fault), fault.improper)
        rank = whole.by_rank(model.likelihood.roles != "latent", near=self.mode)
        self.size = rank.identified
        self.observations = count_observations(model.candidate, head)

        log_slopes = [np.log(np.abs(o.slopes[0])).reshape(len(o.z), -1).sum(axis=1) for o in model.outcomes]
        self.log_jacobian = sum(s[o.observed.rows >= head].sum() for s, o in zip(log_slopes, model.outcomes))
        self.fit = float(whole.posterior.log_likelihood(self.mode.centre[None], 1)[0] + self.log_jacobian)

        inspection = model.inspected(self.mode)
        self.warnings = inspection.warnings
        self.log_priors = model.log_priors
        self.notes = conflict(whole.posterior, self.log_priors, self.mode.centre).notes + inspection.notes
        observers = [Evidence(), Health(), Means([]), PriorMeans(self.log_priors, every_step=True)]
        self._sampler = replace(model.sampler(name, inspection, particles=None), observers=observers)

    def posterior(self, powers: list[float]) -> TemperedPosterior:
        schedule = Schedule(self._steps, max(len(powers), 2))
        return TemperedPosterior(self.likelihood, schedule, np.resize([*powers, 1.0], schedule.n_steps), self.head > 0)

    def _check(self, power: float) -> ProprietyCheck:
        return ProprietyCheck(self.posterior([power]), 1, self.names, self._is_discrete)

    def improper(self, power: float) -> list[str]:
        """The parameters that this power leaves improper. A power above a proper one needs no check."""
        if power >= self._least_proper_power or not self._whole.flat.any():
            return []
        check = self._check(power)
        parameters = check.search.improper or check.by_funnel().improper
        if not parameters:
            self._least_proper_power = power
        return parameters

    def sampler(self, powers: list[float], particles: int | None) -> Sampler:
        dimension = len(self.mode.centre)
        default = max(MARGINAL_PARTICLES if self._is_costly else PARTICLES, PARTICLES_PER_PARAMETER * dimension)
        sampler = replace(
            self._sampler,
            posterior=self.posterior(powers).with_centring(False),
            population=Population(particles or default, dimension),
        )
        return sampler if self._is_costly else replace(sampler, burn_in=BURN_IN)

    def order(self, powers: list[float]) -> Order:
        posterior = self.posterior(powers)
        check = self._whole.carried_to(posterior)
        return Order(posterior.schedule, 1, check.search.guesses, straightened=check.straightened)


def temper(
    candidates: Candidates,
    protocol: Protocol,
    backend: str | None,
    workers: Workers,
    *,
    scored: Sequentials,
    keeps_latents: bool = False,
) -> dict[Hashable, Tempered]:
    """The models with all their latents integrated out, unless it `keeps_latents`.

    A model that is compiled already to be `scored` serves as it is, if exactly its latents are integrated out there.
    """
    if any(len(candidate.scored) < len(candidate.observed) for candidate in candidates.values()):
        raise NoFraction("The fractional factor takes the whole likelihood, and var_names= leaves some of it out.")
    head = max(candidate.initial_rows for candidate in candidates.values())
    plain = replace(protocol, weights=None, request=Request())

    def task(name: Hashable, candidate: Candidate) -> Task[Tempered]:
        own = scored.get(name)
        serves = own is not None and own.model.graph.vector.size == candidate.size and not own.model.latents_left
        if own is not None and serves and not (keeps_latents and candidate.latents):
            return partial(for_one, name, function=partial(_from_scored, own.likelihood, head)), own
        return partial(for_one, name, function=partial(_from_candidate, plain, backend, head, keeps_latents)), candidate

    tasks = [task(name, candidate) for name, candidate in candidates.items()]
    models = dict(zip(candidates, workers.prepare_graphs(tasks)))
    (first, reference), *others = models.items()
    for name, model in others:
        for (variable, ours), (_, theirs) in zip(reference.spaces, model.spaces):
            if ours != theirs:
                raise incomparable(first, name, different_spaces(variable, ours, theirs))
    return models


def _from_scored(likelihood: Likelihood, head: int, name: Hashable, scored: Sequential) -> Tempered:
    """A worker inherits the model as it was before it was compiled, so the likelihood comes separately."""
    model = scored.under_log_rule()
    model.likelihood = likelihood
    return Tempered(name, model, head)


def _from_candidate(
    protocol: Protocol, backend: str | None, head: int, keeps_latents: bool, name: Hashable, candidate: Candidate
) -> Tempered:
    candidate = candidate.updated(outcomes=[replace(o, rule=Log()) for o in candidate.outcomes])
    model = for_tempering(candidate, head > 0, keeps_latents)
    if model.latents_left and not keeps_latents:
        raise LatentsLeft(
            f"The fractional factor needs the latents integrated out, and {listed(model.latents_left)} cannot be."
        )
    # A compiled backend cannot run the filters that integrate latents out.
    return Tempered(name, Sequential(model, protocol, None if model.factors.passes else backend), head)
