"""Models with their latents integrated out, under powers of their likelihood."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import logsumexp

from pymc_scores.errors import Improper, for_one
from pymc_scores.evidence.observations import count_observations
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.chains.modes import on_plateau, plateaus
from pymc_scores.predictive.chains.posterior import Order, TemperedPosterior
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.integrate.marginalised import Marginalised, for_marginal_likelihood, for_tempering
from pymc_scores.predictive.integrate.sequential import Inspection, Sequential, Sequentials
from pymc_scores.predictive.observers.base import Chain, LogPredictives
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
from pymc_scores.smc.laplace import laplace_mass
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.particles import Position
from pymc_scores.smc.population import Population
from pymc_scores.smc.start import WINDOWS
from pymc_scores.workers.pool import Task, Workers

PARTICLES = 512
MAX_CHAINS = 32
FAINT_PLATEAU = 6.0  # one whose log mass seems this far below the peak's adds under 1%
MARGINAL_PARTICLES = 256  # where latents are integrated out, which makes each particle costly
PARTICLES_PER_PARAMETER = 8  # at the least
# A small power has long tails, into which the particles spread too slowly for a short window of moves to show it. So
# they go through all the windows but the last, whether or not they seem to have settled.
BURN_IN = sum(WINDOWS[:-1])


class LatentsLeft(NoFraction):
    """Some model's latents cannot be integrated out."""


class Powers:
    """One model under powers of its likelihood. The first `head` rows, which start a series, are never tempered.

    It keeps no graph, and can be sent to another process.
    """

    def __init__(self, model: Sequential, head: int) -> None:
        self.likelihood = model.likelihood
        self.log_priors = model.log_priors
        self.names = model.names
        self.head = head
        self.spaces = [(o.observed.name, o.space + model.atoms(o)) for o in model.outcomes]
        self.is_costly = any(o.marginal for o in model.model.observed)
        self._is_discrete = any(o.support.discrete for o in model.outcomes)
        # The head is step 0 and the other rows are step 1. Without a head, all the rows are step 0.
        self._steps = [np.where(o.rows >= head, int(head > 0), 0) for o in model.model.observed]
        log_slopes = [np.log(np.abs(o.slopes[0])).reshape(len(o.z), -1).sum(axis=1) for o in model.outcomes]
        self.log_jacobian = sum(s[o.observed.rows >= head].sum() for s, o in zip(log_slopes, model.outcomes))

    def posterior(self, powers: list[float]) -> TemperedPosterior:
        schedule = Schedule(self._steps, max(len(powers), 2))
        return TemperedPosterior(self.likelihood, schedule, np.resize([*powers, 1.0], schedule.n_steps), self.head > 0)

    def check_of_whole(self) -> ProprietyCheck:
        return ProprietyCheck(self.posterior([1.0]), 1, self.names, self._is_discrete)

    def inspect(self, name: Hashable, model: Sequential, mode: LocationScale) -> Inspection:
        """Check the model where its posterior is. This must come before any `sampler`."""
        inspection = model.inspected(mode)
        observers = [LogPredictives(), Health(), Means([]), PriorMeans(self.log_priors, every_step=True)]
        self._sampler = replace(model.sampler(name, inspection, particles=None), observers=observers)
        return inspection

    def sampler(self, powers: list[float], particles: int | None) -> Sampler:
        dimension = len(self.likelihood.initial)
        default = max(MARGINAL_PARTICLES if self.is_costly else PARTICLES, PARTICLES_PER_PARAMETER * dimension)
        return replace(
            self._sampler,
            posterior=self.posterior(powers).with_centring(centred=False),
            population=Population(particles or default, dimension, may_be_transported=False),
            burn_in=BURN_IN,
        )

    def peak_and_plateaus(self, mode: LocationScale, powers: list[float]) -> list[list[LocationScale]]:
        """Guesses at the parts of the posterior under each power. There are none unless some power has a plateau."""
        if self.log_priors.are_flat:
            return []
        posterior = self.posterior(powers).with_centring(centred=False)
        dimension = len(mode.centre)
        parts = []
        with np.errstate(all="ignore"):
            found = plateaus(posterior, mode)
            for step, power in enumerate(powers if found else [], start=1):
                peak = mode.reshaped(np.zeros(dimension), np.eye(dimension) / power)
                peak_mass = laplace_mass(partial(posterior.log_density, position=Position(step)), peak)
                guesses = [on_plateau(posterior, Position(step), *plateau) for plateau in found]
                parts.append([peak, *(shape for shape, mass in guesses if mass > peak_mass - FAINT_PLATEAU)])
        return parts if any(len(own) > 1 for own in parts) else []


class Tempered(Powers):
    """With all that the fractional factor needs to know: the mode, the rank, and which powers leave it proper."""

    def __init__(self, name: Hashable, model: Sequential, head: int) -> None:
        super().__init__(model, head)
        self._least_proper_power = 1.0
        self._checks: dict[float, ProprietyCheck] = {}

        whole = self._whole = self.check_of_whole()
        self.mode, _ = whole.search.guesses[0]
        for fault in (whole.by_count(), whole.by_rank(whole.flat, near=self.mode), whole.search):
            if fault.improper and fault.hopeless:
                raise Improper(explained(fault), fault.improper + fault.involved)
        self.size = whole.by_rank(model.likelihood.roles != "latent", near=self.mode).identified
        self.observations = count_observations(model.candidate, head)
        self.fit = float(whole.posterior.log_likelihood(self.mode.centre[None], 1)[0] + self.log_jacobian)

        inspection = self.inspect(name, model, self.mode)
        self.warnings = inspection.warnings
        self.notes = conflict(whole.posterior, self.log_priors, self.mode.centre).notes + inspection.notes

    def _check(self, power: float) -> ProprietyCheck:
        if power not in self._checks:
            self._checks[power] = self._whole.carried_to(self.posterior([power]))
        return self._checks[power]

    def improper(self, power: float) -> list[str]:
        """The parameters that this power leaves improper. A power above a proper one needs no check."""
        if power >= self._least_proper_power or not self._whole.flat.any():
            return []
        check = self._check(power)
        parameters = check.search.improper or check.by_funnel().improper
        if not parameters:
            self._least_proper_power = power
        return parameters

    def order(self, powers: list[float]) -> Order:
        check = self._check(powers[0])
        parts = self.peak_and_plateaus(self.mode, powers)
        return Order(self.posterior(powers).schedule, 1, check.search.guesses, check.straightened, parts=parts)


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

    def task(name: Hashable, candidate: Candidate) -> Task[Tempered]:
        own = scored.get(name)
        if own is not None and _serves(own) and not (keeps_latents and candidate.latents):
            return partial(for_one, name, function=partial(_from_scored, own.likelihood, head)), own
        build = partial(_from_candidate, protocol, backend, head, keeps_latents)
        return partial(for_one, name, function=build), candidate

    tasks = [task(name, candidate) for name, candidate in candidates.items()]
    models = dict(zip(candidates, workers.prepare_graphs(tasks)))
    require_same_spaces(models)
    return models


def whole_likelihood(
    candidate: Candidate, scored: Sequential | None, protocol: Protocol, backend: str | None
) -> Sequential:
    """The model under the log rule, with as many of its latents integrated out as can be."""
    if scored is not None and _serves(scored):
        return scored.under_log_rule()
    return _under_log_rule(for_marginal_likelihood(_with_log_rule(candidate)), protocol, backend)


def require_same_spaces(models: Mapping[Hashable, Powers]) -> None:
    (first, reference), *others = models.items()
    for name, model in others:
        for (variable, ours), (_, theirs) in zip(reference.spaces, model.spaces):
            if ours != theirs:
                raise incomparable(first, name, different_spaces(variable, ours, theirs))


def gain_of_chains(chains: list[Chain], k: int) -> np.ndarray:
    """Each chain's log m(1) − log m(b) for power number `k`.

    A chain's estimate is unbiased before its log is taken, so the replicates are centred on the log of their mean.
    """
    each = np.array([chain["log_predictive"][k + 1 :].sum() for chain in chains])
    return each - each.mean() + logsumexp(each, b=1 / len(each))


def _serves(scored: Sequential) -> bool:
    return scored.model.graph.vector.size == scored.candidate.size and not scored.model.latents_left


def _from_scored(likelihood: Likelihood, head: int, name: Hashable, scored: Sequential) -> Tempered:
    """A worker inherits the model as it was before it was compiled, so the likelihood comes separately."""
    model = scored.under_log_rule()
    model.likelihood = likelihood
    return Tempered(name, model, head)


def _from_candidate(
    protocol: Protocol, backend: str | None, head: int, keeps_latents: bool, name: Hashable, candidate: Candidate
) -> Tempered:
    model = for_tempering(_with_log_rule(candidate), head > 0, keeps_latents)
    if model.latents_left and not keeps_latents:
        raise LatentsLeft(
            f"The fractional factor needs the latents integrated out, and {listed(model.latents_left)} cannot be."
        )
    return Tempered(name, _under_log_rule(model, protocol, backend), head)


def _with_log_rule(candidate: Candidate) -> Candidate:
    return candidate.updated(outcomes=[replace(o, rule=Log()) for o in candidate.outcomes])


def _under_log_rule(model: Marginalised, protocol: Protocol, backend: str | None) -> Sequential:
    # A compiled backend cannot run the filters that integrate latents out.
    return Sequential(
        model, replace(protocol, weights=None, request=Request()), None if model.factors.passes else backend
    )
