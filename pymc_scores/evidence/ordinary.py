"""The ordinary evidence: the marginal likelihood m = ∫πL, under the priors as they are written.

Latents are integrated out first, where they can be. Then the first of these that applies is used:

1. Bridge sampling, if there are draws and the posterior has one mode.
2. One importance sample, if there are few parameters and the posterior has one mode.
3. Particles that are taken from the prior to the posterior, which weigh all the modes.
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

WHOLE = Position(1)  # the posterior under the whole likelihood
MINOR_MODE = 5.0  # a mode whose log mass is this far below the main one's adds under 1%
SEARCH_DRAWS = 384
COSTLY_SEARCH_DRAWS = 32
FEWEST_USED, USED_PER_DIMENSION = 2000, 200  # more draws than these are thinned, since they would add only time
FEWEST_PER_DIMENSION = 4  # with fewer draws no proposal can be fitted
LARGE_ERROR = 0.25  # past this, an error is itself too uncertain to go by
WANTED_ERROR = 0.04  # of the particles
EFFORT = 3  # of an importance sample, as a multiple of the fractional factor's


@dataclass(frozen=True, eq=False)
class PreparedModel:
    """One model, with what is known before any integral is taken."""

    model: Sequential
    powers: Powers
    prior: PriorMass
    draws: Draws | None
    guesses: list[Guess]  # at the posterior
    warnings: list[str]
    notes: list[str]

    @property
    def names(self) -> list[str]:
        return self.model.names

    @property
    def posterior(self) -> Posterior:
        return self.powers.posterior([1.0]).with_centring(centred=False)


@dataclass(frozen=True)
class Integral:
    log_value: float
    mcse: float
    method: str
    log_priors: np.ndarray  # their posterior means
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class OrdinaryPlan:
    models: dict[Hashable, PreparedModel]
    compute: Compute
    notes: list[str]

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
    """A model that is compiled already to be `scored` may serve as it is."""
    seeds = dict(zip(candidates, compute.reseeded(1).seeds(len(candidates))))
    masses = for_each(candidates, lambda name, own: prior_mass(own.factors, np.random.default_rng(seeds[name])))
    notes = _on_improper_priors(masses)

    def prepared(name: Hashable, candidate: Candidate) -> PreparedModel:
        if len(candidate.scored) < len(candidate.observed):
            raise ScoreError("A marginal likelihood is that of all the data. Leave out var_names=.")
        model = whole_likelihood(candidate, scored.get(name), protocol, compute.backend)
        return _prepared(name, model, masses[name], fits.get(name))

    models = for_each(candidates, prepared)
    require_same_spaces({name: own.powers for name, own in models.items()})
    return OrdinaryPlan(models, compute, notes)


def _on_improper_priors(masses: Mapping[Hashable, PriorMass]) -> list[str]:
    """Refuse an improper prior, unless all of several models have it. Then it gets a note."""
    for name, mass in masses.items():
        for prior in mass.improper:
            is_shared = all(any(map(prior.is_like, other.improper)) for other in masses.values())
            if not is_shared or len(masses) == 1:
                whose = "" if name is UNNAMED else f" in '{name}'"
                exception = " It would cancel only if every model had it, on a variable of the same name and shape."
                raise ScoreError(
                    f"The prior of {listed(prior.names)}{whose} is improper, so the marginal likelihood is arbitrary."
                    f"{exception if len(masses) > 1 else ''} Give it a proper prior, or use the default factor of "
                    "pms.bayes_factor."
                )
    shared = [name for prior in next(iter(masses.values())).improper for name in prior.names]
    if not shared:
        return []
    return [f"All the models have the same improper prior on {listed(shared)}, whose height is taken to cancel."]


def _prepared(name: Hashable, model: Sequential, prior: PriorMass, fit: xr.DataTree | None) -> PreparedModel:
    powers = Powers(model, head=0)
    vector = model.model.graph.vector
    posterior = powers.posterior([1.0]).with_centring(centred=False)
    draws = None
    warnings = []
    if fit is not None and vector.size:
        draws = Draws(model.candidate, vector, fit)
        written = posterior.as_written()
        warnings = draws.warnings() + draws.stationarity_warnings(written.likelihood, written.schedule)
        _require_enough(draws)
        theta = posterior.converted(draws.theta, written)
        shape = LocationScale.diagonal(theta.mean(axis=0), theta.std(axis=0))
        shape = shape.matching_moments(theta, np.full(len(theta), 1 / len(theta)))
        guesses = [(shape, laplace_mass(partial(posterior.log_density, position=WHOLE), shape))]
    else:
        search = powers.check_of_whole().search
        if search.improper:
            raise Improper(explained(replace(search, hopeless=True)), search.improper)
        guesses = search.guesses
    inspection = powers.inspect(name, model, guesses[0][0])
    notes = list(inspection.notes)
    if prior.measured:
        notes.append(f"The prior of {listed(prior.measured)} was divided by its own mass, which was measured.")
    unlabelled = model.log_priors.unlabelled
    if unlabelled:
        notes.append(f"The Potential {listed(unlabelled)} was taken as a part of the prior.")
    return PreparedModel(model, powers, prior, draws, guesses, warnings + inspection.warnings, notes)


def _require_enough(draws: Draws) -> None:
    count, dimension = draws.theta.shape
    if not np.ptp(draws.theta, axis=0).all():
        raise ScoreError("The draws of some parameter never change, so the sampler was stuck. Sample again.")
    if count < FEWEST_PER_DIMENSION * dimension:
        raise ScoreError(
            f"There are {count:,} draws, too few for {dimension:,} parameters. Sample at least "
            f"{FEWEST_PER_DIMENSION * dimension:,} in all, and better ten times that."
        )


def ordinary_evidence(plan: OrdinaryPlan, workers: Workers) -> Evidence:
    integrals = marginal_likelihoods(plan, workers)

    def effects(name: Hashable, own: PreparedModel) -> dict[str, float]:
        after = dict(zip(own.powers.log_priors.names, integrals[name].log_priors))
        before = means_under_prior(
            own.model, own.posterior.as_written().converted(own.guesses[0][0].centre[None], own.posterior)[0]
        )
        return {variable: float(PER_DOUBLING * (mean - after[variable])) for variable, mean in before.items()}

    def notes(name: Hashable, own: PreparedModel) -> list[str]:
        at_odds = conflict(own.posterior, own.powers.log_priors, own.guesses[0][0].centre)
        return at_odds.notes + integrals[name].notes

    prior_effects = for_each(plan.models, effects)
    return Evidence(
        kind="ordinary",
        values={name: own.log_value for name, own in integrals.items()},
        error=lambda a, b: 0.0 if a == b else hypot(integrals[a].mcse, integrals[b].mcse),
        warnings={name: own.warnings for name, own in integrals.items()},
        notes=["The priors were taken as written.", *plan.notes, *by_model(for_each(plan.models, notes))],
        prior_effects=prior_effects,
        prior_shifts=prior_effects,
    )


def marginal_likelihoods(plan: OrdinaryPlan, workers: Workers) -> dict[Hashable, Integral]:
    """On the scale of the common response, and with all of each model's messages."""
    found = {}
    for stream, (name, own) in enumerate(plan.models.items(), start=2):
        compute = plan.compute.reseeded(stream)
        with np.errstate(all="ignore"):
            integral = for_one(name, own, lambda name, own, compute=compute: _integral(name, own, compute, workers))  # type: ignore[misc]
        warnings = own.warnings + integral.warnings
        if not integral.mcse < LARGE_ERROR:
            remedy = "Sample more draws" if integral.method == "bridge sampling" else "Use more particles="
            warnings.append(
                f"The log marginal likelihood has a Monte Carlo error of {rounded(integral.mcse, 2)}, and so large an "
                f"error may itself be too small. {remedy}."
            )
        log_value = integral.log_value + own.powers.log_jacobian
        found[name] = replace(integral, log_value=log_value, warnings=warnings, notes=own.notes + integral.notes)
    return found


def _integral(name: Hashable, own: PreparedModel, compute: Compute, workers: Workers) -> Integral:
    dimension = len(own.guesses[0][0].centre)
    seed, search_seed = compute.seeds(1)
    if dimension == 0:
        (level,) = own.posterior.log_density(np.empty((1, 0)), WHOLE)
        return Integral(
            float(level) - own.prior.log_value,
            0.0,
            "evaluating the likelihood",
            np.zeros(len(own.powers.log_priors.names)),
        )
    if _has_several_modes(own, np.random.default_rng(search_seed)):
        note = "The posterior has several modes, as under the labellings of a mixture, so no draws were used."
        return replace(_from_the_prior(name, own, compute, workers), notes=[note] if own.draws else [])

    parts = own.powers.peak_and_plateaus(own.guesses[0][0], [1.0]) if dimension <= MANY_DIMENSIONS else []
    if own.draws is not None and not parts:
        found: Integral | None = _by_bridge(own, own.draws, np.random.default_rng(seed))
    else:
        found = _by_importance(own, parts, seed)
    if found is None:
        return _from_the_prior(name, own, compute, workers)
    return replace(found, log_value=found.log_value - own.prior.log_value, mcse=hypot(found.mcse, own.prior.mcse))


def _has_several_modes(own: PreparedModel, rng: np.random.Generator) -> bool:
    """Draws may miss a mode, and chains that do visit several seldom do so in proportion."""
    if len(own.guesses[0][0].centre) > MAX_SEARCHED:
        return False
    posterior = own.posterior
    count = COSTLY_SEARCH_DRAWS if own.powers.is_costly else SEARCH_DRAWS
    (found,) = find_modes(posterior, own.guesses, prior_shape(posterior), [WHOLE.steps], count, rng)
    (main, mass), *others = found.guesses
    if not others:
        return False
    rival = max(others, key=lambda guess: guess[1])
    return rival[1] > mass - MINOR_MODE and are_separated(posterior, Modes(WHOLE.steps, [(main, mass), rival]), rng)


def _by_bridge(own: PreparedModel, draws: Draws, rng: np.random.Generator) -> Integral:
    count, dimension = draws.theta.shape
    every = max(count // max(FEWEST_USED, USED_PER_DIMENSION * dimension), 1)
    chains = draws.theta.reshape(draws.n_chains, -1, dimension)[:, ::every]
    written = own.posterior.as_written()
    theta = chains.reshape(-1, dimension)
    # Each latent is taken centred or not, whichever leaves its posterior nearer to a Normal.
    some = draws.spread_out(FEWEST_USED // 10)
    posterior = written.reparametrised(some, written.gradient(some, WHOLE)[1])
    log_mass, mcse = bridge_sampling(posterior, WHOLE, posterior.converted(theta, written).reshape(chains.shape), rng)
    log_priors = own.powers.log_priors(theta, written.likelihood.as_written).mean(axis=0)
    return Integral(log_mass, mcse, "bridge sampling", log_priors)


def _by_importance(
    own: PreparedModel, parts: list[list[LocationScale]], seed: np.random.SeedSequence
) -> Integral | None:
    sampler = own.powers.sampler([1.0], particles=None)
    order = Order(sampler.posterior.schedule, 1, own.guesses, parts=parts)
    masses = sampler.log_masses((order, 1, [0], EFFORT, own.powers.log_priors, seed))
    if masses is None:
        return None
    return Integral(*_mean_and_error(masses.logs[:, 0]), "importance sampling", masses.statistics[0])


def _from_the_prior(name: Hashable, own: PreparedModel, compute: Compute, workers: Workers) -> Integral:
    """The ratio m(1)/m(0), in which the prior's own mass cancels."""
    if own.prior.improper:
        raise ScoreError(
            "The posterior is too irregular for anything but particles that start from the prior, and the prior of "
            f"{listed(own.prior.improper[0].names)} is improper. Give it a proper prior."
        )
    sampler = own.powers.sampler([0.0, 1.0], compute.particles)
    orders = [Order(sampler.posterior.schedule, 1, [(prior_shape(sampler.posterior), 0.0)])]

    def run(count: int, compute: Compute) -> list:
        return sample({name: sampler}, {name: orders}, count, compute, workers)[name][0]

    chains = run(compute.chains or CHAINS, compute)
    _, error = _mean_and_error(gain_of_chains(chains, 0))
    if error > WANTED_ERROR and not compute.chains:
        chains += run(ceil(min(CHAINS * (error / WANTED_ERROR) ** 2, MAX_CHAINS)) - CHAINS, compute.reseeded(0))
    log_priors = np.mean([chain["log_priors"][2] for chain in chains], axis=0)
    warnings = sampler_warnings(sampler, orders, [chains], [np.arange(2)])
    return Integral(*_mean_and_error(gain_of_chains(chains, 0)), "tempering from the prior", log_priors, warnings)


def _mean_and_error(replicates: np.ndarray) -> tuple[float, float]:
    return float(replicates.mean()), float(replicates.std(ddof=1) / np.sqrt(len(replicates)))
