"""One model compiled to take the steps in turn."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.graph.families import family
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.priors import LogPriors
from pymc_scores.marginalise.kalman import require_same_filter
from pymc_scores.predictive.chains.posterior import Order, Posteriors
from pymc_scores.predictive.chains.sampler import Sampler
from pymc_scores.predictive.integrate.marginalised import Marginalised
from pymc_scores.predictive.observers.base import LogPredictives
from pymc_scores.predictive.observers.estimators import Estimator, estimators_for
from pymc_scores.predictive.observers.health import Health
from pymc_scores.predictive.observers.information import PredictiveInformation
from pymc_scores.predictive.observers.integrands import Means
from pymc_scores.predictive.observers.pit import Sides, Transforms
from pymc_scores.predictive.observers.priors import PriorMeans
from pymc_scores.predictive.observers.tails import vanishing_noise
from pymc_scores.predictive.read.outcomes import Outcome, fingerprint
from pymc_scores.predictive.start.examiner import Launch
from pymc_scores.protocol.protocol import Protocol
from pymc_scores.protocol.weights import is_auto
from pymc_scores.results.text import listed
from pymc_scores.rules import Log
from pymc_scores.smc.ibis import SHARE_KEPT
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.population import Population
from pymc_scores.spaces.base import MOVING

PARTICLES = 1024
MARGINAL_PARTICLES = 256


@dataclass(frozen=True, eq=False)
class Inspection:
    """What a look at a model at typical parameters found."""

    estimators: list[Estimator]
    warnings: list[str]
    notes: list[str]
    typical: np.ndarray | None  # among the candidate's parameters, if it has a hand-written density


class Sequential:
    def __init__(self, model: Marginalised, protocol: Protocol, backend: str | None) -> None:
        self.model = model
        self.candidate = model.candidate
        self.outcomes = model.outcomes
        self.names = model.names
        self.timeline, self.supports = protocol.timeline, [self.candidate.supports[o.name] for o in model.observed]
        self.by_rows = not any(o.rule.is_local for o in self.outcomes)  # see `ticks`
        self.informed = [o for o in self.outcomes if is_auto(protocol.weights) and o.rule.has_information]
        self.backend = backend
        self.why_no_pit = self._obstacle_to_pit() if protocol.request.is_second_opinion else "it was not asked for"

    @cached_property
    def likelihood(self) -> Likelihood:
        differentiated = [o.index for o in self.outcomes if o.rule.differentiates]
        profiled = [o.index for o in (self.informed if self.why_no_pit else self.outcomes)]
        return self._with_finite_rows(Likelihood(self.model.graph, differentiated, self.backend, "always", profiled))

    @cached_property
    def log_priors(self) -> LogPriors:
        return LogPriors(self.model.factors, self.model.graph.vector)

    @property
    def is_mixture(self) -> bool:
        return any(o.dist is not None and family(o.dist) == "Mixture" for o in self.candidate.scored)

    def require_steps_allowed(self) -> Self:
        for term in (term for term in self.model.graph.terms if term.is_series and self.timeline.grouped):
            interleaved = (self.timeline.arranged(self.timeline.natural) != self.timeline.natural).any()
            if not self.by_rows or (interleaved and term.observed.in_time_order):
                raise ScoreError(
                    f"The rows of '{term.observed.name}' depend on each other, so they are predicted one at a time. "
                    'Leave out groups=, or use consecutive groups with rule="log".'
                )
        return self

    def _obstacle_to_pit(self) -> str:
        for outcome, o in ((outcome, outcome.observed) for outcome in self.outcomes):
            space = self.candidate.supports[o.name]
            if o.is_censored:
                return f"the rows of '{o.name}' have no values: use pm.Censored on all the rows"
            if o.data.ndim > 1 or (o.layout.ndim > 1 and o.marginal):
                return f"'{o.name}' has several values in each row"
            if space.kind == "categories" or space.binary:
                return f"'{o.name}' holds categories, which have no order"
            # The rows of one step are all predicted from the earlier steps, and shared latents would tie them together.
            is_tied = self.timeline.grouped and self.candidate.latents and not self.by_rows
            if is_tied or self.model.graph.terms[outcome.index].alone is not None:
                return f"the rows of a group of '{o.name}' are predicted together"
        return ""

    def _with_finite_rows(self, likelihood: Likelihood) -> Likelihood:
        """Catch a missing predictor before the long work."""
        points = np.vstack([likelihood.initial, self.model.graph.vector.probes])
        possible = [np.zeros(len(y), bool) for y in likelihood.data]
        for point in points:
            for seen, logp in zip(possible, likelihood.pointwise(point[None], likelihood.arguments())[1:]):
                seen |= np.isfinite(logp.reshape(len(seen), -1)).all(axis=1)
            if all(seen.all() for seen in possible):
                break
        for o, seen, support in zip(self.model.observed, possible, self.supports):
            if not seen.all() and support.obstacle != MOVING:
                raise ScoreError(
                    f"The log density of '{o.name}' is not finite in row {o.rows[seen.argmin()]}, at or near the "
                    "initial point. Look there for a missing predictor or an impossible value, or set initval=."
                )
        return likelihood

    @property
    def posteriors(self) -> Posteriors:
        return Posteriors(
            likelihood=self.likelihood,
            steps_of=[self.candidate.steps_of(o) for o in self.model.observed],
            n_steps=self.timeline.n_steps,
            names=self.names,
            is_discrete=any(o.support.discrete for o in self.outcomes),
            is_weighted=bool(self.informed),
            has_moving_support=any(own.obstacle == MOVING or not own.declared for own in self.supports),
        )

    def ticks(self, order: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The sampler's step (a tick) for each row, and the user's step for each tick.

        They differ under a normalised rule, which takes the rows and variables of a step one at a time.
        """
        steps = [self.candidate.steps_of(o)(order) for o in self.model.observed]
        observed = self.model.observed
        if not self.by_rows:
            return steps, np.arange(self.timeline.n_steps)
        given = []
        later = [observed[i].value for i in self.model.scored]
        for i, o in enumerate(observed):  # in the model's order, so that parents come first
            given.append(i not in self.model.scored and not depends_on([o.logp], *later))
            later += [] if given[-1] else [o.value]
        lengths = [len(s) for s in steps]
        keys = [
            np.repeat(np.arange(len(steps)), lengths),
            np.concatenate([o.rows for o in observed]),
            np.repeat(np.logical_not(given), lengths),
            np.concatenate(steps),
        ]
        ranking = np.lexsort(keys)
        return np.split(np.argsort(ranking), np.cumsum(lengths)[:-1]), keys[-1][ranking]

    def inspected(self, guess: LocationScale) -> Inspection:
        """Check the model again where its posterior is: the first checks saw only the initial point."""
        z = np.random.default_rng(0).uniform(-1, 1, (3, len(guess.centre)))
        model = self.model
        written = self.posteriors.in_order(self.timeline.natural)
        thetas = written.converted(guess.centre + z @ guess.root, written.with_centring(centred=False))
        given = [o for o in self.candidate.written.observed if o.state_space]
        typical = model.with_latents(thetas) if self.candidate.densities or given else None
        for o in given:  # a jitter shows only where the noise is as small as the data make it
            require_same_filter(self.candidate.observed[o.name], o, [self.candidate.point_at(typical[0])])  # type: ignore[index]
        notes = self.candidate.notes + self.candidate.check({o.observed.name: o.rule for o in self.outcomes}, typical)
        warnings = self.candidate.warnings + model.marginal_warnings(thetas)
        for outcome in self.outcomes:
            warnings += vanishing_noise(model.graph.vector.parameters, outcome, self.likelihood, thetas[0])
        notes += [f"Integrated out: {text}." for text in model.factors.passes]
        fixed = [p.name for p in self.candidate.factors.parameters if p.is_fixed]
        if fixed:
            notes.append(f"The latents {listed(fixed)} have a fixed prior, whose width bears on the result in full.")
        return Inspection(estimators_for(self.outcomes, model, self.likelihood, thetas), warnings, notes, typical)

    def sampler(
        self, name: Hashable, inspection: Inspection, particles: int | None, shared_by: int = 1, chains: int = 1
    ) -> Sampler:
        """By default, the particles of eight chains are `shared_by` this many times as many."""
        default = (MARGINAL_PARTICLES if any(o.marginal for o in self.model.observed) else PARTICLES) // shared_by
        population = Population(particles or default, len(self.likelihood.initial), tapered=particles is None)
        observers = [LogPredictives(), Health(), Means([e.integrands for e in inspection.estimators])]
        observers.append(PriorMeans(self.log_priors))
        if self.informed:
            observers.append(PredictiveInformation(self.informed, self.candidate.responses, population.base))
        if not self.why_no_pit:
            observers.append(Transforms([Sides.of(o, self.supports[o.index]) for o in self.outcomes], chains))
        posterior = self.posteriors.in_order(self.timeline.natural)
        rows = [(o.name, o.rows) for o in self.model.observed]
        # Where the orders vary more than the particles do, rejuvenating less often costs little accuracy.
        share = SHARE_KEPT if shared_by == 1 else 0.4
        return Sampler(name, posterior.with_centring(centred=False), observers, population, rows, share)

    def order(self, rows: np.ndarray, start: int, launch: Launch) -> Order:
        ticks, steps = self.ticks(rows)
        first_tick = int(np.searchsorted(steps, start))
        return Order(Schedule(ticks, len(steps)), first_tick, launch.guesses, launch.straightened)

    def under_log_rule(self) -> "Sequential":
        other = copy.copy(self)
        other.outcomes = [replace(o, rule=Log()) for o in self.outcomes]
        other.informed = []
        other.why_no_pit = "it was not asked for"
        return other

    def atoms(self, outcome: Outcome) -> str:
        """Which values have a probability and not a density. Log scores compare only if these agree."""
        o = outcome.observed
        i = outcome.index
        if outcome.support.discrete or not outcome.is_unit_free or (o.support.declared and not o.support.obstacle):
            return ""
        arguments = self.likelihood.arguments()
        levels = []
        for side in (0, -1, 1):
            arguments[2 * i + 1] = o.data + side * 1e-11 * (np.abs(o.data) + o.data.std())
            levels.append(self.likelihood.pointwise(self.model.graph.vector.probes[:1], arguments)[i + 1][0])
        with np.errstate(invalid="ignore"):
            smooth = np.abs(np.array(levels[1:]) - levels[0]) <= 1e-4 * (1 + np.abs(levels[0]))
        jumps = ~smooth & np.isfinite(levels[1:])  # the end of a support is no atom
        atoms = np.isfinite(levels[0]) & (jumps.any(axis=0) | ~smooth.any(axis=0))
        return fingerprint(atoms, "atoms") if levels[0].shape == o.data.shape else ""


type Sequentials = dict[Hashable, Sequential]
