"""The prequential score of several models, on one start and the same orders."""

import os
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError, about, for_each, inside_graph
from pymc_scores.graph.series import initial_rows
from pymc_scores.predictive.chain import Chain, Job
from pymc_scores.predictive.problem import PrequentialProblem
from pymc_scores.predictive.training import TrainingSample, find_training_sample
from pymc_scores.predictive.workers import Task, run_all
from pymc_scores.results.pairing import incomparable
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.timeline import checked_start, default_start, sorted_warnings
from pymc_scores.validation import RandomSeed, generator, whole_number

type Problems = dict[Hashable, PrequentialProblem]

_OTHER_OPTIONS = (
    "kind",
    "var_names",
    "rule",
    "transform",
    "support",
    "response",
    "potentials",
    "groups",
    "progressbar",
)


@dataclass(frozen=True)
class Settings:
    start: int | None = None
    order: ArrayLike | None = None
    shuffles: int = 0
    particles: int | None = None
    chains: int = 8
    cores: int | None = None
    executor: Executor | None = None
    random_seed: RandomSeed = None

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Self:
        if unknown := sorted(set(options) - {f.name for f in fields(cls)}):
            close = [match for name in unknown for match in get_close_matches(name, [*_OTHER_OPTIONS, *vars(cls())], 1)]
            raise ScoreError(f"{unknown} is not an option." + f" Did you mean {close}?" * bool(close))
        return cls(**options)

    def __post_init__(self) -> None:
        for argument, least in {"start": 0, "shuffles": 0, "particles": 32, "chains": 2, "cores": 1}.items():
            if getattr(self, argument) is not None or argument in ("shuffles", "chains"):
                whole_number(getattr(self, argument), argument, least)
        generator(self.random_seed)
        if self.shuffles and self.order is not None:
            raise ScoreError("order= fixes the order and shuffles= draws it at random. Give only one of them.")
        if self.executor is not None and not callable(getattr(self.executor, "submit", None)):
            raise ScoreError("executor= must be a concurrent.futures.Executor. For Dask, pass client.get_executor().")


def score_in_sequence(
    problems: Problems, settings: Settings, backend: str | None, progressbar: bool
) -> dict[Hashable, ScoreResult]:
    for_orders, *for_models = np.random.SeedSequence(
        generator(settings.random_seed).integers(2**63, size=2).tolist()
    ).spawn(1 + len(problems))
    in_time_order = _require_compatible(problems, settings)
    orders = _orders(problems, settings, np.random.default_rng(for_orders))
    shuffled = bool(settings.shuffles) or np.asarray(settings.order).ndim == 2
    may_reorder = not in_time_order and settings.order is None and (settings.start is None or shuffled)
    start = _first_start(problems, settings.start)
    as_held = not shuffled and settings.order is None and not in_time_order

    samples: list[TrainingSample] = []
    while len(samples) < len(orders):
        sample = find_training_sample(problems, orders[len(samples)], start, may_reorder, settings.start is None)
        # All orders share one start, so those before a longer one are opened again.
        samples = [*samples, sample] if sample.start == start or not samples else []
        start = sample.start
    orders = np.array([sample.order for sample in samples])

    plans = for_each(problems, lambda name, problem: problem.plan(samples[0].guesses[name][0][0]))
    jobs: dict[Hashable, list[Job]] = {}
    tasks: list[Task] = []
    for (name, s), seed in zip(problems.items(), for_models):
        jobs[name] = [s.job(plans[name], o.order, start, o.guesses[name], settings.particles) for o in samples]
        *for_jobs, for_modes = seed.spawn(len(orders) + 1)
        with about(name), inside_graph(s.names):
            if jobs[name][0].has_rival_modes(for_modes):
                jobs[name] = [job.covering_modes(for_modes) for job in jobs[name]]
        for job, own in zip(jobs[name], for_jobs):
            function = partial(_run_chain, name, job)
            tasks += [(function, child) for child in own.spawn(settings.chains)]
    # JAX has threads of its own, which a fork would break.
    cores = 1 if backend == "jax" else settings.cores or min(4, os.cpu_count() or 1)
    chains = iter(run_all(tasks, cores, settings.executor, progressbar))

    results = {}
    for name, s in problems.items():
        runs = [[next(chains) for _ in range(settings.chains)] for _ in orders]
        doubts = [w for o in s.outcomes if as_held and o.z.ndim == 1 for w in sorted_warnings(o.observed.name, o.z)]
        if (scored := s.timeline.n_steps - start) < 3 and settings.start is None:
            doubts.append(
                f"The default start leaves only {scored} of the steps to score. A step is one index of the data's "
                "leading axis, or one group: put the longest axis first, or choose start= yourself."
            )
        if settings.chains < 8:
            doubts.append(f"An mcse from {settings.chains} chains is itself uncertain. Use at least 8.")
        with about(name):
            results[name] = s.result(plans[name], orders, start, jobs[name], runs, shuffled, doubts)
    return results


def _run_chain(name: Hashable, job: Job, seed: np.random.SeedSequence) -> Chain:
    with about(name), inside_graph(variable for variable, _ in job.rows):
        return job(seed)


def _require_compatible(problems: Problems, settings: Settings) -> bool:
    """Refuse what would break the order of a series. Returns whether there is one."""
    first, reference = next(iter(problems.items()))
    in_time_order = False
    for name, s in problems.items():
        timeline = s.timeline
        if not all(np.array_equal(getattr(timeline, a), getattr(reference.timeline, a)) for a in ("present", "labels")):
            raise incomparable(
                first,
                name,
                "their rows make different steps. Give both the same dims, shapes, missing rows and groups.",
            )
        for term in (term for term in s.prepared.graph.terms if term.observed.in_time_order):
            in_time_order = True
            orders = timeline.natural[None] if settings.order is None else timeline.given(settings.order)
            if settings.shuffles or (orders != timeline.natural).any():
                raise ScoreError(
                    f"'{term.observed.name}' is a time series: each row is predicted from those before it, so they "
                    "cannot be reordered. Leave out order= and shuffles=."
                )
        for term in (term for term in s.prepared.graph.terms if term.is_series and timeline.grouped):
            interleaved = (timeline.arranged(timeline.natural) != timeline.natural).any()
            if not s.by_rows or (interleaved and term.observed.in_time_order):
                raise ScoreError(
                    f"The rows of '{term.observed.name}' depend on each other, so they are predicted one at a time. "
                    'Leave out groups=, or use consecutive groups with rule="log".'
                )
    return in_time_order


def _orders(problems: Problems, settings: Settings, rng: np.random.Generator) -> np.ndarray:
    timeline = next(iter(problems.values())).timeline
    if settings.order is not None:
        return timeline.given(settings.order)
    if settings.shuffles:
        return np.array([timeline.shuffled(rng) for _ in range(settings.shuffles)])
    return timeline.arranged(timeline.natural)[None]


def _first_start(problems: Problems, given: int | None) -> int:
    models_read, steps = (
        [s.prepared for s in problems.values()],
        next(iter(problems.values())).timeline.n_steps,
    )
    least, name = max((initial_rows(o), o.name) for c in models_read for o in c.as_written.observed)
    if given is not None and given < least:
        raise ScoreError(f"The first {least} values of '{name}' have no predictive density. Use start={least} or more.")
    default = max(default_start(max(c.n_parameters for c in models_read), steps), least)
    return checked_start(default if given is None else given, steps)
