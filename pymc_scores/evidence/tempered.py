"""Prepare models to be sampled under a power of their likelihood, as Bayes factors need.

With prior π and likelihood L, the *tempered* posterior at a power b is proportional to πLᵇ, and m(b) = ∫πLᵇ is its
*mass*. Latent variables, such as group effects, are integrated out of L before the power is taken.

- `Powers` gives one model's tempered posteriors, and a sampler for them.
- `Tempered` adds what the fractional factor needs to choose b: the number of parameters, and which powers are too small
  to make the posterior proper.
- `temper` makes a `Tempered` for each *candidate*, which is one of the user's PyMC models as this package has read it.

The fractional Bayes factor spends the fraction b of the likelihood on making the prior proper, and so compares the
models by their *gains*, log m(1) − log m(b). The particle sampler estimates a gain by passing through rising powers,
with one *step* for each. A *chain* is one independent run of that sampler.

A `Sequential` is a compiled model. If the predictive scores have already needed one, it is used again here where
possible. Its *outcomes* describe the observed variables that are scored, and the scale on which each is compared.
"""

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
from pymc_scores.smc.population import MAX_MOVES, MAX_MOVES_OF_MIXTURE, Population
from pymc_scores.smc.start import WINDOWS
from pymc_scores.workers.pool import Task, Workers

PARTICLES = 512  # This is the usual number of particles in one chain.
MARGINAL_PARTICLES = 256  # There are fewer where latents are integrated out, which makes each particle costly.
PARTICLES_PER_PARAMETER = 8  # There are at least this many, so that the particles can show the posterior's covariance.
MAX_CHAINS = 32  # Noisy models get more chains, up to this number.
FAINT_PLATEAU = 6.0  # A plateau whose log mass is this far below the peak's adds under 1%, and is left out.
# The sampler warms up in ever longer *windows* of Markov chain moves, and usually stops once the particles seem to have
# settled. Under a small power the posterior has long tails, into which they spread too slowly for a short window to
# show it. So here they go through all the windows but the last, whether or not they seem to have settled.
BURN_IN = sum(WINDOWS[:-1])


class LatentsLeft(NoFraction):
    """Some model's latents cannot be integrated out."""


class Powers:
    """One model under powers of its likelihood. It keeps no PyTensor graph, and can be sent to another process.

    The first `head` rows always have the power 1. They are the first rows of a time series, which depend on the prior
    of its initial state. For other data, `head` is 0.
    """

    def __init__(self, model: Sequential, head: int) -> None:
        self.likelihood = model.likelihood
        self.log_priors = model.log_priors
        self.names = model.names
        self.head = head
        # Two models' likelihoods compare only if these labels of their sample spaces agree. A label includes the atoms,
        # which are values that have a probability where the others have a density, such as a hurdle model's zeros.
        self.spaces = [(o.observed.name, o.space + model.atoms(o)) for o in model.outcomes]
        self.is_costly = any(o.marginal for o in model.model.observed)  # It is if latents were integrated out.
        self._max_moves = MAX_MOVES_OF_MIXTURE if model.is_mixture else MAX_MOVES  # for each renewal of the particles
        self._is_discrete = any(o.support.discrete for o in model.outcomes)
        # A `Schedule` usually gives the step at which each row arrives. Here it only tells the head from the rest: the
        # head is its step 0 and the other rows are its step 1. Without a head, all the rows are its step 0.
        tempered_step = 1 if head > 0 else 0
        self._steps = [np.where(o.rows < head, 0, tempered_step) for o in model.model.observed]
        # A model of log y, say, needs this Jacobian of its tempered rows to be compared with a model of y. An
        # outcome's `slopes` are the derivatives of the observed variable with respect to the scale of the comparison.
        self.log_jacobian = 0.0
        for outcome in model.outcomes:
            first_derivatives = outcome.slopes[0][outcome.observed.rows >= head]
            self.log_jacobian += np.log(np.abs(first_derivatives)).sum()

    def posterior(self, powers: list[float]) -> TemperedPosterior:
        """The posteriors under these rising powers. After k steps of the sampler, the power is ``powers[k − 1]``.

        The sampler reads the number of its steps from the schedule, so that is as long as `powers`, although only its
        steps 0 and 1 hold any rows.
        """
        if len(powers) == 1:
            powers = [*powers, 1.0]  # The schedule needs two steps to tell a head from the other rows.
        schedule = Schedule(self._steps, len(powers))
        return TemperedPosterior(self.likelihood, schedule, np.array(powers, float), has_head=self.head > 0)

    def check_of_whole(self) -> ProprietyCheck:
        """The tests of whether the ordinary posterior, at the power 1, is proper. They also find its mode."""
        return ProprietyCheck(self.posterior([1.0]), start=1, names=self.names, is_discrete=self._is_discrete)

    def inspect(self, name: Hashable, model: Sequential, mode: LocationScale) -> Inspection:
        """Check the model near `mode`, the peak of its posterior, and return the warnings and notes that result.

        This also builds the sampler that `sampler` adapts, so it must be called first.
        """
        inspection = model.inspected(mode)
        # Observers record things during a chain: here the rise in log mass at each step, the sampler's diagnostics, and
        # the means of the log priors. `Means` has nothing to average, but adds an entry that the diagnostics expect.
        observers = [LogPredictives(), Health(), Means([]), PriorMeans(self.log_priors, every_step=True)]
        self._sampler = replace(model.sampler(name, inspection, particles=None), observers=observers)
        return inspection

    def sampler(self, powers: list[float], particles: int | None) -> Sampler:
        """The particle sampler that goes through these powers in turn."""
        dimension = len(self.likelihood.initial)
        default = max(MARGINAL_PARTICLES if self.is_costly else PARTICLES, PARTICLES_PER_PARAMETER * dimension)
        # The sampler may not save time by shifting and scaling ("transporting") the particles in place of moving them
        # by a Markov chain, since that would bias the log mass.
        return replace(
            self._sampler,
            posterior=self.posterior(powers).with_centring(centred=False),
            population=Population(particles or default, dimension, may_be_transported=False, max_moves=self._max_moves),
            burn_in=BURN_IN,
        )

    def peak_and_plateaus(self, mode: LocationScale, powers: list[float]) -> list[list[LocationScale]]:
        """Normal approximations to the parts of the posterior under each power, or none if no power has a plateau.

        A *plateau* is a region in which the likelihood does not depend on some parameter, as with the level after a
        switchpoint that comes after all the data. There the posterior follows the prior. If that is wide and the power
        is small, the plateau can hold more mass than the peak does.
        """
        if self.log_priors.are_flat:
            return []
        posterior = self.posterior(powers).with_centring(centred=False)
        dimension = len(mode.centre)
        parts = []
        with np.errstate(all="ignore"):
            found = plateaus(posterior, mode)
            if not found:
                return []
            for step, power in enumerate(powers, start=1):
                # A power b of the likelihood makes the peak's covariance about 1/b times as large. The arguments are a
                # mean and a covariance in the coordinates in which `mode` is a standard Normal.
                peak = mode.reshaped(np.zeros(dimension), np.eye(dimension) / power)
                peak_mass = laplace_mass(partial(posterior.log_density, position=Position(step)), peak)
                guesses = [on_plateau(posterior, Position(step), *plateau) for plateau in found]
                heavy_plateaus = [shape for shape, mass in guesses if mass > peak_mass - FAINT_PLATEAU]
                parts.append([peak, *heavy_plateaus])
        return parts if any(len(own) > 1 for own in parts) else []


class Tempered(Powers):
    """A model that is ready for the fractional factor. It is refused if even all the data leave it improper.

    `size` is its number of identified parameters without the latents, and `observations` the number of observations.
    The default fraction is their ratio. `fit` is the log likelihood of the tempered rows at the posterior's `mode`.
    """

    def __init__(self, name: Hashable, model: Sequential, head: int) -> None:
        super().__init__(model, head)
        self._least_proper_power = 1.0
        self._checks: dict[float, ProprietyCheck] = {}

        whole = self.check_of_whole()
        self._whole = whole
        self.mode = whole.mode
        # The tests look for more flat priors than data, for a direction among the parameters with flat priors on which
        # no row bears, and for a ray along which the density does not fall. A fault is hopeless if even all the data
        # do not remove it. `flat` marks the coordinates whose log prior is linear, as a flat one is.
        for fault in (whole.by_count(), whole.by_rank(whole.flat, near=self.mode), whole.search):
            if fault.improper and fault.hopeless:
                raise Improper(explained(fault), fault.improper + fault.involved)
        self.size = whole.by_rank(model.likelihood.roles != "latent", near=self.mode).identified
        self.observations = count_observations(model.candidate, head)
        # A tempered posterior ignores `steps`, and gives the log likelihood of all its tempered rows at the power 1.
        self.fit = float(whole.posterior.log_likelihood(self.mode.centre[None], steps=1)[0] + self.log_jacobian)

        inspection = self.inspect(name, model, self.mode)
        self.warnings = inspection.warnings
        self.notes = conflict(whole.posterior, self.log_priors, self.mode.centre).notes + inspection.notes

    def _check(self, power: float) -> ProprietyCheck:
        """The tests of propriety under one power. They are kept, since they also find the mode for the sampler."""
        if power not in self._checks:
            self._checks[power] = self._whole.carried_to(self.posterior([power]))
        return self._checks[power]

    def improper(self, power: float) -> list[str]:
        """The parameters that this power leaves improper. A power above a proper one needs no check."""
        if power >= self._least_proper_power or not self._whole.flat.any():
            return []
        check = self._check(power)
        # The mass may escape along a straight ray, or along a funnel, in which the density falls as a scale grows but
        # the other parameters widen just as fast.
        parameters = check.search.improper or check.by_funnel().improper
        if not parameters:
            self._least_proper_power = power
        return parameters

    def order(self, powers: list[float]) -> Order:
        """The sampler's route through these powers, with what is known of the posteriors before it runs.

        It starts after one step, which is at the first power. It gets a Normal approximation to each mode there and, if
        that posterior is a funnel, coordinates in which the funnel is *straightened* to be nearly Normal.
        """
        check = self._check(powers[0])
        parts = self.peak_and_plateaus(self.mode, powers)
        schedule = self.posterior(powers).schedule
        return Order(schedule, start=1, guesses=check.search.guesses, straightened=check.straightened, parts=parts)


def temper(
    candidates: Candidates,
    protocol: Protocol,
    backend: str | None,
    workers: Workers,
    *,
    scored: Sequentials,
    keeps_latents: bool = False,
) -> dict[Hashable, Tempered]:
    """The models prepared for the fractional factor, by name, with their latents integrated out.

    With `keeps_latents` they stay in, and the likelihood given them is tempered. `scored` holds the models that were
    compiled for the scores. One of those is used again if all its latents, and no other parameters, were integrated out
    of it.
    """
    if any(len(candidate.scored) < len(candidate.observed) for candidate in candidates.values()):
        raise NoFraction("The fractional factor takes the whole likelihood, and var_names= leaves some of it out.")
    head = max(candidate.initial_rows for candidate in candidates.values())

    def task(name: Hashable, candidate: Candidate) -> Task[Tempered]:
        own = scored.get(name)
        needs_its_latents = keeps_latents and candidate.latents
        # `for_one` puts the model's name into any error.
        if own is not None and _serves(own) and not needs_its_latents:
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
    """The compiled model for an ordinary marginal likelihood, with as many of its latents integrated out as can be.

    It uses the log scoring rule, whose score is minus the log likelihood. `scored` is the model as it was compiled for
    the predictive scores, if it was.
    """
    if scored is not None and _serves(scored):
        return scored.under_log_rule()
    return _under_log_rule(for_marginal_likelihood(_with_log_rule(candidate)), protocol, backend)


def require_same_spaces(models: Mapping[Hashable, Powers]) -> None:
    """Refuse models whose likelihoods do not compare, such as a density and a probability of the same value."""
    (first, reference), *others = models.items()
    for name, model in others:
        for (variable, ours), (_, theirs) in zip(reference.spaces, model.spaces):
            if ours != theirs:
                raise incomparable(first, name, different_spaces(variable, ours, theirs))


def gain_of_chains(chains: list[Chain], k: int) -> np.ndarray:
    """Each chain's estimate of log m(1) − log m(b), where b is ``powers[k]`` and the last of the powers is 1.

    Entry j of a chain's "log_predictive" is log m(powers[j]) − log m(powers[j − 1]), so the gain is the sum of the
    entries after k.

    A chain's estimate of the ratio m(1) / m(b) is unbiased, so its log is too low on average. The logs are therefore
    shifted together until their mean is the log of the mean ratio. Their spread still shows the Monte Carlo error.
    """
    each = np.array([chain["log_predictive"][k + 1 :].sum() for chain in chains])
    log_of_mean = logsumexp(each) - np.log(len(each))
    return each - each.mean() + log_of_mean


def _serves(scored: Sequential) -> bool:
    """Whether a model that was compiled for the scores can be tempered as it is.

    It can if all of the candidate's latents were integrated out of it, and all of the other parameters remain.
    """
    has_all_parameters = scored.model.graph.vector.size == scored.candidate.size
    return has_all_parameters and not scored.model.latents_left


def _from_scored(likelihood: Likelihood, head: int, name: Hashable, scored: Sequential) -> Tempered:
    """Prepare a model that was compiled for the scores.

    A worker process inherits that model as it was before it was compiled, so the compiled likelihood comes separately.
    """
    model = scored.under_log_rule()
    model.likelihood = likelihood
    return Tempered(name, model, head)


def _from_candidate(
    protocol: Protocol, backend: str | None, head: int, keeps_latents: bool, name: Hashable, candidate: Candidate
) -> Tempered:
    """Prepare a model afresh, by integrating its latents out and compiling what is left."""
    model = for_tempering(_with_log_rule(candidate), is_split=head > 0, keeps_latents=keeps_latents)
    if model.latents_left and not keeps_latents:
        raise LatentsLeft(
            f"The fractional factor needs the latents integrated out, and {listed(model.latents_left)} cannot be."
        )
    return Tempered(name, _under_log_rule(model, protocol, backend), head)


def _with_log_rule(candidate: Candidate) -> Candidate:
    return candidate.updated(outcomes=[replace(o, rule=Log()) for o in candidate.outcomes])


def _under_log_rule(model: Marginalised, protocol: Protocol, backend: str | None) -> Sequential:
    """The model as a `Sequential` for its likelihood alone, without the weights or other options of the scores."""
    if model.factors.passes:  # Some latents were integrated out, by code that only the default backend can run.
        backend = None
    return Sequential(model, replace(protocol, weights=None, request=Request()), backend)
