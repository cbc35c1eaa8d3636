"""One model on its way through the data: its likelihood, its steps, and the job for the workers."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from pymc_scores.errors import ScoreError
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.rows import sequential_graph
from pymc_scores.predictive.chain import Course, Job
from pymc_scores.predictive.estimators import Estimator, estimator_for
from pymc_scores.predictive.information import has_information, information_of
from pymc_scores.predictive.outcomes import Outcome, ScoredModel, fingerprint
from pymc_scores.predictive.posterior import Posterior
from pymc_scores.predictive.propriety import ProprietyCheck
from pymc_scores.predictive.tails import vanishing_noise
from pymc_scores.results.timeline import Groups
from pymc_scores.rules import Log, Tsallis
from pymc_scores.rules.choice import rule_notes
from pymc_scores.smc.ibis import SHARE_KEPT
from pymc_scores.smc.laplace import Guess
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.population import Population
from pymc_scores.spaces.base import MOVING

PARTICLES, MARGINAL_PARTICLES = 1024, 256


@dataclass(frozen=True, eq=False)
class Plan:
    """How each variable's score is estimated, and what a look at typical parameters found."""

    estimators: list[Estimator]
    warnings: list[str]
    notes: list[str]
    typical: np.ndarray


class PrequentialProblem:
    def __init__(self, model: ScoredModel, groups: Groups, backend: str | None, informed: bool = False) -> None:
        """If `informed`, the chains also find the information of each predictive."""
        prepared, outcomes = model.prepared, model.outcomes
        self.model, self.prepared, self.outcomes, self.timeline = model, prepared, outcomes, prepared.timeline(groups)
        self.names = model.names
        # A normalised rule predicts one row of one variable at a time; a local one varies a whole step.
        self.by_rows = all(isinstance(o.rule, Log | Tsallis) for o in outcomes)
        graph = prepared.graph
        if self.by_rows and len(graph.terms) > 1:
            graph = sequential_graph(prepared.factors, prepared.names, together=False)
        self.informed = [o for o in outcomes if informed and has_information(o.rule)]
        self.likelihood = Likelihood(graph, model.differentiated, backend, "always", [o.index for o in self.informed])
        self._require_finite_rows()

    @property
    def has_moving_support(self) -> bool:
        """Whether a parameter that suits some rows may be impossible for others."""
        return any(support.obstacle == MOVING or not support.declared for support in self.prepared.supports)

    def _require_finite_rows(self) -> None:
        """Catch a missing predictor before the long work."""
        points = np.vstack([self.likelihood.initial, self.prepared.probes])
        possible = [np.zeros(len(y), bool) for y in self.likelihood.data]
        for point in points:
            for seen, logp in zip(possible, self.likelihood.pointwise(point[None], self.likelihood.arguments())[1:]):
                seen |= np.isfinite(logp.reshape(len(seen), -1)).all(axis=1)
            if all(seen.all() for seen in possible):
                return
        for o, seen, support in zip(self.prepared.observed, possible, self.prepared.supports):
            if not seen.all() and support.obstacle != MOVING:
                raise ScoreError(
                    f"The log density of '{o.name}' is not finite in row {o.rows[seen.argmin()]}, at or near the "
                    "initial point. Look there for a missing predictor or an impossible value, or set initval=."
                )

    def propriety_check(self, order: np.ndarray, start: int) -> ProprietyCheck:
        return ProprietyCheck(Posterior(self.likelihood, self.schedule(order)), start, self.prepared.names)

    def schedule(self, order: np.ndarray) -> Schedule:
        return Schedule(self.prepared.steps(self.timeline, order), self.timeline.n_steps)

    def ticks(self, order: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The sampler's step (a tick) for each row, and the user's step for each tick.

        They differ under a normalised rule, which takes the rows and variables of a step one at a time.
        """
        steps, observed = self.prepared.steps(self.timeline, order), self.prepared.observed
        if not self.by_rows:
            return steps, np.arange(self.timeline.n_steps)
        given, later = [], [observed[i].value for i in self.prepared.scored]
        for i, o in enumerate(observed):  # in the model's order, so that parents come first
            given.append(i not in self.prepared.scored and not depends_on([o.logp], *later))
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

    def plan(self, guess: LocationScale) -> Plan:
        """Check the model again where its posterior is: the first checks saw only the initial point."""
        z = np.random.default_rng(0).uniform(-1, 1, (3, len(guess.centre)))
        written = Posterior(self.likelihood, self.schedule(self.timeline.natural))
        typical = written.converted(guess.centre + z @ guess.root, written.with_centring(False))
        notes, arguments = self.prepared.check(self.model.rules, typical), (self.likelihood, typical)
        warnings = [w for o in self.outcomes for w in vanishing_noise(self.prepared, o, self.likelihood, typical[0])]
        warnings += self.prepared.marginal_warnings(typical)
        notes += [f"Integrated out: {text}." for text in self.prepared.factors.passes]
        estimated = [o for o in self.outcomes if not isinstance(o.rule, Log)]
        estimators = [estimator_for(self.prepared, o, *arguments, before=self.by_rows) for o in estimated]
        return Plan(estimators, warnings, notes + [note for o in self.outcomes for note in rule_notes(o.rule)], typical)

    def job(self, name: Hashable, plan: Plan, particles: int | None, shared_by: int = 1) -> Job:
        """By default, the particles of eight chains are `shared_by` this many times as many."""
        is_costly = any(o.marginal for o in self.prepared.observed)
        default = (MARGINAL_PARTICLES if is_costly else PARTICLES) // shared_by
        population = Population(particles or default, len(self.likelihood.initial), tapered=particles is None)
        posterior = Posterior(self.likelihood, self.schedule(self.timeline.natural)).with_centring(False)
        # Where the orders vary more than the particles do, rejuvenating less often costs little accuracy.
        share = SHARE_KEPT if shared_by == 1 else 0.4
        information = [information_of(self.prepared, o) for o in self.informed]
        rows = [(o.name, o.rows) for o in self.prepared.observed]
        return Job(name, posterior, [e.integrands for e in plan.estimators], information, population, rows, share)

    def course(self, order: np.ndarray, start: int, guesses: list[Guess]) -> Course:
        ticks, steps = self.ticks(order)
        return Course(Schedule(ticks, len(steps)), int(np.searchsorted(steps, start)), guesses)

    def atoms(self, outcome: Outcome) -> str:
        """Which values have a probability and not a density. Log scores compare only if these agree."""
        o, i = outcome.observed, outcome.index
        if (
            outcome.support.discrete
            or not isinstance(outcome.rule, Log)
            or (o.support.declared and not o.support.obstacle)
        ):
            return ""
        arguments, levels = self.likelihood.arguments(), []
        for side in (0, -1, 1):
            arguments[2 * i + 1] = o.data + side * 1e-11 * (np.abs(o.data) + o.data.std())
            levels.append(self.likelihood.pointwise(self.prepared.probes[:1], arguments)[i + 1][0])
        with np.errstate(invalid="ignore"):
            smooth = np.abs(np.array(levels[1:]) - levels[0]) <= 1e-4 * (1 + np.abs(levels[0]))
        jumps = ~smooth & np.isfinite(levels[1:])  # the end of a support is no atom
        atoms = np.isfinite(levels[0]) & (jumps.any(axis=0) | ~smooth.any(axis=0))
        return fingerprint(atoms, "atoms") if levels[0].shape == o.data.shape else ""
