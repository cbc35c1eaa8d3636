"""Compute the ordinary marginal likelihood m = ∫π(θ)L(θ)dθ of each model, under its priors as they are written.

Latent variables, such as random effects, are first integrated out where they can be. The rest of the integral is taken
by the first of these methods that applies:

1. Bridge sampling, if the user gave posterior draws and the posterior has one mode and no plateau. A *plateau* is a low
   but wide region, in which a parameter roams over its prior while the likelihood stays level.
2. Importance sampling, if the posterior has one mode and the sample's weights are even enough to be trusted.
3. Sequential Monte Carlo, which takes particles from the prior to the posterior by raising the power of the likelihood
   from 0 to 1. That weighs all the modes. Each independent run of it is called a *chain*.

The prior's own mass ∫π need not be 1, as when a Potential restricts it, so the integral is divided by that mass.
`plan_ordinary` compiles and checks the models, `marginal_likelihoods` takes the integrals, and `ordinary_evidence` adds
what a comparison reports about the priors.

The samplers are those of the prequential score, which take in the data in *steps*. Here a step raises the power of the
whole likelihood instead, so the list of powers [1.0] stands for the ordinary posterior, reached in one step. An `Order`
gives a sampler its steps and a guess at its first posterior, which is the one after `start` steps.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, hypot

import numpy as np
import xarray as xr

from pymc_scores.errors import UNNAMED, Improper, ScoreError, by_model, for_each, for_one
from pymc_scores.evidence.prior_mass import PriorMass, prior_mass
from pymc_scores.evidence.prior_means import means_under_prior
from pymc_scores.evidence.tempered import (
    MAX_CHAINS,
    Powers,
    gain_of_chains,
    require_same_spaces,
    whole_likelihood,
)
from pymc_scores.predictive.chains.modes import MAX_SEARCHED, prior_shape
from pymc_scores.predictive.chains.posterior import Order, Posterior
from pymc_scores.predictive.integrate.sequential import Sequential, Sequentials
from pymc_scores.predictive.observers.base import Chain
from pymc_scores.predictive.observers.health import sampler_warnings
from pymc_scores.predictive.observers.priors import conflict
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.prequential import CHAINS, sample
from pymc_scores.predictive.read.candidate import Candidate, Candidates
from pymc_scores.predictive.read.draws import Draws
from pymc_scores.predictive.start.examiner import explained
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.results.evidence import Evidence
from pymc_scores.results.priors import PER_DOUBLING
from pymc_scores.results.text import listed, rounded
from pymc_scores.smc.bridge import bridge_sampling
from pymc_scores.smc.laplace import Guess, laplace_mass
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.masses import MANY_DIMENSIONS
from pymc_scores.smc.modes import Modes, are_separated, find_modes
from pymc_scores.smc.particles import Position
from pymc_scores.workers.pool import Workers

WHOLE = Position(1)  # This selects the posterior given all the data, which the samplers here take in as one step.
LARGE_ERROR = 0.25  # A larger Monte Carlo error in log m is itself too uncertain to go by, and gets a warning.

# The search for a second mode.
MINOR_MODE = 5.0  # A mode whose log mass is this far below the main one's adds under 1%, and is ignored.
SEARCH_DRAWS = 384  # The search starts from this many dispersed points.
COSTLY_SEARCH_DRAWS = 32  # It takes fewer where each evaluation of the likelihood integrates latents out.

# Bridge sampling. The draws are thinned to no fewer than the larger of the first two, since more would add only time.
FEWEST_USED = 2000
USED_PER_DIMENSION = 200
FEWEST_PER_DIMENSION = 4  # With fewer draws for each parameter, no proposal can be fitted.
CENTRING_DRAWS = 200  # This many draws decide which latents are centred.

EFFORT = 3  # An importance sample has this many times the draws that one for a fractional Bayes factor would have.
WANTED_ERROR = 0.04  # Sequential Monte Carlo runs more chains if its error in log m is larger than this.

# Independent streams of random numbers: one for the masses of the priors, and then one for each model's integral.
PRIOR_MASS_STREAM = 1
FIRST_MODEL_STREAM = 2


@dataclass(frozen=True, eq=False)
class PreparedModel:
    """One compiled model, with what is known of it before its integral is taken."""

    model: Sequential  # the compiled model, with its latents integrated out where possible
    powers: Powers  # gives the posterior, and a sampler for it, under any powers of the likelihood
    prior: PriorMass  # log ∫π, and which priors are improper
    draws: Draws | None  # the user's posterior draws
    guesses: list[Guess]  # rough approximations to the posterior, each a pair (location and scale, log mass)
    warnings: list[str]
    notes: list[str]

    @property
    def names(self) -> list[str]:
        """The names of the observed variables, which `for_each` and `for_one` put in their error messages."""
        return self.model.names

    @property
    def posterior(self) -> Posterior:
        """The unnormalised posterior πL, with any hierarchy in its non-centred form."""
        return self.powers.posterior([1.0]).with_centring(centred=False)

    @property
    def main_guess(self) -> LocationScale:
        """The location and scale of the first guess, in the coordinates of `posterior`."""
        shape, _ = self.guesses[0]
        return shape

    @property
    def dimension(self) -> int:
        """The number of parameters to integrate over."""
        return len(self.main_guess.centre)


@dataclass(frozen=True)
class Integral:
    """An estimate of one model's log marginal likelihood, with its Monte Carlo error and the name of the method."""

    log_value: float
    mcse: float
    method: str
    log_priors: np.ndarray  # the posterior mean of each variable's log prior density
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class OrdinaryPlan:
    """The models of one call, ready for their integrals to be taken."""

    models: dict[Hashable, PreparedModel]
    compute: Compute  # the seed, and the numbers of particles and chains
    notes: list[str]  # remarks that bear on all the models

    @property
    def warnings(self) -> dict[Hashable, list[str]]:
        return {name: model.warnings for name, model in self.models.items()}


def plan_ordinary(
    candidates: Candidates,
    fits: Mapping[Hashable, xr.DataTree | None],
    protocol: Protocol,
    compute: Compute,
    scored: Sequentials,
) -> OrdinaryPlan:
    """Compile and check each model, and find the mass of its prior and roughly where its posterior lies.

    `candidates` are the models as they were read, and `fits` their posterior draws, if any. `protocol` holds the
    settings that the models share. `scored` holds any that are already compiled for a score, to be reused if possible.
    """
    # `Compute.seeds` always gives one seed more than the number of models, and here the last is left over.
    seeds = dict(zip(candidates, compute.reseeded(PRIOR_MASS_STREAM).seeds(len(candidates))))
    masses = for_each(candidates, lambda name, own: prior_mass(own.factors, np.random.default_rng(seeds[name])))
    _require_improper_priors_shared(masses)
    notes = _notes_on_improper_priors(masses)

    def prepared(name: Hashable, candidate: Candidate) -> PreparedModel:
        if len(candidate.scored) < len(candidate.observed):
            raise ScoreError("A marginal likelihood is that of all the data. Leave out var_names=.")
        model = whole_likelihood(candidate, scored.get(name), protocol, compute.backend)
        return _prepared(name, model, masses[name], fits.get(name))

    models = for_each(candidates, prepared)
    # A probability in one model cannot be compared with a density in another.
    require_same_spaces({name: own.powers for name, own in models.items()})
    return OrdinaryPlan(models, compute, notes)


def _require_improper_priors_shared(masses: Mapping[Hashable, PriorMass]) -> None:
    """Refuse an improper prior, unless there are several models and all have it, so that its constant cancels."""
    has_rivals = len(masses) > 1
    for name, mass in masses.items():
        for prior in mass.improper:
            is_shared = all(any(map(prior.is_like, other.improper)) for other in masses.values())
            if is_shared and has_rivals:
                continue
            whose = "" if name is UNNAMED else f" in '{name}'"
            exception = " It would cancel only if every model had it, on a variable of the same name and shape."
            raise ScoreError(
                f"The prior of {listed(prior.names)}{whose} is improper, so the marginal likelihood is arbitrary."
                f"{exception if has_rivals else ''} Give it a proper prior, or use the default factor of "
                "pms.bayes_factor."
            )


def _notes_on_improper_priors(masses: Mapping[Hashable, PriorMass]) -> list[str]:
    """A note that names the improper priors, if there are any. All the models have those of the first."""
    first = next(iter(masses.values()))
    shared = [name for prior in first.improper for name in prior.names]
    if not shared:
        return []
    return [f"All the models have the same improper prior on {listed(shared)}, whose height is taken to cancel."]


def _prepared(name: Hashable, model: Sequential, prior: PriorMass, fit: xr.DataTree | None) -> PreparedModel:
    """Locate a compiled model's posterior, from the draws in `fit` or else by a search, and check the model there."""
    powers = Powers(model, head=0)  # With head=0, a power applies to the likelihood of all the rows.
    vector = model.model.graph.vector  # This lays out the parameters as one unconstrained vector.
    posterior = powers.posterior([1.0]).with_centring(centred=False)
    draws = None
    warnings = []
    if fit is not None and vector.size > 0:
        draws = Draws(model.candidate, vector, fit)
        written = posterior.as_written()  # The draws are of the hierarchies as the user wrote them, centred or not.
        warnings = draws.warnings() + draws.stationarity_warnings(written.likelihood, written.schedule)
        _require_usable(draws)
        guesses = [_guess_from_draws(posterior, posterior.converted(draws.theta, written))]
    else:
        search = powers.check_of_whole().search  # This looks for the mode of the posterior given all the data.
        if search.improper:
            # All the data are in use, so the message must not suggest that more rows would help.
            raise Improper(explained(replace(search, hopeless=True)), search.improper)
        guesses = search.guesses
    main_guess, _ = guesses[0]
    inspection = powers.inspect(name, model, main_guess)
    notes = list(inspection.notes)
    if prior.measured:
        notes.append(f"The prior of {listed(prior.measured)} was divided by its own mass, which was measured.")
    unlabelled = model.log_priors.unlabelled  # The user did not say whether these Potentials are priors.
    if unlabelled:
        notes.append(f"The Potential {listed(unlabelled)} was taken as a part of the prior.")
    return PreparedModel(model, powers, prior, draws, guesses, warnings + inspection.warnings, notes)


def _guess_from_draws(posterior: Posterior, theta: np.ndarray) -> Guess:
    """The location and scale of the draws `theta`, of shape (draws, parameters), with Laplace's estimate of log ∫πL."""
    equal_weights = np.full(len(theta), 1 / len(theta))
    shape = LocationScale.diagonal(theta.mean(axis=0), theta.std(axis=0))
    shape = shape.matching_moments(theta, equal_weights)
    return shape, laplace_mass(partial(posterior.log_density, position=WHOLE), shape)


def _require_usable(draws: Draws) -> None:
    """Refuse draws that are stuck, or too few for a proposal to be fitted to them."""
    count, dimension = draws.theta.shape
    if not np.ptp(draws.theta, axis=0).all():
        raise ScoreError("The draws of some parameter never change, so the sampler was stuck. Sample again.")
    if count < FEWEST_PER_DIMENSION * dimension:
        raise ScoreError(
            f"There are {count:,} draws, too few for {dimension:,} parameters. Sample at least "
            f"{FEWEST_PER_DIMENSION * dimension:,} in all, and better ten times that."
        )


def ordinary_evidence(plan: OrdinaryPlan, workers: Workers) -> Evidence:
    """The models' log marginal likelihoods for a comparison, with the effect of each prior on them."""
    integrals = marginal_likelihoods(plan, workers)

    def effects(name: Hashable, own: PreparedModel) -> dict[str, float]:
        return _prior_effects(own, integrals[name])

    def notes(name: Hashable, own: PreparedModel) -> list[str]:
        """The integral's notes, after one on any prior that keeps the posterior far from the likelihood's maximum."""
        at_odds = conflict(own.posterior, own.powers.log_priors, own.main_guess.centre)
        return at_odds.notes + integrals[name].notes

    prior_effects = for_each(plan.models, effects)
    return Evidence(
        kind="ordinary",
        values={name: own.log_value for name, own in integrals.items()},
        error=lambda a, b: 0.0 if a == b else hypot(integrals[a].mcse, integrals[b].mcse),
        warnings={name: own.warnings for name, own in integrals.items()},
        notes=["The priors were taken as written.", *plan.notes, *by_model(for_each(plan.models, notes))],
        prior_effects=prior_effects,
        prior_shifts=prior_effects,  # Each value depends on its own model's priors only, so these are the same.
    )


def _prior_effects(own: PreparedModel, integral: Integral) -> dict[str, float]:
    """For each variable, about how much log m would change if its prior were twice as wide.

    If a prior π is raised to a power near 1 and normalised again, log m changes at the rate E[log π | data] − E[log π].
    `PER_DOUBLING` turns that rate into the change for a Normal prior of twice the width, to first order.
    """
    posterior_means = dict(zip(own.powers.log_priors.names, integral.log_priors))
    # `converted` takes the centre from the non-centred coordinates to those in which the user wrote the model.
    (centre,) = own.posterior.as_written().converted(own.main_guess.centre[None], own.posterior)
    prior_means = means_under_prior(own.model, centre)
    return {name: float(PER_DOUBLING * (mean - posterior_means[name])) for name, mean in prior_means.items()}


def marginal_likelihoods(plan: OrdinaryPlan, workers: Workers) -> dict[Hashable, Integral]:
    """Each model's log marginal likelihood, with all of its warnings and notes.

    If a model observes a function of the others' response, such as its log, the Jacobian is included, so that all the
    values are densities of the same data.
    """
    found = {}
    for stream, (name, own) in enumerate(plan.models.items(), start=FIRST_MODEL_STREAM):
        integrate = partial(_integral, compute=plan.compute.reseeded(stream), workers=workers)
        with np.errstate(all="ignore"):
            integral = for_one(name, own, integrate)
        warnings = own.warnings + integral.warnings
        if not integral.mcse < LARGE_ERROR:  # This form of the test also catches NaN.
            remedy = "Sample more draws" if integral.method == "bridge sampling" else "Use more particles="
            warnings.append(
                f"The log marginal likelihood has a Monte Carlo error of {rounded(integral.mcse, 2)}, and so large an "
                f"error may itself be too small. {remedy}."
            )
        log_value = integral.log_value + own.powers.log_jacobian
        found[name] = replace(integral, log_value=log_value, warnings=warnings, notes=own.notes + integral.notes)
    return found


def _integral(name: Hashable, own: PreparedModel, compute: Compute, workers: Workers) -> Integral:
    """One model's log ∫πL − log ∫π, by the first method that applies."""
    seed, search_seed = compute.seeds(models=1)
    if own.dimension == 0:
        (log_density,) = own.posterior.log_density(np.empty((1, 0)), WHOLE)
        return Integral(
            log_value=float(log_density) - own.prior.log_value,
            mcse=0.0,
            method="evaluating the likelihood",
            log_priors=np.zeros(len(own.powers.log_priors.names)),
        )
    if _has_several_modes(own, np.random.default_rng(search_seed)):
        # The user's draws may miss a mode, and those that visit several seldom do so in the right proportions.
        note = "The posterior has several modes, as under the labellings of a mixture, so no draws were used."
        return replace(_from_the_prior(name, own, compute, workers), notes=[note] if own.draws else [])

    # The user's draws may have missed a plateau too, so we look for one unless there are very many parameters. If one
    # is found, `parts` has, for the one power, the location and scale of the peak and of each plateau. Else it is [].
    parts = own.powers.peak_and_plateaus(own.main_guess, [1.0]) if own.dimension <= MANY_DIMENSIONS else []
    if own.draws is not None and not parts:
        found: Integral | None = _by_bridge(own, own.draws, np.random.default_rng(seed))
    else:
        found = _by_importance(own, parts, seed)
    if found is None:
        return _from_the_prior(name, own, compute, workers)
    return replace(found, log_value=found.log_value - own.prior.log_value, mcse=hypot(found.mcse, own.prior.mcse))


def _has_several_modes(own: PreparedModel, rng: np.random.Generator) -> bool:
    """Whether a search finds a second mode that has real mass, and that Markov chains cannot reach from the first.

    A model with very many parameters is not searched.
    """
    if own.dimension > MAX_SEARCHED:
        return False
    posterior = own.posterior
    count = COSTLY_SEARCH_DRAWS if own.powers.is_costly else SEARCH_DRAWS
    (modes,) = find_modes(posterior, own.guesses, prior_shape(posterior), times=[WHOLE.steps], draws=count, rng=rng)
    main, *others = modes.guesses
    if not others:
        return False
    rival = max(others, key=_log_mass)
    has_real_mass = _log_mass(rival) > _log_mass(main) - MINOR_MODE
    return has_real_mass and are_separated(posterior, Modes(WHOLE.steps, [main, rival]), rng)


def _log_mass(guess: Guess) -> float:
    _, log_mass = guess
    return log_mass


def _by_bridge(own: PreparedModel, draws: Draws, rng: np.random.Generator) -> Integral:
    """log ∫πL from the user's draws, by the bridge sampling of Meng and Wong (1996)."""
    count, dimension = draws.theta.shape
    enough = max(FEWEST_USED, USED_PER_DIMENSION * dimension)
    stride = max(count // enough, 1)
    by_chain = draws.theta.reshape(draws.n_chains, -1, dimension)[:, ::stride]
    written = own.posterior.as_written()
    theta = by_chain.reshape(-1, dimension)

    # Each latent is taken centred or not, whichever leaves its posterior nearer to a Normal, and so to the proposal.
    few_draws = draws.spread_out(CENTRING_DRAWS)
    _, gradients = written.gradient(few_draws, WHOLE)
    posterior = written.reparametrised(few_draws, gradients)
    converted = posterior.converted(theta, written).reshape(by_chain.shape)

    log_mass, mcse = bridge_sampling(posterior, WHOLE, converted, rng)
    log_priors = own.powers.log_priors(theta, written.likelihood.as_written).mean(axis=0)
    return Integral(log_mass, mcse, "bridge sampling", log_priors)


def _by_importance(
    own: PreparedModel, parts: list[list[LocationScale]], seed: np.random.SeedSequence
) -> Integral | None:
    """log ∫πL by importance sampling, or None if the sample cannot be trusted.

    The proposal starts from the peak and plateaus in `parts` if there are any, and from the model's guesses otherwise.
    """
    sampler = own.powers.sampler([1.0], particles=None)
    order = Order(sampler.posterior.schedule, start=1, guesses=own.guesses, parts=parts)
    # The sampler can weigh the posteriors under several powers. Here there is one, and it is wanted in full precision.
    n_powers = 1
    precise_powers = [0]
    masses = sampler.log_masses((order, n_powers, precise_powers, EFFORT, own.powers.log_priors, seed))
    if masses is None:
        return None
    # `logs` has the shape (replicates, powers), and `statistics` holds the means of the log priors under each power.
    log_mass, mcse = _mean_and_error(masses.logs[:, 0])
    return Integral(log_mass, mcse, "importance sampling", log_priors=masses.statistics[0])


def _from_the_prior(name: Hashable, own: PreparedModel, compute: Compute, workers: Workers) -> Integral:
    """log ∫πL − log ∫π by sequential Monte Carlo, which estimates that ratio directly.

    The sampler takes two steps. The first gives the likelihood the power 0, which leaves the prior, and the particles
    start there. The second raises the power to 1.
    """
    if own.prior.improper:
        raise ScoreError(
            "The posterior is too irregular for anything but particles that start from the prior, and the prior of "
            f"{listed(own.prior.improper[0].names)} is improper. Give it a proper prior."
        )
    powers = [0.0, 1.0]
    sampler = own.powers.sampler(powers, compute.particles)
    guess_at_prior = (prior_shape(sampler.posterior), 0.0)
    orders = [Order(sampler.posterior.schedule, start=1, guesses=[guess_at_prior])]

    def run(count: int, compute: Compute) -> list[Chain]:
        (chains,) = sample({name: sampler}, {name: orders}, count, compute, workers)[name]
        return chains

    def estimate(chains: list[Chain]) -> tuple[float, float]:
        """The log mass under the last power less that under the first (k=0), and its error."""
        return _mean_and_error(gain_of_chains(chains, k=0))

    chains = run(compute.chains or CHAINS, compute)
    _, first_error = estimate(chains)
    if first_error > WANTED_ERROR and not compute.chains:
        needed = ceil(min(CHAINS * (first_error / WANTED_ERROR) ** 2, MAX_CHAINS))
        chains += run(needed - CHAINS, compute.reseeded(stream=0))
    # A chain files its means of the log priors by the number of steps taken, so these are the posterior's.
    log_priors = np.mean([chain["log_priors"][len(powers)] for chain in chains], axis=0)
    warnings = sampler_warnings(sampler, orders, [chains], [np.arange(len(powers))])
    log_ratio, mcse = estimate(chains)
    return Integral(log_ratio, mcse, "tempering from the prior", log_priors, warnings)


def _mean_and_error(replicates: np.ndarray) -> tuple[float, float]:
    """The mean of independent estimates, and its standard error."""
    return float(replicates.mean()), float(replicates.std(ddof=1) / np.sqrt(len(replicates)))
