"""O'Hagan's fractional evidence, log m(1) − log m(b) for m(b) = ∫πLᵇ, by tempering the likelihood from b up to 1."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import combinations, product

import numpy as np
from scipy.special import logsumexp

from pymc_scores.errors import Announcer, ScoreError, for_each, for_one
from pymc_scores.graph.families import family
from pymc_scores.graph.likelihood import Schedule
from pymc_scores.predictive.chains.posterior import Order, TemperedPosterior
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.integrate.marginalised import for_tempering
from pymc_scores.predictive.integrate.sequential import Sequential, Sequentials
from pymc_scores.predictive.observers.health import sampler_warnings
from pymc_scores.predictive.options import Compute
from pymc_scores.predictive.prequential import CHAINS, sample, with_modes
from pymc_scores.predictive.read.candidate import Candidate, Candidates
from pymc_scores.predictive.start.propriety import Finding, ProprietyCheck
from pymc_scores.predictive.start.training import explained, prior_notes
from pymc_scores.protocol.protocol import SELECTION, Protocol, Request
from pymc_scores.protocol.start import start_after
from pymc_scores.results.evidence import Evidence, Fractions, from_fractions, multiples
from pymc_scores.results.pairing import different_spaces, incomparable
from pymc_scores.results.text import listed
from pymc_scores.rules import Log
from pymc_scores.smc.population import Population

PARTICLES, MARGINAL_PARTICLES = 512, 256
BURN_IN = 85  # a small power has long tails, into which the particles spread too slowly for a short window to show it
WANTED_ERROR, MAX_CHAINS = 0.085, 32  # of a log factor. Past it, the noisy models get more chains


class NoFraction(ScoreError):
    """The fractional factor does not exist here, and training samples may serve."""


class LatentsLeft(NoFraction):
    """Some model's latents cannot be integrated out."""


class Tempered:
    """One model under powers of its likelihood. The first `head` rows, which start a series, are never tempered.

    It keeps no graph, and can be sent to another process.
    """

    def __init__(self, name: Hashable, model: Sequential, head: int) -> None:
        self.likelihood, self.names, self.head = model.likelihood, model.names, head
        self.spaces = [(o.observed.name, o.space + model.atoms(o)) for o in model.outcomes]
        self._is_discrete = any(o.support.discrete for o in model.outcomes)
        self._is_costly = any(o.marginal for o in model.model.observed)
        self._steps = [(o.rows >= head) * int(head > 0) for o in model.model.observed]
        self._proper, self._improper = 1.0, -1.0  # the least and the largest powers known to be so
        self._whole = whole = self._check(1.0)
        self.mode = whole.search.guesses[0][0]
        for fault in (whole.by_count(), whole.by_rank(whole.flat, near=self.mode.centre), whole.search):
            if fault.improper and fault.hopeless:
                raise ScoreError(explained(fault))
        rank = whole.by_rank(model.likelihood.roles != "latent", near=self.mode.centre)
        self.size, self.notes = rank.identified, prior_notes(model, whole, rank if rank.hopeless else Finding())
        self.observations = observations(model.candidate, self.size, head)
        log_slopes = [np.log(np.abs(o.slopes[0])).reshape(len(o.z), -1).sum(axis=1) for o in model.outcomes]
        self.log_jacobian = sum(s[o.observed.rows >= head].sum() for s, o in zip(log_slopes, model.outcomes))
        self.fit = float(whole.posterior.log_likelihood(self.mode.centre[None], 1)[0] + self.log_jacobian)
        self.refusal = ""  # it stands only if the factor is wanted, which it is not for a density that lacks a constant
        try:
            self.inspection = model.inspected(self.mode)
            self._sampler = model.sampler(name, self.inspection, None)
        except ScoreError as error:
            self.refusal = str(error)

    def posterior(self, powers: list[float]) -> TemperedPosterior:
        schedule = Schedule(self._steps, max(len(powers), 2))
        return TemperedPosterior(self.likelihood, schedule, np.resize([*powers, 1.0], schedule.n_steps), self.head > 0)

    def _check(self, power: float) -> ProprietyCheck:
        return ProprietyCheck(self.posterior([power]), 1, self.names, self._is_discrete)

    def fault(self, power: float) -> list[str]:
        """The parameters that this power leaves improper."""
        if not self._whole.flat.any():
            return []
        return (check := self._check(power)).search.improper or check.by_funnel().improper

    def is_proper(self, power: float) -> bool:
        if self._improper < power < self._proper:
            is_improper = bool(self.fault(power))
            self._improper, self._proper = (power, self._proper) if is_improper else (self._improper, power)
        return power >= self._proper

    def sampler(self, powers: list[float], compute: Compute) -> Sampler:
        if self.refusal:
            raise ScoreError(self.refusal)
        d, default = len(self.mode.centre), MARGINAL_PARTICLES if self._is_costly else PARTICLES
        population, posterior = Population(compute.particles or max(default, 8 * d), d), self.posterior(powers)
        sampler = replace(self._sampler, posterior=posterior.with_centring(False), population=population)
        return sampler if self._is_costly else replace(sampler, burn_in=BURN_IN)

    def order(self, powers: list[float]) -> Order:
        check = self._whole.carried_to(posterior := self.posterior(powers))
        return Order(posterior.schedule, 1, check.search.guesses, straightened=check.straightened)


@contextmanager
def tempering(
    candidates: Candidates, protocol: Protocol, compute: Compute, scored: Sequentials, keeps_latents: bool = False
) -> Iterator[Callable[[], dict[Hashable, Tempered]]]:
    """Yields a function that gives the models with all their latents integrated out, or none.

    Those that are `scored` serve where they can. Other cores begin on the rest at once.
    """
    head = max(candidate.initial_rows for candidate in candidates.values())
    plain = replace(protocol, weights=None, request=Request())
    serving = {
        name: own
        for name, own in scored.items()
        if own.model.graph.vector.size == candidates[name].size and not own.model.latents_left
    }

    def whole(name: Hashable, candidate: Candidate) -> Tempered:
        if len(candidate.scored) < len(candidate.observed):
            raise NoFraction("The fractional factor takes the whole likelihood, and var_names= leaves some of it out.")
        if name in serving:
            return Tempered(name, serving[name].under_log_rule(), head)
        candidate = candidate.updated(outcomes=[replace(o, rule=Log()) for o in candidate.outcomes])
        model = for_tempering(candidate, head > 0, keeps_latents)
        if model.latents_left and not keeps_latents:
            raise LatentsLeft(
                f"The fractional factor needs the latents integrated out, and {listed(model.latents_left)} cannot be."
            )
        # A compiled backend cannot run the filters.
        return Tempered(name, Sequential(model, plain, None if model.factors.passes else compute.backend), head)

    def attempt(name: Hashable) -> Tempered | ScoreError:
        try:
            return for_one(name, candidates[name], whole)
        except ScoreError as error:
            return error

    def finished() -> dict[Hashable, Tempered]:
        found: dict = compute.for_each(serving, lambda name, _: attempt(name)) | dict(zip(others, results))
        # Where one model has no fraction, what the others' lack does not matter.
        if errors := [found[name] for name in candidates if isinstance(found[name], ScoreError)]:
            raise min(errors, key=lambda error: not isinstance(error, NoFraction))
        first, reference = next(iter(models := {name: found[name] for name in candidates}.items()))
        for name, model in models:
            for (variable, ours), (_, theirs) in zip(reference.spaces, model.spaces):
                if ours != theirs:
                    raise incomparable(first, name, different_spaces(variable, ours, theirs))
        return dict(models)

    others = [name for name in candidates if name not in serving]
    with compute.prepare([partial(attempt, name) for name in others], ahead=True) as results:
        yield finished


def observations(candidate: Candidate, size: int, head: int) -> int:
    """Rows after the `head`; trials, for binomial and multinomial rows; and the total count for a table of counts."""
    total, rows = 0, candidate.n_values
    is_table = 2 * start_after(size, rows, SELECTION.spare) > rows and not candidate.latents
    for o in candidate.written.observed:
        kind, later = family(o.dist) if o.dist is not None else "", o.rows >= head
        if kind == "Binomial" and np.isfinite(o.space.upper).all():
            total += np.asarray(o.space.upper)[later].sum()
        elif kind == "Multinomial" or (kind == "Poisson" and is_table):
            total += int(max(o.data[later].sum(), later.sum()))
        else:
            total += o.data[later].size if o.is_elementwise else int(later.sum())
    return int(total)


def minimal_fractions(models: Mapping[Hashable, Tempered]) -> Fractions:
    """d/n for the larger model of each pair, or the least m/n that leaves both proper, as a flat prior on σ needs."""
    fractions = {}
    for a, b in product(sorted(models, key=lambda name: models[name].size), repeat=2):
        if a == b or models[a].size < models[b].size:
            continue
        pair, d = (models[a], models[b]), models[a].size
        n = max(model.observations for model in pair if model.size == d)

        def is_proper(m: int, pair: tuple[Tempered, ...] = pair, n: int = n) -> bool:
            return all(model.is_proper(m / n) for model in pair)

        least = next((m for m in (d, d + 1) if is_proper(m)), None)
        if (least := bisect_left(range(n), True, d + 2, key=is_proper) if least is None else least) >= n:
            raise NoFraction(f"The {d} parameters of '{a}' would take all of the {n} observations as their fraction.")
        fractions[a, b] = least / n
    return fractions


def given_fraction(models: Mapping[Hashable, Tempered], fraction: float) -> Fractions:
    def require_proper(_: Hashable, model: Tempered) -> None:
        if improper := model.fault(fraction):
            raise ScoreError(
                f"With a fraction {fraction:.3g} of the likelihood, the posterior of {listed(improper)} is improper. "
                "Leave out fraction= and start=, to get the least fraction that is proper, or use a proper prior."
            )

    for_each(models, require_proper)
    return dict.fromkeys(product(models, models), fraction)


def fractional_evidence(
    models: Mapping[Hashable, Tempered],
    fractions: Fractions,
    compute: Compute,
    announce: Announcer,
    unimodal: Collection[Hashable] = (),
) -> tuple[Evidence, dict[Hashable, list[str]], dict[Hashable, list[str]]]:
    """Also each model's warnings and notes. The models known to be `unimodal` are not searched for other modes."""
    least = {name: {b for pair, b in fractions.items() if name in pair} for name in models}
    powers = {name: [*sorted({k * b for b in least[name] for k in multiples(fractions)}), 1.0] for name in models}
    samplers = for_each(models, lambda name, own: own.sampler(powers[name], compute))
    for name, own in models.items():
        announce(own.inspection.warnings, name)
    orders = compute.for_each(models, lambda name, own: [own.order(powers[name])])
    orders = with_modes(samplers, orders, compute, dict.fromkeys(unimodal, False))

    # One importance sample for each power where that will do, and otherwise the particles, from b up to 1.
    effort, tasks = (
        np.clip((compute.chains or CHAINS) * (compute.particles or PARTICLES) / CHAINS / PARTICLES, 1, 16),
        {},
    )
    for (name, (order,)), seed in zip(orders.items(), compute.reseeded().seeds(len(models))):
        if not order.multimodality.modes:
            precise = [powers[name].index(b) for b in (*least[name], 1)]
            tasks[name] = samplers[name].log_masses, (order, precise, effort, seed)
    masses = {name: own for name, own in zip(tasks, compute.run([*tasks.values()])) if own is not None}  # type: ignore[list-item]
    left = {name: own for name, own in samplers.items() if name not in masses}
    chains = sample(left, orders, compute.chains or CHAINS, compute)

    def gain(name: Hashable, b: float) -> np.ndarray:
        """Replicates of log m(1) − log m(b). A chain's estimate is unbiased before its log is taken."""
        k, shift = powers[name].index(b), (1 - b) * models[name].log_jacobian
        if name in masses:
            return masses[name][:, -1] - masses[name][:, k] + shift
        each = np.array([chain["log_predictive"][k + 1 :].sum() for chain in chains[name][0]])
        return each - each.mean() + logsumexp(each, b=1 / len(each)) + shift

    sizes, fits = ({name: getattr(own, part) for name, own in models.items()} for part in ("size", "fit"))
    evidence = from_fractions(sizes, fractions, gain, fits)
    error = max(evidence.error(a, b) for a, b in combinations(models, 2))
    if error > WANTED_ERROR and left and not (compute.chains or compute.particles):
        spreads = {name: gain(name, powers[name][0]).std() for name in left}
        noisy = {name: left[name] for name in left if spreads[name] > max(spreads.values()) / 2}
        count = 2 * int(np.ceil(min(CHAINS * (1.2 * error / WANTED_ERROR) ** 2, MAX_CHAINS) / 2)) - CHAINS
        for name, (more,) in sample(noisy, orders, count, compute.reseeded().reseeded()).items():
            chains[name][0] += more
        evidence = from_fractions(sizes, fractions, gain, fits)
    warnings = {name: list(own.inspection.warnings) for name, own in models.items()}
    for name in left:
        warnings[name] += sampler_warnings(left[name], orders[name], chains[name], [np.arange(len(powers[name]))])
    return evidence, warnings, {name: own.inspection.notes + own.notes for name, own in models.items()}
