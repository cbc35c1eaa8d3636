"""One model on its way through the data: from an order of the rows to a job, and from chains to a result."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from pymc_scores.errors import ScoreError
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.graph.operations import depends_on
from pymc_scores.graph.rows import sequential_graph
from pymc_scores.predictive.chain import Chain, Job
from pymc_scores.predictive.estimators import Estimator, estimator_for
from pymc_scores.predictive.modes import mode_warnings
from pymc_scores.predictive.outcomes import Outcome, ScoredModel, fingerprint
from pymc_scores.predictive.posterior import Posterior
from pymc_scores.predictive.propriety import ProprietyCheck
from pymc_scores.predictive.tails import HEAVY, vanishing_noise
from pymc_scores.results.score import ScoreResult, build_result
from pymc_scores.results.terms import Terms
from pymc_scores.results.timeline import Groups
from pymc_scores.rules import Brier, Log
from pymc_scores.smc.laplace import Guess
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.population import Population
from pymc_scores.spaces.base import MOVING

PARTICLES, DENSE_PARTICLES = 1024, 256
STUCK = 0.8  # the correlation of particles with their ancestors after the most moves allowed


@dataclass(frozen=True, eq=False)
class Plan:
    """How each variable's score is estimated, and what a look at typical parameters found."""

    estimators: list[Estimator]
    warnings: list[str]
    notes: list[str]


class PrequentialProblem:
    def __init__(self, model: ScoredModel, groups: Groups, backend: str | None) -> None:
        prepared, outcomes = model.prepared, model.outcomes
        self.model, self.prepared, self.outcomes, self.timeline = model, prepared, outcomes, prepared.timeline(groups)
        self.names = model.names
        # A normalised rule predicts one row of one variable at a time; a local one varies a whole step.
        self.by_rows = all(isinstance(o.rule, Log | Brier) for o in outcomes)
        graph = prepared.graph
        if self.by_rows and len(graph.terms) > 1:
            graph = sequential_graph(prepared.factors, prepared.names, together=False)
        self.likelihood = Likelihood(graph, model.differentiated, backend, gradient="always")
        self._require_finite_rows()

    def _whole_data(self) -> list[np.ndarray]:
        return [a for y in self.likelihood.data for a in (np.arange(len(y)), y)]

    def _require_finite_rows(self) -> None:
        """Catch a missing predictor before the long work."""
        points = np.vstack([self.likelihood.initial, self.prepared.probes])
        possible = [np.zeros(len(y), bool) for y in self.likelihood.data]
        for point in points:
            for seen, logp in zip(possible, self.likelihood.pointwise(point[None], self._whole_data())[1:]):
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
        return ProprietyCheck(Posterior(self.likelihood, self._schedule(order)), start, self.prepared.names)

    def _schedule(self, order: np.ndarray) -> Schedule:
        return Schedule(self.prepared.steps(self.timeline, order), self.timeline.n_steps)

    def _ticks(self, order: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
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
        centred = Posterior(self.likelihood, self._schedule(self.timeline.natural))
        typical = centred.converted(guess.centre + z @ guess.root, centred.with_centring(False))
        notes, arguments = self.prepared.check(self.model.rules, typical), (self.likelihood, typical)
        warnings = [w for o in self.outcomes for w in vanishing_noise(self.prepared, o, self.likelihood, typical[0])]
        estimated = [o for o in self.outcomes if not isinstance(o.rule, Log)]
        return Plan(
            [estimator_for(self.prepared, o, *arguments, before=self.by_rows) for o in estimated], warnings, notes
        )

    def job(self, plan: Plan, order: np.ndarray, start: int, guesses: list[Guess], particles: int | None) -> Job:
        ticks, steps = self._ticks(order)
        posterior = Posterior(self.likelihood, Schedule(ticks, len(steps))).with_centring(False)
        default = DENSE_PARTICLES if any(self.likelihood.needs_history) else PARTICLES
        population = Population(particles or default, len(self.likelihood.initial), tapered=particles is None)
        rows = [(o.name, o.rows) for o in self.prepared.observed]
        integrands = [estimator.integrands for estimator in plan.estimators]
        return Job(posterior, int(np.searchsorted(steps, start)), guesses, integrands, population, rows)

    def result(
        self,
        plan: Plan,
        orders: np.ndarray,
        start: int,
        jobs: list[Job],
        runs: list[list[Chain]],
        shuffled: bool,
        doubts: list[str],
    ) -> ScoreResult:
        warnings, values, element_steps, diagnostics = [*self.model.warnings, *plan.warnings, *doubts], [], [], []
        for order, job, chains in zip(orders, jobs, runs):
            ticks, steps = self._ticks(order)
            by_element = [np.repeat(steps[ticks[o.index]], o.z[0].size) for o in self.outcomes]
            by_tick = {name: np.array([c.by_step[name] for c in chains]) for name in chains[0].by_step}
            parts = []
            for k, (outcome, own) in enumerate(zip(self.outcomes, by_element)):
                if isinstance(outcome.rule, Log):
                    _require_probabilities(outcome, by_tick["log_predictive"][:, ticks[outcome.index]])
                    size = outcome.z[0].size
                    shares = np.repeat(by_tick["log_predictive"][:, ticks[outcome.index]], size, axis=1) / size
                    parts.append(np.where(own >= start, -shares - np.log(np.abs(outcome.slopes[0])).ravel(), 0))
                else:
                    means = np.array([chain.means[k] for chain in chains])
                    parts.append(plan.estimators[k].terms(means, own >= start))
                    warnings += plan.estimators[k].warnings(means, own >= start)
            values.append(np.concatenate(parts, axis=1))
            element_steps.append(np.concatenate(by_element))
            diagnostics.append(_diagnostics(by_tick, steps, start))
            warnings += _sampler_warnings(job, chains, by_tick, steps)
        joined = xr.concat(diagnostics, "order") if shuffled else diagnostics[0]
        return build_result(
            "prequential", [o.scored(self._atoms(o)) for o in self.outcomes],
            Terms(np.array(values), np.array(element_steps), start), orders, shuffled=shuffled,
            groups=self.timeline.groups,
            draws=jobs[0].population.base * len(runs[0]), diagnostics=joined, warnings=warnings, notes=plan.notes,
        )  # fmt: skip

    def _atoms(self, outcome: Outcome) -> str:
        """Which values have a probability and not a density. Log scores compare only if these agree."""
        o, i = outcome.observed, outcome.index
        if (
            outcome.support.discrete
            or not isinstance(outcome.rule, Log)
            or (o.support.declared and not o.support.obstacle)
        ):
            return ""
        arguments, levels = self._whole_data(), []
        for side in (0, -1, 1):
            arguments[2 * i + 1] = o.data + side * 1e-11 * (np.abs(o.data) + o.data.std())
            levels.append(self.likelihood.pointwise(self.prepared.probes[:1], arguments)[i + 1][0])
        with np.errstate(invalid="ignore"):
            smooth = np.abs(np.array(levels[1:]) - levels[0]) <= 1e-4 * (1 + np.abs(levels[0]))
        jumps = ~smooth & np.isfinite(levels[1:])  # the end of a support is no atom
        atoms = np.isfinite(levels[0]) & (jumps.any(axis=0) | ~smooth.any(axis=0))
        return fingerprint(atoms, "atoms") if levels[0].shape == o.data.shape else ""


def _require_probabilities(outcome: Outcome, log_predictive: np.ndarray) -> None:
    if outcome.support.discrete and (excess := (log_predictive > 1e-3).all(axis=0)).any():
        raise ScoreError(
            f"Row {outcome.observed.rows[excess.argmax()]} of '{outcome.observed.name}' gets a probability above 1. "
            "Its log density lacks a normaliser, or is rounding error at these parameters: use firmer priors."
        )


def _diagnostics(by_tick: dict[str, np.ndarray], steps: np.ndarray, start: int) -> xr.Dataset:
    """The mean over chains, for each step scored."""
    firsts = np.searchsorted(steps, np.arange(start, steps[-1] + 1))
    reductions = {"ess": np.fmin, "moves": np.add, "pareto_k": np.fmax}
    means = {name: np.ma.masked_invalid(by_tick[name]).mean(axis=0).filled(np.nan) for name in reductions}
    variables = {name: ("step", reduce.reduceat(means[name], firsts)) for name, reduce in reductions.items()}
    return xr.Dataset(variables, {"step": np.arange(start, steps[-1] + 1)})


def _sampler_warnings(job: Job, chains: list[Chain], by_tick: dict[str, np.ndarray], steps: np.ndarray) -> list[str]:
    labels = job.posterior.likelihood.labels
    messages = mode_warnings(job.multimodality, [chain.held for chain in chains], labels)
    unsettled = [chain.unsettled for chain in chains if chain.unsettled is not None]
    if 4 * len(unsettled) > len(chains):
        label = labels[np.bincount(unsettled).argmax()]
        messages.append(
            f"The particles had not converged at the start, most of all in '{label}'. Use a later start or a "
            "firmer prior, or reparametrise the model."
        )
    stuck = by_tick["memory"][:, job.start :] > STUCK
    if stuck.mean() > 0.2:
        label = labels[np.bincount(by_tick["stickiest"][:, job.start :][stuck].astype(int)).argmax()]
        messages.append(
            f"The particles hardly move in '{label}', as happens with separate modes or a funnel, so the score may be "
            "off by more than its mcse. Reparametrise the model, order a mixture's components, or use more particles."
        )
    if (collapsed := (by_tick["collapsed"] == 1).any(axis=0)).any():
        messages.append(
            f"The particles collapsed at {job.describe(int(collapsed.argmax()))}. Check that row, put it into the "
            "start with order=, or use more particles."
        )
    # One chain's estimate of k is noisy, so most chains must agree.
    if (heavy := steps[(by_tick["pareto_k"] > HEAVY).mean(axis=0) > 0.8]).size:
        messages.append(
            f"The features are heavy-tailed over the particles (Pareto k above {HEAVY}) in {len(set(heavy))} steps, "
            f"the last being step {heavy[-1]}, so the score and its mcse are unreliable. Use a start after that step, "
            "or a firmer prior."
        )
    return messages
