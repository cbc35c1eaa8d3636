"""One independent run of the particle sampler through the data."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from pymc_scores.errors import ScoreError, about, inside_graph
from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.information import Information
from pymc_scores.predictive.integrands import Densities, Integrands
from pymc_scores.predictive.modes import Multimodality, cover_modes, has_rival_modes
from pymc_scores.predictive.past_information import PastInformation
from pymc_scores.predictive.posterior import Posterior
from pymc_scores.predictive.tails import tail_shape
from pymc_scores.predictive.workers import report_progress
from pymc_scores.smc.ibis import SHARE_KEPT, AbsurdStep, After, Before, ImpossibleStep, ibis
from pymc_scores.smc.laplace import Guess
from pymc_scores.smc.particles import Position, efficiency
from pymc_scores.smc.population import Population
from pymc_scores.smc.rejuvenation import State
from pymc_scores.smc.start import initialise

PROFILED_PARTICLES = 8  # one particle in this many, and at least 48, stand for the posterior in the information


@dataclass(frozen=True, eq=False)
class Chain:
    means: list[np.ndarray]  # of each variable's integrands
    information: list[np.ndarray]  # of each variable's predictives, if asked for
    by_step: dict[str, np.ndarray]
    unsettled: int | None  # a coordinate that had not converged at the start
    held: list[np.ndarray]  # at each time with several modes, the weight of the particles in each
    start_fit: float  # the posterior mean log likelihood of the start
    size: float  # the effective number of parameters at the end


@dataclass(frozen=True, eq=False)
class Course:
    """One order of the rows, in the sampler's steps."""

    schedule: Schedule
    start: int
    guesses: list[Guess]
    multimodality: Multimodality = field(default_factory=Multimodality)


@dataclass(frozen=True, eq=False)
class Job:
    """All that a worker needs of a model: arrays and compiled functions, and nothing of PyMC's."""

    name: Hashable
    posterior: Posterior  # a course replaces its schedule
    integrands: list[Integrands]
    information: list[Information | PastInformation]
    population: Population
    rows: list[tuple[str, np.ndarray]]  # each variable's name, and the user's row for each of its rows
    share_kept: float = SHARE_KEPT

    def __call__(self, task: tuple[Course, np.random.SeedSequence]) -> Chain:
        course, seed = task
        with self._reporting(course):
            return self._run(course, np.random.default_rng(seed))

    def has_rival_modes(self, course: Course, seed: np.random.SeedSequence) -> bool:
        with self._reporting(course):
            return has_rival_modes(self._on(course), course.start, course.guesses, np.random.default_rng(seed))

    def covering_modes(self, task: tuple[Course, np.random.SeedSequence]) -> Course:
        course, seed = task
        with self._reporting(course):
            found = cover_modes(self._on(course), course.start, course.guesses, np.random.default_rng(seed))
        return replace(course, multimodality=found)

    def describe(self, course: Course, step: int) -> str:
        described = (
            f"row {rows[order[bounds[step]]]} of '{name}'"
            for (name, rows), order, bounds in zip(self.rows, course.schedule.rows, course.schedule.bounds)
            if bounds[step + 1] > bounds[step]
        )
        return " and ".join(described) or "the data"

    def _on(self, course: Course) -> Posterior:
        return replace(self.posterior, schedule=course.schedule)

    @contextmanager
    def _reporting(self, course: Course) -> Iterator[None]:
        """Put the sampler's failures in the user's terms."""
        with about(self.name), inside_graph(name for name, _ in self.rows), np.errstate(all="ignore"):
            try:
                yield
            except AbsurdStep as error:
                raise ScoreError(
                    f"The value in {self.describe(course, error.step)} is so far from its prediction that it would "
                    "move the posterior by hundreds of standard deviations. If it is a code for a missing value, "
                    "replace it by NaN. If it is real, use a likelihood with heavier tails, such as a StudentT."
                ) from None
            except ImpossibleStep as error:
                raise ScoreError(
                    f"No particle gives {self.describe(course, error.step)} a finite log density. Check that row and "
                    "its predictors. If the support moves with a parameter, put the extreme rows first with order=."
                ) from None
            except np.linalg.LinAlgError as error:
                raise ScoreError(
                    "The particles ran off to infinity or collapsed to a point, so the posterior is probably improper "
                    "at the start. Use a later start, or proper priors."
                ) from error

    def _run(self, course: Course, rng: np.random.Generator) -> Chain:
        posterior, first = self._on(course), Position(course.start)
        modes, mixture = course.multimodality.modes, course.multimodality.mixture
        if mixture is None:
            guesses = modes[0].guesses if modes and modes[0].steps == course.start else course.guesses
            state, unsettled = initialise(posterior, guesses, self.population, first, rng)
        else:
            state, unsettled = mixture.state(posterior, first, self.population.base // 2, rng), None
        log_likelihood = _target(state).log_likelihood(state.particles.resampled(128, rng), course.start)
        record = _Record(self, course, posterior, rng)
        share_kept = self.share_kept if mixture is None else 0
        # A weight must not depend on its own outcome. With few parameters, looking ahead adds error and saves little.
        looks_ahead = not self.information and self.population.dimension > 2
        for block in ibis(state, course.schedule.n_steps, rng, share_kept, looks_ahead):
            record.add(block)
            report_progress(block.steps.stop / course.schedule.n_steps)
        size = _target(block.state).effective_parameters(block.state.particles.theta, block.weights[:, -1])
        held = [record.held[k] for k in sorted(record.held)]
        return Chain(record.means, record.information, record.by_step, unsettled, held, log_likelihood.mean(), size)


def _target(state: State) -> Posterior:
    return cast(Posterior, state.kernel.target)


class _Record:
    """What a chain keeps of the particles as they pass."""

    def __init__(self, job: Job, course: Course, posterior: Posterior, rng: np.random.Generator) -> None:
        self.job, self.course, self.posterior = job, course, posterior
        self.offset = rng.uniform()
        self.means = [f.empty_means(posterior.likelihood) for f in job.integrands]
        self.information = [np.full(own.z.shape, np.nan) for own in job.information]
        self.origins = [own.origin(course.schedule, course.start) for own in job.information]
        names = ("log_predictive", "ess", "moves", "memory", "stickiest", "collapsed", "pareto_k")
        self.by_step = {name: np.full(course.schedule.n_steps, np.nan) for name in names}
        self.held: dict[int, np.ndarray] = {}
        self._checked: np.ndarray | None = None
        self._tail = np.nan

    def add(self, block: Before | After) -> None:
        theta, target, is_after = block.state.particles.theta, _target(block.state), isinstance(block, After)
        statistics = [
            f.accumulate(sums, target.likelihood, self.course.schedule, theta, block.weights, block.steps)
            for f, sums in zip(self.job.integrands, self.means)
            if is_after != isinstance(f, Densities)
        ]
        found = self.course.multimodality
        for k, modes in enumerate(found.modes if found.mixture is None else []):
            if (step := modes.steps - is_after) in block.steps:
                self.held[k] = modes.held(self.posterior.converted(theta, target), block.weights[:, step - block.start])
        if isinstance(block, After):
            self._diagnose(block, statistics)
        elif self.information:
            self._inform(block, target.likelihood)

    def _inform(self, block: Before, likelihood: Likelihood) -> None:
        # Only the first step's weights pick the particles: the others depend on outcomes within the block.
        first, count = block.weights[:, 0], max(48, self.job.population.base // PROFILED_PARTICLES)
        if self.course.multimodality.mixture is not None and len(block.steps) > 1:  # whose weights change too fast
            for k in range(len(block.steps)):
                self._inform(Before(block.start + k, block.state, block.weights[:, [k]]), likelihood)
            return
        picks = np.searchsorted(first.cumsum(), (np.arange(count) + self.offset) / count * first.sum() * (1 - 1e-12))
        theta, weights = block.state.particles.theta[picks], block.weights[picks] / first[picks, None]
        for own, out, origin in zip(self.job.information, self.information, self.origins):
            own.fill(out, likelihood, self.course.schedule, theta, weights, block.steps, origin)

    def _diagnose(self, block: After, statistics: list[np.ndarray]) -> None:
        theta, mixing = block.state.particles.theta, block.state.mixing
        if theta is not self._checked:  # once for each set of particles
            self._checked = theta
            self._tail = np.fmax.reduce([np.nan, *(tail_shape(s, block.weights[:, -1]) for s in statistics)])
        ess, moves = len(theta) * efficiency(block.weights), block.stages * max(mixing.moves, 1)
        row = (
            block.log_predictive,
            ess,
            moves,
            mixing.memory,
            mixing.stickiest,
            block.collapsed | (ess < 10),
            self._tail,
        )
        for values, value in zip(self.by_step.values(), row):
            values[block.start : block.steps.stop] = value
